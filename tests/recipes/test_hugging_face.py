"""The layer under Transformers and Accelerate, with a tiny model that is made and saved here."""

import pytest
import torch
from torch import nn

import tel_triton as tel

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")

TOKENS = torch.arange(20).view(4, 5)
ROUTINGS = {
    "smooth_step": "smooth_step",
    "logistic": "logistic",
    "linear": tel.Routing(lambda u: u),
}


class BertWithTrees(transformers.BertPreTrainedModel):
    """The recipe of docs/frameworks.md."""

    def __init__(self, config, routing="smooth_step"):
        super().__init__(config)
        self.bert = transformers.BertModel(config)
        self.head = tel.TreeEnsemble(8, 2, gamma=0.3, routing=ROUTINGS[routing])
        self.post_init()

    def forward(self, input_ids):
        first_token = self.bert(input_ids).last_hidden_state[:, 0]
        return self.head(first_token)


class BertThatResetsTrees(BertWithTrees):
    """A model that calls the layer's `reset_parameters` itself."""

    def _init_weights(self, module):
        if isinstance(module, tel.TreeEnsemble):
            module.reset_parameters()
        else:
            super()._init_weights(module)


class BertWithOwnInitialisation(BertWithTrees):
    """A model that never calls the layer's `reset_parameters`."""

    def _init_weights(self, module):
        for parameter in module.parameters(recurse=False):
            nn.init.normal_(parameter, std=0.1)
        transformers.BertPreTrainedModel._init_weights(self, module)


def new_model(routing="smooth_step"):
    config = transformers.BertConfig(
        vocab_size=20,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=8,
    )
    return BertWithTrees(config, routing).eval()


# Transformers.


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize(
    ("model_class", "garbage"),
    [
        (BertWithTrees, 1e-310),
        (BertWithTrees, 7),
        (BertThatResetsTrees, 7),
        (BertWithOwnInitialisation, 1e-310),
    ],
)
def test_a_new_head_is_initialised(model_class, garbage, routing, tmp_path, monkeypatch):
    def uninitialised_like(tensor, **options):
        return torch.full_like(tensor, garbage, **options)

    # The checkpoint has no head, so the loader gives the head uninitialised memory.
    new_model().bert.save_pretrained(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "empty_like", uninitialised_like)
        model = model_class.from_pretrained(tmp_path, routing=routing)
    assert model.head.gamma == 0.3
    assert model(TOKENS).isfinite().all()

    if model_class is BertWithOwnInitialisation:
        assert model.head.leaf_weight.std().item() == pytest.approx(0.1, rel=0.25)
    else:
        usual_head = new_model().head
        for weight, usual in zip(model.head.parameters(), usual_head.parameters(), strict=True):
            assert weight.std().item() == pytest.approx(usual.std().item(), rel=0.25)


@pytest.mark.parametrize("options", [{}, {"dtype": torch.bfloat16}, {"device_map": "cpu"}], ids=str)
@pytest.mark.parametrize("routing", ROUTINGS)
def test_a_saved_head_keeps_its_gamma_and_outputs(routing, options, tmp_path):
    model = new_model(routing)
    model.head.gamma = 0.11
    model.save_pretrained(tmp_path)
    loaded, report = BertWithTrees.from_pretrained(
        tmp_path, routing=routing, output_loading_info=True, **options
    )
    assert not any(report.values())
    assert loaded.head.gamma == 0.11
    model.to(loaded.dtype)
    assert torch.equal(loaded(TOKENS), model(TOKENS))

    # Outside `from_pretrained`, resetting draws new weights, and keeps the loaded gamma.
    loaded.head.reset_parameters()
    assert loaded.head.gamma == 0.11
    assert not torch.equal(loaded(TOKENS), model(TOKENS))


def test_only_the_weights_that_the_checkpoint_lacks_are_drawn(tmp_path):
    model = new_model()
    state = model.state_dict()
    del state["head.leaf_weight"]
    model.save_pretrained(tmp_path, state_dict=state)
    loaded = BertWithTrees.from_pretrained(tmp_path)
    assert torch.equal(loaded.head.split_weight, model.head.split_weight)
    usual_std = model.head.leaf_weight.std().item()
    assert loaded.head.leaf_weight.std().item() == pytest.approx(usual_std, rel=0.25)


def test_a_head_that_was_given_its_weights_keeps_them():
    model = new_model()
    model.head = tel.TreeEnsemble(8, 2, device="meta").to_empty(device="cpu")
    nn.init.ones_(model.head.leaf_weight)
    model.init_weights()
    assert (model.head.leaf_weight == 1).all()


def test_a_head_saved_with_another_routing_is_reported(tmp_path):
    new_model("logistic").save_pretrained(tmp_path)
    _, report = BertWithTrees.from_pretrained(tmp_path, output_loading_info=True)
    assert set(report["unexpected_keys"]) == {"head.routing_is_logistic"}


# Accelerate.


@pytest.mark.parametrize("include_buffers", [False, True])
def test_accelerate_loads_into_an_empty_layer(include_buffers, tmp_path):
    layer = tel.TreeEnsemble(3, 2, gamma=0.3, routing="logistic")
    path = tmp_path / "layer.bin"
    torch.save(layer.state_dict(), path)

    with accelerate.init_empty_weights(include_buffers):
        loaded = tel.TreeEnsemble(3, 2, gamma=0.3, routing="logistic")
    accelerate.load_checkpoint_in_model(
        loaded, str(path), device_map={"": "cpu"}, dtype=torch.bfloat16
    )
    assert loaded.gamma == 0.3
    x = torch.randn(5, 3).bfloat16()
    assert torch.equal(loaded(x), layer.bfloat16()(x))


@pytest.mark.parametrize("is_nested", [False, True])
def test_an_offloaded_gamma_can_be_read_but_not_set(is_nested):
    layer = tel.TreeEnsemble(3, 2)
    # Accelerate's loader fills the buffer like this, unseen by the layer.
    accelerate.utils.set_module_tensor_to_device(layer, "gamma_value", "cpu", torch.tensor(0.25))
    model = nn.Sequential(layer) if is_nested else layer
    x = torch.randn(5, 3)
    expected = model(x)

    accelerate.cpu_offload(model, offload_buffers=True)
    assert "gamma=0.25" in repr(model)
    with pytest.raises(RuntimeError, match="offload_buffers=False"):
        layer.gamma = 0.1
    assert layer.gamma == 0.25
    assert torch.equal(model(x), expected)


def test_gamma_can_be_set_when_only_the_weights_are_offloaded():
    layer = tel.TreeEnsemble(3, 2, gamma=0.1)
    x = torch.randn(5, 3)
    expected = layer(x)
    layer.gamma = 1.0
    accelerate.cpu_offload(layer, offload_buffers=False)
    layer.gamma = 0.1
    assert torch.equal(layer(x), expected)


def test_the_rate_follows_gamma_in_accelerates_optimiser():
    layer = tel.TreeEnsemble(3, 2)
    sgd = torch.optim.SGD(tel.param_groups(layer, 1.0))
    optimizer = accelerate.Accelerator(cpu=True).prepare(sgd)
    tel.GammaScheduler(layer, 0.25, 1, optimizer).step()

    expected = layer.split_bias - 0.25
    layer.split_bias.grad = torch.ones_like(layer.split_bias)
    optimizer.step()
    torch.testing.assert_close(layer.split_bias, expected)
