"""The public functions' results and errors."""

from operator import itemgetter

import pytest
import torch
from cases import (
    BACKENDS,
    ROUTINGS,
    assert_close,
    device_of,
    exact,
    make,
    needs_triton,
    python,
    run,
)

import tel_triton as tel
from tel_triton import dispatch, reference
from tel_triton.cpu import backend as cpu


def arguments(**changes):
    return (
        dict(
            zip(
                ("x", "split_weight", "leaf_weight", "split_bias"), make(5, 3, 2, 4, 2), strict=True
            )
        )
        | changes
    )


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"x": torch.ones(5, 4)}, ValueError, r"x must have shape \[..., 3\].*got \[5, 4\]"),
        ({"x": torch.ones(())}, ValueError, r"x must have shape \[..., 3\].*got \[\]"),
        ({"x": [[1.0, 2.0, 3.0]]}, TypeError, "x must be a torch.Tensor, got list"),
        (
            {"x": torch.ones(5, 3, dtype=torch.long)},
            TypeError,
            "x must be float16.*got torch.int64",
        ),
        (
            {"x": torch.ones(5, 3).double()},
            TypeError,
            "split_weight must have the dtype of x, torch.float64, got torch.float32",
        ),
        ({"x": torch.ones(5, 3).to_sparse()}, TypeError, "x must be a dense tensor"),
        (
            {"split_weight": torch.ones(3, 3)},
            ValueError,
            r"split_weight must have shape.*got \[3, 3\]",
        ),
        (
            {"split_weight": torch.ones(0, 3, 3)},
            ValueError,
            r"split_weight must have shape.*got \[0, 3, 3\]",
        ),
        (
            {"split_weight": torch.ones(4, 4, 3)},
            ValueError,
            r"split_weight must hold 2\*\*depth - 1.*got 4",
        ),
        ({"split_weight": torch.ones(3).expand(4, 2**25 - 1, 3)}, ValueError, "depth from 1 to 24"),
        (
            {"split_weight": torch.ones(4, 3, 3, device="meta")},
            ValueError,
            "split_weight must be on the device of x, cpu, got meta",
        ),
        (
            {"leaf_weight": torch.ones(4, 3, 2)},
            ValueError,
            r"leaf_weight must have shape \[4, 4, .*got \[4, 3, 2\]",
        ),
        (
            {"split_bias": torch.ones(4)},
            ValueError,
            r"split_bias must have shape \[4, 3\].*got \[4\]",
        ),
        *[
            ({"gamma": gamma}, ValueError, "gamma must be from 1e-12 to 1e")
            for gamma in (0, -1, 1e-13, 1e13, float("nan"))
        ],
        ({"gamma": "1"}, TypeError, "gamma must be a float or a 0-d tensor, got str"),
        ({"gamma": torch.ones(2)}, ValueError, r"gamma must be .* 0-d tensor, got shape \[2\]"),
        ({"routing": "soft"}, ValueError, "routing must be one of .*'smooth_step'.*got 'soft'"),
        ({"backend": "cuda"}, ValueError, "backend must be one of .*'triton'.*got 'cuda'"),
    ],
)
def test_bad_arguments_are_named(changes, kind, message):
    with pytest.raises(kind, match=message):
        tel.tree_ensemble(**arguments(**changes))


@pytest.mark.parametrize(
    "function", [tel.reached_leaves, tel.routing_entropy, tel.leaf_probabilities, tel.decision_path]
)
def test_every_function_checks_its_arguments(function):
    with pytest.raises(ValueError, match="x must have shape"):
        function(torch.ones(2, 5), torch.ones(1, 3, 4))


@needs_triton
def test_a_named_backend_raises_rather_than_hand_over(monkeypatch):
    with pytest.raises(TypeError, match="'triton_dense' takes float16, bfloat16 or float32"):
        tel.tree_ensemble(*make(2, 2, 2, 2, 2, dtype=torch.float64), backend="triton_dense")
    pytest.importorskip(
        "tel_triton.kernels.backend"
    )  # first, or the kernels would keep the patched value
    monkeypatch.setattr("tel_triton.kernels.runtime.device.INTERPRETED", False)
    with pytest.raises(ValueError, match="needs tensors on a GPU, or TRITON_INTERPRET=1"):
        tel.tree_ensemble(**arguments(backend="triton"))
    monkeypatch.setattr(dispatch, "HAS_TRITON", False)
    with pytest.raises(ValueError, match="needs Triton, which is not installed"):
        tel.tree_ensemble(**arguments(backend="triton"))


@pytest.mark.parametrize(
    "call",
    [
        lambda layer, x: layer(x).sum().backward(),
        lambda layer, x: torch.func.grad(lambda x: layer(x).sum())(x),
        lambda layer, x: torch.export.export(layer, (x,)).module()(x),
        lambda layer, x: layer.routing_entropy(x).backward(),
        lambda layer, x: layer.sparsity_report(x),
        lambda layer, x: tel.reached_leaves(x, layer.split_weight, backend=layer.backend),
    ],
)
@pytest.mark.parametrize("backend", ["cpu", "cpu_dense", "reference"])
def test_the_backend_that_is_named_is_the_only_one_that_runs(backend, call, monkeypatch):
    seen = set()

    def record(function, name_of):
        return lambda *arguments: seen.add(name_of(arguments)) or function(*arguments)

    for direction in ("forward", "backward"):
        monkeypatch.setattr(cpu, direction, record(getattr(cpu, direction), itemgetter(1)))
    monkeypatch.setattr(
        reference, "tree_ensemble", record(reference.tree_ensemble, lambda _: "reference")
    )
    call(tel.TreeEnsemble(3, 2, 2, 2, backend=backend), torch.randn(4, 3))
    assert seen == {backend}


@pytest.mark.parametrize(
    "disguise", [lambda tensor: torch._neg_view(-tensor), lambda tensor: tensor.mT.contiguous().mT]
)
@pytest.mark.parametrize("place", range(5))
def test_any_one_tensor_may_be_a_view(place, disguise):
    tensors = [*make(6, 4, 3, 2, 2), torch.randn(6, 3)]
    *views, grad_y = (
        disguise(tensor) if i == place else tensor for i, tensor in enumerate(tensors)
    )
    assert_close(run(views, "cpu", grad_y=grad_y), exact(tensors[:-1], grad_y=tensors[-1]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_results_keep_the_dtype_of_x_and_autocast_leaves_float64(dtype):
    x, split_weight, leaf_weight = make(5, 3, 2, 2, 2, bias=False, dtype=dtype)
    with torch.autocast("cpu", enabled=dtype == torch.float64):
        paths = (
            tel.leaf_probabilities(x, split_weight),
            tel.decision_path(x, split_weight).probability,
        )
        assert {
            result.dtype for result in (*paths, tel.tree_ensemble(x, split_weight, leaf_weight))
        } == {dtype}


def test_a_small_probability_is_precise_on_either_side():
    x = torch.tensor([[2**-13 - 0.5], [0.5 - 2**-13]])
    smaller = tel.leaf_probabilities(x, torch.ones(1, 1, 1))[:, 0].diagonal()
    assert smaller.tolist() == pytest.approx([2**-26 * (3 - 2**-12)] * 2, rel=1e-6, abs=0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_logistic_routing_reaches_a_leaf_whose_probability_underflows(backend):
    x, split_weight = (
        torch.tensor([[1e4], [-1e4]]).to(device_of(backend)),
        torch.ones(1, 3, 1).to(device_of(backend)),
    )
    assert tel.reached_leaves(x, split_weight, routing="logistic", backend=backend).tolist() == [
        [4],
        [4],
    ]
    assert len(tel.decision_path(x, split_weight, routing="logistic").node) == 2 * 7


def test_trains_without_triton_and_loads_little():
    python(
        "-c",
        "import sys; sys.modules['triton'] = None\n"
        "import torch, tel_triton\n"
        "assert not {'numba', 'sklearn', 'pandas', 'matplotlib'} & set(sys.modules)\n"
        "layer = tel_triton.TreeEnsemble(3, 2); layer(torch.randn(4, 3)).sum().backward()\n"
        "assert layer.split_weight.grad.any()",
    )


@pytest.fixture(params=[0, 2, 2**30, None], ids=["gathers", "both", "products", "every node"])
def any_way_to_logits(request, monkeypatch):
    monkeypatch.setattr("tel_triton.diagnostics.paths.DENSE_ENTRIES_PER_GATHER", request.param)
    monkeypatch.setattr("tel_triton.diagnostics.paths._is_small", lambda *_: request.param is None)


@pytest.mark.usefixtures("any_way_to_logits")
@pytest.mark.parametrize("routing", ROUTINGS)
def test_decision_path_lists_the_leaves_that_have_probability(routing):
    x, split_weight, leaf_weight, split_bias = tensors = [
        t.requires_grad_() for t in make(6, 3, 2, 2, 4, dtype=torch.float64)
    ]
    options = {"gamma": 1.5, "routing": routing}
    dense = tel.leaf_probabilities(x.view(2, 3, 3), split_weight, split_bias, **options).view(
        6, 2, 16
    )
    row, tree, node, probability = tel.decision_path(
        x.view(2, 3, 3), split_weight, split_bias, **options
    )
    assert ((row * 2 + tree) * 31 + node).diff().gt(0).all()
    nodes = torch.zeros(6, 2, 31, dtype=torch.float64).index_put((row, tree, node), probability)
    assert (nodes > 0).sum() == len(node)
    assert nodes[..., 0].eq(1).all()
    assert_close(
        [nodes[..., 15:], nodes[..., :15]], [dense, nodes[..., 1::2] + nodes[..., 2::2]], 1e-12
    )
    y, expected = (
        torch.einsum("btl,tlk->bk", nodes[..., 15:], leaf_weight),
        tel.tree_ensemble(*tensors, **options),
    )
    assert_close(
        [y, *torch.autograd.grad(y.sum(), tensors)],
        [expected, *torch.autograd.grad(expected.sum(), tensors)],
        1e-10,
    )


@pytest.mark.usefixtures("any_way_to_logits")
@pytest.mark.parametrize("entries", [5, 1000])
def test_decision_path_has_every_derivative_in_any_chunks(entries, monkeypatch):
    monkeypatch.setattr("tel_triton.diagnostics.paths.WORKSPACE_BYTES", entries * 32 * 2)
    x, split_weight, _, split_bias = make(4, 2, 1, 2, 2, dtype=torch.float64)
    inputs = [
        tensor.requires_grad_()
        for tensor in (x, split_weight, split_bias, torch.tensor(2.0).double())
    ]

    def probability(x, split_weight, split_bias, gamma):
        return tel.decision_path(x, split_weight, split_bias, gamma=gamma).probability

    _, _, node, found = tel.decision_path(*inputs[:3], gamma=2)
    dense = tel.leaf_probabilities(*inputs[:3], gamma=2)
    assert_close([found[node >= 3]], [dense[dense > 0]], 1e-12)
    assert torch.autograd.gradcheck(probability, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(probability, inputs, fast_mode=True)
    expected = torch.autograd.functional.jacobian(probability, tuple(inputs))
    assert_close(torch.func.jacrev(probability, (0, 1, 2, 3))(*inputs), expected, 1e-12)


@pytest.mark.usefixtures("any_way_to_logits")
def test_decision_path_keeps_for_backward_in_proportion_to_its_result():
    layer, x, kept = tel.TreeEnsemble(256, 1), torch.randn(64, 256), {}

    def count(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        path = tel.decision_path(x, layer.split_weight, layer.split_bias)
    assert path.probability.requires_grad
    assert sum(kept.values()) - x.nbytes - layer.split_weight.nbytes < 3 * sum(
        column.nbytes for column in path
    )


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_nan_split_spoils_only_its_own_tree(backend, routing):
    tensors, options = make(5, 3, 2, 3, 2), {"routing": routing, "sum_trees": False}
    clean_y, _, *clean = run(tensors, backend, **options)
    tensors[1][1, 0] = torch.nan
    y, grad_x, *gradients = run(tensors, backend, **options)
    assert y[:, 1].isnan().all()
    assert_close(
        [y[:, ::2], *(each[::2] for each in gradients)],
        [clean_y[:, ::2], *(each[::2] for each in clean)],
    )
    assert routing != "hard" or not (grad_x.any() or gradients[0].any() or gradients[2].any())


@pytest.mark.usefixtures("any_way_to_logits")
def test_hard_paths_give_a_nan_split_no_gradient():
    x, split_weight, _, split_bias = make(5, 3, 2, 3, 2)
    split_weight[1, 0] = x[0, 0] = torch.nan
    inputs = [tensor.requires_grad_() for tensor in (x, split_weight, split_bias)]
    for probability in (
        tel.leaf_probabilities(*inputs, routing="hard"),
        tel.decision_path(*inputs, routing="hard")[3],
    ):
        assert not any(
            gradient.any() for gradient in torch.autograd.grad(probability.square().sum(), inputs)
        )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("fault", ["infinite x", "nan leaf"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_backend_that_multiplies_by_zero_gives_nan_and_never_another_number(backend, fault):
    tensors, limit = make(3, 3, 2, 2, 4), make(3, 3, 2, 2, 4)
    if fault == "infinite x":
        tensors[0][0, 0], limit[0][0, 0] = torch.inf, 1e30
    else:
        unused = tel.leaf_probabilities(*tensors[:2], tensors[3]).sum(0) == 0
        assert unused.any()
        tensors[2][unused] = torch.nan
    for got, expected in zip(run(tensors, backend), exact(limit), strict=True):
        assert (torch.isclose(got.double(), expected, atol=1e-4) | ~got.isfinite()).all()


@pytest.mark.usefixtures("any_way_to_logits")
@pytest.mark.parametrize("routing", ["smooth_step", "hard"])
def test_a_path_goes_left_at_a_nan_split_and_one_that_no_row_reaches_spoils_nothing(routing):
    x, split_weight = (
        torch.tensor([[1.0], [-1.0]]),
        torch.tensor([[[1.0], [0.25], [torch.nan]]], requires_grad=True),
    )
    row, _, node, probability = tel.decision_path(x, split_weight, routing=routing)
    assert node[row == 1].tolist() == [0, 2, 5]
    assert probability.isnan().tolist() == [False] * (len(node) - 1) + [True]
    leaves = tel.leaf_probabilities(x[:1], split_weight, routing=routing)
    assert leaves[0, 0, 2:].tolist() == [0, 0]
    assert torch.autograd.grad(leaves.square().sum(), split_weight)[0].isfinite().all()


def test_decision_path_of_a_deep_tree_is_small():
    x, split_weight = torch.randn(50, 1), torch.ones(1, 1, 1).expand(2, 2**24 - 1, 1)
    assert len(tel.decision_path(x, split_weight, gamma=1e-9).node) == 50 * 2 * 25
    assert len(tel.decision_path(x[:0], split_weight).node) == 0


@pytest.mark.parametrize("backend", BACKENDS)
def test_reached_leaves_and_entropy(backend):
    x, split_weight, _, split_bias = make(6, 3, 1, 2, 3)
    inputs = [
        tensor.to(device_of(backend)).requires_grad_()
        for tensor in (x.view(2, 3, 3), split_weight, split_bias)
    ]
    doubles = [tensor.detach().double().requires_grad_() for tensor in inputs]
    probability = tel.leaf_probabilities(*doubles)
    leaves, entropy = (
        tel.reached_leaves(*inputs, backend=backend),
        tel.routing_entropy(*inputs, backend=backend),
    )
    gradients = torch.autograd.grad(entropy.sum(), inputs)
    assert leaves.dtype == torch.long
    assert torch.equal(leaves, (probability > 0).sum(-1))
    assert entropy[leaves == 1].eq(0).all()
    expected = -probability.square().sum(-1).log()
    assert_close([entropy, *gradients], [expected, *torch.autograd.grad(expected.sum(), doubles)])
