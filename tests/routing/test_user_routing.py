"""A routing that a user brings, against formulas in float64 that share no code with the library."""

import copy
import pickle

import pytest
import torch
from cases import CPU, WIDE, assert_close, device_of, error, make, python, run

import tel_triton as tel

BACKENDS = [*CPU, WIDE[0], "reference"]


def quintic(u):
    return u * u * u * (10 - u * (15 - 6 * u))


def entmax(u):
    """Entmax-1.5 over two classes, with its band scaled to [0, 1]."""
    z = u - 0.5
    return (z + (0.5 - z * z) ** 0.5) ** 2


CURVES = {
    "quintic": quintic,
    "entmax": entmax,
    "linear": lambda u: u,
    "circle": lambda u: u**0.5 / (u**0.5 + (1 - u) ** 0.5),  # its slope is infinite at both ends
    "parabolas": lambda u: 0.5 + 2 * (u - 0.5) * (1 - abs(u - 0.5)),
}
QUINTIC = tel.Routing(quintic)


def probabilities(curve, x, split_weight, split_bias, gamma):
    u = (torch.einsum("bp,tnp->btn", x, split_weight) + split_bias) / gamma + 0.5
    is_inside = (u > 0) & (u < 1)
    left = torch.where(is_inside, curve(torch.where(is_inside, u, 0.25)), (u >= 1).double())
    nodes = [torch.ones_like(left[..., 0])]
    for split in range(left.shape[-1]):
        nodes += [nodes[split] * left[..., split], nodes[split] * (1 - left[..., split])]
    return torch.stack(nodes[left.shape[-1] :], -1)


def by_formula(curve, tensors, gamma, grad_y):
    x, split_weight, leaf_weight, split_bias = doubles = [
        t.detach().cpu().double().requires_grad_() for t in tensors
    ]
    y = torch.einsum(
        "btl,tlk->bk", probabilities(curve, x, split_weight, split_bias, gamma), leaf_weight
    )
    return [y, *torch.autograd.grad(y, doubles, grad_y.double())]


def layer_with(routing, backend="auto"):
    layer = tel.TreeEnsemble(
        4, 2, 3, 3, routing=routing, backend=backend, device=device_of(backend)
    )
    layer.gamma = 0.5
    return layer


def assert_follows(model, layer, curve):
    x = torch.randn(9, 4, device=layer.split_weight.device, requires_grad=True)
    inputs, y = [x, layer.split_weight, layer.leaf_weight, layer.split_bias], model(x)
    assert_close(
        [y, *torch.autograd.grad(y.sum(), inputs)],
        by_formula(curve, inputs, layer.gamma, torch.ones(9, 2)),
    )


@pytest.mark.parametrize("curve", CURVES.values(), ids=CURVES)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_curve_matches_its_formula(backend, curve):
    tensors, grad_y = make(21, 5, 3, 2, 4), torch.randn(21, 3)
    tensors[0][0] *= 1e20  # a polynomial of this row's logits overflows
    got = run(tensors, backend, gamma=1.5, routing=tel.Routing(curve), grad_y=grad_y)
    assert_close(got, by_formula(curve, tensors, 1.5, grad_y))


@pytest.mark.parametrize("backend", [*CPU, "reference"])
def test_a_curve_in_float64(backend):
    tensors, grad_y = make(21, 5, 3, 2, 4, dtype=torch.float64), torch.randn(21, 3)
    got = run(tensors, backend, gamma=1.5, routing=tel.Routing(entmax), grad_y=grad_y)
    assert_close(got, by_formula(entmax, tensors, 1.5, grad_y), 1e-12)


@pytest.mark.parametrize(
    "routing", ["smooth_step", "logistic", QUINTIC, tel.Routing(CURVES["parabolas"])], ids=range(4)
)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_split_that_starts_at_zero_has_its_gradient(backend, routing):
    tensors = [torch.ones(1, 1), torch.zeros(1, 1, 1), torch.tensor([[[1.0], [0.0]]])]
    step = [
        tel.leaf_probabilities(
            torch.tensor([t]).double(), torch.ones(1, 1, 1).double(), routing=routing
        )
        for t in (1e-7, -1e-7)
    ]
    slope = run(tensors, backend, routing=routing, grad_y=torch.ones(1, 1))[2]
    assert slope.item() == pytest.approx((step[0] - step[1])[0, 0].item() / 2e-7, rel=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_curve_that_rounds_to_zero_inside_the_band_keeps_both_branches(backend):
    """Written so, smooth-step is a difference of nearly equal numbers near its ends."""
    options = {"routing": tel.Routing(lambda u: 0.5 + (u - 0.5) * (1.5 - 2 * (u - 0.5) ** 2))}
    tensors = [
        torch.tensor([[2**-16 - 0.5], [0.5 - 2**-16]]),
        torch.ones(1, 1, 1),
        torch.tensor([[[1.0], [3.0]]]),
    ]
    assert tel.reached_leaves(*tensors[:2], backend=backend, **options).tolist() == [[2], [2]]
    assert all(result.isfinite().all() for result in run(tensors, backend, **options))


def test_second_derivatives_and_gamma():
    tensors = [*make(3, 2, 2, 2, 2, dtype=torch.float64), torch.tensor(2.0, dtype=torch.float64)]
    tensors, routing = [tensor.requires_grad_() for tensor in tensors], tel.Routing(entmax)
    assert torch.autograd.gradgradcheck(
        lambda *tensors: tel.tree_ensemble(*tensors[:-1], gamma=tensors[-1], routing=routing),
        tensors,
        fast_mode=True,
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_two_curves_never_share_code(backend):
    """These have one name, one code object and one shape of formula."""
    curves = [lambda u, share=share: share * u + (1 - share) * quintic(u) for share in (0.25, 0.75)]
    layer = layer_with("smooth_step", backend)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for curve in curves:
        layer.routing = tel.Routing(curve)
        assert_follows(layer, layer, curve)
        assert_follows(compiled, layer, curve)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_the_measures_compile_on_first_use(backend):
    layer = layer_with(tel.Routing(lambda u: 0.375 * u + 0.625 * quintic(u)), backend)
    x, options = (
        torch.randn(9, 4, device=device_of(backend)),
        {"routing": layer.routing, "backend": backend},
    )

    def measures(x):
        return layer.routing_entropy(x), tel.reached_leaves(x, layer.split_weight, **options)

    torch.compiler.reset()
    assert_close(torch.compile(measures, fullgraph=True, backend="aot_eager")(x), measures(x), 1e-6)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_sparsity_tools(backend):
    layer, x = layer_with(QUINTIC, backend), torch.randn(9, 4, device=device_of(backend))
    splits = [layer.split_weight, layer.split_bias]
    doubles = [tensor.detach().cpu().double().requires_grad_() for tensor in splits]
    expected = probabilities(quintic, x.cpu().double(), *doubles, 0.5)
    options = {"gamma": 0.5, "routing": QUINTIC}
    entropy, expected_entropy = layer.routing_entropy(x), -expected.square().sum(-1).log().mean()
    assert_close(
        [
            tel.leaf_probabilities(x, *splits, **options),
            entropy,
            *torch.autograd.grad(entropy, splits),
        ],
        [expected, expected_entropy, *torch.autograd.grad(expected_entropy, doubles)],
    )
    assert torch.equal(
        tel.reached_leaves(x, *splits, **options, backend=backend).cpu(), (expected > 0).sum(-1)
    )
    _, _, node, probability = tel.decision_path(x, *splits, **options)
    assert_close([probability[node >= 7]], [expected[expected > 0]])
    report, hard = (
        layer.sparsity_report(x),
        tel.tree_ensemble(x, splits[0], layer.leaf_weight, splits[1], routing="hard"),
    )
    assert torch.equal(report.rows_per_leaf.cpu(), (expected > 0).sum(0))
    assert report.hard_gap == pytest.approx(error(hard, layer(x)), rel=1e-4)


def test_copies_and_checkpoints_keep_the_curve():
    layer, fresh = layer_with(QUINTIC), layer_with(tel.Routing(quintic))
    fresh.load_state_dict(layer.state_dict())
    assert torch.equal(fresh.split_weight, layer.split_weight)
    for other in (fresh, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert other.routing == QUINTIC
        assert_follows(other, other, quintic)


def test_another_process_gets_a_lambda(tmp_path):
    layer, x = layer_with(tel.Routing(lambda u: entmax(u)), "cpu"), torch.randn(9, 4)
    assert_follows(layer, layer, entmax)
    torch.save((layer, x, layer(x)), tmp_path / "whole.pt")
    torch.export.save(torch.export.export(layer, (x,)), tmp_path / "exported.pt2")
    python(
        "-c",
        "import sys, torch, tel_triton\n"
        "exported = torch.export.load(sys.argv[1] + '/exported.pt2').module()\n"
        "layer, x, y = torch.load(sys.argv[1] + '/whole.pt', weights_only=False)\n"
        "assert torch.equal(exported(x), y) and torch.equal(layer(x), y)",
        tmp_path,
    )


@pytest.mark.parametrize(
    ("curve", "kind", "reason"),
    [
        (lambda u: u if u < 0.5 else u * u, TypeError, "branches on its argument"),
        (torch.sigmoid, TypeError, "could not be traced"),
        (lambda u: u * u, ValueError, r"S\(1 - u\) = 1 - S\(u\)"),
        (lambda u: 1 - u, ValueError, "be 0 at u = 0"),
    ],
)
def test_a_bad_curve_is_refused_when_it_is_given(curve, kind, reason):
    with pytest.raises(kind, match=reason):
        tel.Routing(curve)
    with pytest.raises(ValueError, match="or a Routing"):
        tel.TreeEnsemble(1, 1, routing=curve)
