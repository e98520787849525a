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
    """The recipe of docs/training.md."""

    def __init__(self, config, routing="smooth_step"):
        super().__init__(config)
        self.bert = transformers.BertModel(config)
        self.head = tel.TreeEnsemble(8, 2, gamma=0.3, routing=ROUTINGS[routing])
        self.post_init()

    def _init_weights(self, module):
        if isinstance(module, tel.TreeEnsemble):
            module.reset_parameters()
        else:
            super()._init_weights(module)

    def forward(self, input_ids):
        first_token = self.bert(input_ids).last_hidden_state[:, 0]
        return self.head(first_token)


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
    [(BertWithTrees, 1e-310), (BertWithTrees, 7), (BertWithOwnInitialisation, 1e-310)],
)
def test_a_new_head_has_the_constructors_gamma(
    model_class, garbage, routing, tmp_path, monkeypatch
):
    def uninitialised_like(tensor, **options):
        return torch.full_like(tensor, garbage, **options)

    # The checkpoint has no head, so the loader gives the head uninitialised memory.
    new_model().bert.save_pretrained(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "empty_like", uninitialised_like)
        model = model_class.from_pretrained(tmp_path, routing=routing)
    assert model.head.gamma == 0.3
    assert model(TOKENS).isfinite().all()

    if model_class is BertWithTrees:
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


def test_the_rate_follows_gamma_in_accelerates_optimiser():
    layer = tel.TreeEnsemble(3, 2)
    sgd = torch.optim.SGD(tel.param_groups(layer, 1.0))
    optimizer = accelerate.Accelerator(cpu=True).prepare(sgd)
    tel.GammaScheduler(layer, 0.25, 1, optimizer).step()

    expected = layer.split_bias - 0.25
    layer.split_bias.grad = torch.ones_like(layer.split_bias)
    optimizer.step()
    torch.testing.assert_close(layer.split_bias, expected)
