"""A user's own routing, against formulas in float64 that share no code with the library."""

import copy
import pickle

import pytest
import torch
from cases import CPU, WIDE, as_inputs, assert_close, device_of, error, make, python, run

import tel_triton as tel

CPU_WIDE = WIDE[0]
BACKENDS = [*CPU, CPU_WIDE, "reference"]


def quintic(u):
    return u * u * u * (10 - u * (15 - 6 * u))


def entmax(u):
    """Entmax-1.5 over two classes, with its band scaled to [0, 1]."""
    z = u - 0.5
    return (z + (0.5 - z * z) ** 0.5) ** 2


def parabolas(u):
    return 0.5 + 2 * (u - 0.5) * (1 - abs(u - 0.5))


def steep_at_the_ends(u):
    """Its slope is infinite at 0 and at 1."""
    return u**0.5 / (u**0.5 + (1 - u) ** 0.5)


def linear(u):
    return u


QUINTIC = tel.Routing(quintic)


# The model, written again.


def expected_leaf_probabilities(curve, x, split_weight, split_bias, gamma):
    logit = torch.einsum("bp,tnp->btn", x, split_weight) + split_bias
    u = logit / gamma + 0.5
    is_inside = (u > 0) & (u < 1)
    # Outside the band the curve is given a harmless point, so that its gradient stays finite.
    inside_left = curve(torch.where(is_inside, u, 0.25))
    left = torch.where(is_inside, inside_left, (u >= 1).double())

    splits = left.shape[-1]
    nodes = [torch.ones_like(left[..., 0])]
    for split in range(splits):
        nodes.append(nodes[split] * left[..., split])
        nodes.append(nodes[split] * (1 - left[..., split]))
    return torch.stack(nodes[splits:], -1)


def expected_results(curve, tensors, gamma, grad_y):
    """The output, and then the four gradients."""
    doubles = as_inputs([tensor.double() for tensor in tensors], "cpu")
    x, split_weight, leaf_weight, split_bias = doubles
    probability = expected_leaf_probabilities(curve, x, split_weight, split_bias, gamma)
    y = torch.einsum("btl,tlk->bk", probability, leaf_weight)
    return [y, *torch.autograd.grad(y, doubles, grad_y.double())]


def layer_with(routing, backend="auto"):
    device = device_of(backend)
    layer = tel.TreeEnsemble(4, 2, 3, 3, routing=routing, backend=backend, device=device)
    layer.gamma = 0.5
    return layer


def assert_follows(model, layer, curve):
    """Assert that `model`, which is `layer` or wraps it, routes by this curve."""
    x = torch.randn(9, 4, device=layer.split_weight.device, requires_grad=True)
    inputs = [x, layer.split_weight, layer.leaf_weight, layer.split_bias]
    y = model(x)
    gradients = torch.autograd.grad(y.sum(), inputs)
    assert_close([y, *gradients], expected_results(curve, inputs, layer.gamma, torch.ones(9, 2)))


# Outputs and gradients.


@pytest.mark.parametrize("curve", [quintic, entmax, linear, steep_at_the_ends, parabolas])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_curve_matches_its_formula(backend, curve):
    tensors = make(21, 5, 3, 2, 4)
    grad_y = torch.randn(21, 3)
    # A polynomial of this row's logits would overflow.
    x = tensors[0]
    x[0] *= 1e20
    got = run(tensors, backend, gamma=1.5, routing=tel.Routing(curve), grad_y=grad_y)
    assert_close(got, expected_results(curve, tensors, 1.5, grad_y))


@pytest.mark.parametrize("backend", [*CPU, "reference"])
def test_a_curve_in_float64(backend):
    tensors = make(21, 5, 3, 2, 4, dtype=torch.float64)
    grad_y = torch.randn(21, 3)
    got = run(tensors, backend, gamma=1.5, routing=tel.Routing(entmax), grad_y=grad_y)
    assert_close(got, expected_results(entmax, tensors, 1.5, grad_y), 1e-12)


@pytest.mark.parametrize(
    "routing",
    ["smooth_step", "logistic", QUINTIC, tel.Routing(parabolas)],
    ids=["smooth_step", "logistic", "quintic", "parabolas"],
)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_split_that_starts_at_zero_has_its_gradient(backend, routing):
    def left_probability(logit):
        x = torch.tensor([logit]).double()
        leaves = tel.leaf_probabilities(x, torch.ones(1, 1, 1).double(), routing=routing)
        return leaves[0, 0].item()

    slope = (left_probability(1e-7) - left_probability(-1e-7)) / 2e-7
    # With these leaves, the output is the probability of going left.
    tensors = [torch.ones(1, 1), torch.zeros(1, 1, 1), torch.tensor([[[1.0], [0.0]]])]
    _, _, grad_split_weight, _ = run(tensors, backend, routing=routing, grad_y=torch.ones(1, 1))
    assert grad_split_weight.item() == pytest.approx(slope, rel=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_curve_that_rounds_to_zero_inside_the_band_keeps_both_branches(backend):
    # This is smooth-step, written so that near its ends it subtracts nearly equal numbers.
    routing = tel.Routing(lambda u: 0.5 + (u - 0.5) * (1.5 - 2 * (u - 0.5) ** 2))
    x = torch.tensor([[2**-16 - 0.5], [0.5 - 2**-16]])
    split_weight = torch.ones(1, 1, 1)
    leaf_weight = torch.tensor([[[1.0], [3.0]]])
    leaves = tel.reached_leaves(x, split_weight, backend=backend, routing=routing)
    assert leaves.tolist() == [[2], [2]]
    results = run([x, split_weight, leaf_weight], backend, routing=routing)
    assert all(result.isfinite().all() for result in results)


def test_second_derivatives_with_a_learned_gamma():
    gamma = torch.tensor(2.0, dtype=torch.float64)
    inputs = as_inputs([*make(3, 2, 2, 2, 2, dtype=torch.float64), gamma], "cpu")
    routing = tel.Routing(entmax)

    def function(x, split_weight, leaf_weight, split_bias, gamma):
        return tel.tree_ensemble(
            x, split_weight, leaf_weight, split_bias, gamma=gamma, routing=routing
        )

    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_diagnostics(backend):
    layer = layer_with(QUINTIC, backend)
    x = torch.randn(9, 4, device=device_of(backend))
    splits = [layer.split_weight, layer.split_bias]
    doubles = as_inputs([tensor.double() for tensor in splits], "cpu")
    expected = expected_leaf_probabilities(quintic, x.cpu().double(), *doubles, 0.5)
    options = {"gamma": 0.5, "routing": QUINTIC}

    assert_close([tel.leaf_probabilities(x, *splits, **options)], [expected])

    entropy = layer.routing_entropy(x)
    expected_entropy = -expected.square().sum(-1).log().mean()
    gradients = torch.autograd.grad(entropy, splits)
    expected_gradients = torch.autograd.grad(expected_entropy, doubles)
    assert_close([entropy, *gradients], [expected_entropy, *expected_gradients])

    leaves = tel.reached_leaves(x, *splits, **options, backend=backend)
    assert torch.equal(leaves.cpu(), (expected > 0).sum(-1))

    path = tel.decision_path(x, *splits, **options)
    is_leaf = path.node >= 7
    assert_close([path.probability[is_leaf]], [expected[expected > 0]])

    report = layer.sparsity_report(x)
    hard_y = tel.tree_ensemble(
        x, layer.split_weight, layer.leaf_weight, layer.split_bias, routing="hard"
    )
    assert torch.equal(report.rows_per_leaf.cpu(), (expected > 0).sum(0))
    assert report.hard_gap == pytest.approx(error(hard_y, layer(x)), rel=1e-4)


# torch.compile.


def blend(share):
    """Curves from here have one name, one code object and one shape of formula."""
    return lambda u: share * u + (1 - share) * quintic(u)


@pytest.mark.parametrize("backend", BACKENDS)
def test_curves_that_differ_only_in_a_constant_share_no_compiled_code(backend):
    layer = layer_with("smooth_step", backend)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for curve in (blend(0.25), blend(0.75)):
        layer.routing = tel.Routing(curve)
        assert_follows(layer, layer, curve)
        assert_follows(compiled, layer, curve)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_the_measures_of_sparsity_compile_on_first_use(backend):
    routing = tel.Routing(blend(0.375))
    layer = layer_with(routing, backend)
    x = torch.randn(9, 4, device=device_of(backend))

    def measures(x):
        entropy = layer.routing_entropy(x)
        leaves = tel.reached_leaves(x, layer.split_weight, routing=routing, backend=backend)
        return entropy, leaves

    torch.compiler.reset()
    compiled = torch.compile(measures, fullgraph=True, backend="aot_eager")
    assert_close(compiled(x), measures(x), 1e-6)


# Storing a layer.


def test_copies_and_checkpoints_keep_the_curve():
    layer = layer_with(QUINTIC)
    loaded = layer_with(tel.Routing(quintic))
    loaded.load_state_dict(layer.state_dict())
    assert torch.equal(loaded.split_weight, layer.split_weight)
    for other in (loaded, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert other.routing == QUINTIC
        assert_follows(other, other, quintic)


LOAD_AND_COMPARE = """
import sys
import torch
import tel_triton

exported = torch.export.load(sys.argv[1] + "/exported.pt2").module()
layer, x, y = torch.load(sys.argv[1] + "/whole.pt", weights_only=False)
assert torch.equal(exported(x), y)
assert torch.equal(layer(x), y)
"""


def test_a_curve_from_a_lambda_opens_in_another_process(tmp_path):
    layer = layer_with(tel.Routing(lambda u: entmax(u)), "cpu")
    x = torch.randn(9, 4)
    assert_follows(layer, layer, entmax)
    torch.save((layer, x, layer(x)), tmp_path / "whole.pt")
    torch.export.save(torch.export.export(layer, (x,)), tmp_path / "exported.pt2")
    python("-c", LOAD_AND_COMPARE, tmp_path)
