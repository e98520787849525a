"""A tree head on a tiny Hugging Face model, made here and read from a local folder."""

import pytest
import torch
from torch import nn

import tel_triton as tel
from tel_triton.routing import Routing

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")

CONFIG = {
    "vocab_size": 20,
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "intermediate_size": 8,
}
TOKENS = torch.arange(20).view(4, 5)
ROUTINGS = {"smooth_step": "smooth_step", "logistic": "logistic", "linear": Routing(lambda u: u)}


class WithTrees(transformers.BertPreTrainedModel):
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
        return self.head(self.bert(input_ids).last_hidden_state[:, 0])


class WithOwnInitialisation(WithTrees):
    def _init_weights(self, module):
        for parameter in module.parameters(recurse=False):
            nn.init.normal_(parameter, std=0.1)
        transformers.BertPreTrainedModel._init_weights(self, module)


def build(**options):
    return WithTrees(transformers.BertConfig(**CONFIG), **options).eval()


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize(
    ("kind", "garbage"), [(WithTrees, 1e-310), (WithTrees, 7), (WithOwnInitialisation, 1e-310)]
)
def test_a_new_head_has_the_constructors_gamma(kind, garbage, routing, tmp_path, monkeypatch):
    build().bert.save_pretrained(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(
            torch, "empty_like", lambda like, **options: torch.full_like(like, garbage, **options)
        )
        model = kind.from_pretrained(tmp_path, routing=routing)
    assert model.head.gamma == 0.3
    assert model(TOKENS).isfinite().all()
    if kind is WithTrees:
        for got, expected in zip(model.head.parameters(), build().head.parameters(), strict=True):
            assert got.std().item() == pytest.approx(expected.std().item(), rel=0.25)


@pytest.mark.parametrize("options", [{}, {"dtype": torch.bfloat16}, {"device_map": "cpu"}], ids=str)
@pytest.mark.parametrize("routing", ROUTINGS)
def test_a_saved_head_keeps_its_gamma_and_outputs(routing, options, tmp_path):
    model = build(routing=routing)
    model.head.gamma = 0.11
    model.save_pretrained(tmp_path)
    loaded, report = WithTrees.from_pretrained(
        tmp_path, routing=routing, output_loading_info=True, **options
    )
    assert not any(report.values())
    assert loaded.head.gamma == 0.11
    assert torch.equal(loaded(TOKENS), model.to(loaded.dtype)(TOKENS))
    loaded.head.reset_parameters()
    assert loaded.head.gamma == 0.11
    assert not torch.equal(loaded(TOKENS), model(TOKENS))


def test_another_routing_is_reported(tmp_path):
    build(routing="logistic").save_pretrained(tmp_path)
    _, report = WithTrees.from_pretrained(tmp_path, output_loading_info=True)
    assert set(report["unexpected_keys"]) == {"head.routing_is_logistic"}


@pytest.mark.parametrize("include_buffers", [False, True])
def test_accelerate_loads_into_an_empty_layer(include_buffers, tmp_path):
    layer, x = tel.TreeEnsemble(3, 2, gamma=0.3, routing="logistic"), torch.randn(5, 3).bfloat16()
    torch.save(layer.state_dict(), path := tmp_path / "layer.bin")
    with accelerate.init_empty_weights(include_buffers):
        loaded = tel.TreeEnsemble(3, 2, gamma=0.3, routing="logistic")
    accelerate.load_checkpoint_in_model(
        loaded, str(path), device_map={"": "cpu"}, dtype=torch.bfloat16
    )
    assert loaded.gamma == 0.3
    assert torch.equal(loaded(x), layer.bfloat16()(x))


def test_the_rate_follows_gamma_in_accelerates_optimiser():
    layer = tel.TreeEnsemble(3, 2)
    optimizer = accelerate.Accelerator(cpu=True).prepare(
        torch.optim.SGD(tel.param_groups(layer, 1.0))
    )
    tel.GammaScheduler(layer, 0.25, 1, optimizer).step()
    expected, layer.split_bias.grad = layer.split_bias - 0.25, torch.ones_like(layer.split_bias)
    optimizer.step()
    torch.testing.assert_close(layer.split_bias, expected)
