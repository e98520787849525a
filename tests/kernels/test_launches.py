"""What is launched for a call: the choice of algorithm, the bounds on grids and memory, and what must compile."""

import gc
import weakref
from unittest.mock import MagicMock

import pytest
import torch
from cases import DEVICE, assert_accurate, assert_close, exact, make, run
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode

import tel_triton as tel
from tel_triton import dispatch
from tel_triton.problem import WORKSPACE_BYTES, Shape

pytest.importorskip("triton")
from triton.runtime.jit import KernelInterface, mangle_type

from tel_triton.bench import offline
from tel_triton.kernels import backend, guard, probe
from tel_triton.kernels.dense.launcher import DenseLauncher
from tel_triton.kernels.runtime import compiler, device, job, replay
from tel_triton.kernels.sparse import launcher
from tel_triton.kernels.sparse.launcher import SparseLauncher


@pytest.fixture
def dry(monkeypatch):
    """As `launches`, with (kernel, grid, arguments by name), but nothing runs. The card is an H100."""
    seen = []

    def record(kernel, grid):
        def launch(*args, **named):
            arguments = dict(zip(kernel.arg_names, args, strict=False)) | named
            seen.append(
                (kernel, grid, {name: signature(value) for name, value in arguments.items()})
            )

        return launch

    monkeypatch.setattr(KernelInterface, "__getitem__", record)
    for module in (
        device,
        compiler,
        guard,
    ):  # with no driver, the card is the stand-in and nothing is compiled
        monkeypatch.setattr(module, "launch_context", lambda: None)
    return seen


def signature(value):
    if isinstance(value, tuple):
        return tuple(map(signature, value))
    return (value.dtype, value.data_ptr() % 16) if torch.is_tensor(value) else value


def step(shape, name="triton", dtype=torch.float32, **changes):
    problem = offline.meta_problem(Shape(*shape), dtype)._replace(**changes)
    y, saved = dispatch.forward(problem, name, keep=True)
    return y, *dispatch.backward(problem._replace(gamma=saved[0]), name, saved, y, [True] * 4)


@pytest.mark.parametrize(
    ("shape", "routing", "expected"),
    [
        ((256, 32, 4, 10, 4), "smooth_step", {"dense"}),
        ((8192, 64, 8, 32, 9), "smooth_step", {"dense"}),
        ((8192, 64, 8, 32, 10), "smooth_step", {"dense", "sparse"}),
        ((8192, 64, 8, 32, 12), "smooth_step", {"dense", "sparse"}),
        ((8192, 64, 8, 32, 13), "smooth_step", {"sparse"}),
        ((1024, 64, 8, 8, 14), "smooth_step", {"dense", "sparse"}),
        ((1024, 64, 8, 8, 20), "smooth_step", {"sparse"}),
        ((8, 64, 8, 32, 9), "smooth_step", {"dense", "sparse"}),
        ((4096, 1024, 100, 32, 6), "smooth_step", {"dense"}),
        ((4096, 1024, 100, 2, 9), "smooth_step", {"dense", "sparse"}),
        ((4096, 1024, 100, 2, 7), "smooth_step", {"dense", "sparse"}),
        ((4096, 1024, 100, 2, 12), "smooth_step", {"dense", "sparse"}),
        ((2**19, 1024, 100, 2, 12), "smooth_step", {"sparse"}),
        ((4096, 1024, 1000, 2, 12), "smooth_step", {"sparse"}),
        ((8, 64, 8, 2, 14), "logistic", {"dense"}),
        ((8192, 64, 8, 32, 4), "hard", {"sparse"}),
    ],
)
def test_what_shapes_settle(shape, routing, expected, dry):
    step(shape, routing=tel.Routing.named(routing))
    names = [kernel.fn.__name__ for kernel, *_ in dry]
    for suffix in ("_forward_kernel", "_backward_kernel"):
        assert {name.removesuffix(suffix) for name in names if name.endswith(suffix)} == expected
    assert ("probe" in names) == (len(expected) == 2)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("gamma", "loser", "sum_trees"), [(0.01, DenseLauncher, False), (100, SparseLauncher, True)]
)
@pytest.mark.emulated
def test_the_device_chooses_by_sparsity(gamma, loser, sum_trees, monkeypatch):
    tensors = make(5, 4, 2, 1, 8)
    assert_accurate(tensors, "triton", gamma=gamma, sum_trees=sum_trees)
    backend._choose.cache_clear()
    for method in ("forward", "backward"):  # the other does it all
        monkeypatch.setattr(loser, method, lambda *_: None)
    assert_accurate(tensors, "triton", gamma=gamma, sum_trees=sum_trees)


@pytest.mark.kernels
@pytest.mark.parametrize("gamma", [0.01, 100])
@pytest.mark.parametrize(
    "shape", [(70, 5, 3, 1, 10), (5, 131, 131, 1, 7)]
)  # the second's gradients are never zeroed
def test_in_deterministic_mode_the_algorithm_not_chosen_leaves_no_trace(
    shape, gamma, deterministic
):
    assert_accurate(make(*shape), "triton", gamma=gamma)  # in this mode, new memory holds NaN


@pytest.mark.kernels
@pytest.mark.parametrize("gamma", [0.01, 100])
@pytest.mark.emulated
def test_half_precision_sums_are_rounded_whichever_algorithm_made_them(
    gamma, monkeypatch, launches
):
    monkeypatch.setattr(launcher, "FLAG_DEPTH", 8)
    monkeypatch.setattr(
        torch, "empty_like", lambda like, **options: torch.full_like(like, torch.nan, **options)
    )
    tensors = make(6, 4, 2, 1, 8, dtype=torch.bfloat16)
    assert_close(run(tensors, "triton", gamma=gamma), exact(tensors, gamma=gamma), 2**-7)
    assert {"probe", "flag_touched"} <= {name for name, *_ in launches}


@pytest.mark.kernels
@pytest.mark.parametrize(("gamma", "lists_terms"), [(0.01, True), (100, False)])
def test_sparse_gradients_follow_the_probe(gamma, lists_terms, monkeypatch):
    monkeypatch.setattr(backend, "DEEP", 8)
    calls, listed = [], backend.row_sparse.weight_gradients
    monkeypatch.setattr(
        backend.row_sparse, "weight_gradients", lambda *args: calls.append(args) or listed(*args)
    )
    x, *weights = tensors = make(5, 4, 2, 1, 8)
    weights = [weight.to(DEVICE).detach().requires_grad_() for weight in weights]
    y = tel.tree_ensemble(x.to(DEVICE), *weights, gamma=gamma, backend="triton", sparse_grad=True)
    gradients = torch.autograd.grad(y, weights, y.detach())
    assert bool(calls) == lists_terms
    assert_close(
        [each.to_dense() for each in gradients],
        exact(tensors, gamma=gamma, grad_y=y.detach().cpu())[2:],
    )


@pytest.mark.kernels
def test_backward_follows_the_choice_that_wrote_its_tape():
    tensors = [tensor.to(DEVICE) for tensor in make(5, 4, 2, 1, 8)]
    problem = dispatch.Problem(
        *tensors, 0.01, tel.Routing.named("smooth_step"), True, torch.float32
    )
    y, saved = dispatch.forward(problem, "triton", True)
    stale = problem._replace(
        gamma=saved[0], split_weight=0 * tensors[1], split_bias=0 * tensors[3]
    )  # all soft
    found = dispatch.backward(stale, "triton", saved, y, [False, False, True, False]).leaf_weight
    assert_close([found], exact(tensors, gamma=0.01, grad_y=y.cpu())[3:4])


@pytest.mark.kernels
def test_the_probe_estimates_the_splits_reached():
    x, split_weight, _, split_bias = tensors = [
        tensor.to(DEVICE) for tensor in make(300, 8, 1, 5, 8)
    ]
    problem = dispatch.Problem(*tensors, 1.0, tel.Routing.named("smooth_step"), True, x.dtype)
    votes, _ = probe.gates(problem, SparseLauncher(job.Job.of(problem)), 0, None, False)
    splits = (tel.decision_path(x, split_weight, split_bias).node < 255).sum() / (300 * 5)
    assert 0.85 < -votes.sum() / (2 * 32 * 32) / splits < 1.18


@pytest.mark.kernels
def test_noting_a_pass_keeps_no_tensor():
    """An output that outlived its step would tie the weights' gradients to that stream, and spoil a graph's capture."""
    tensors = [tensor.to(DEVICE).requires_grad_() for tensor in make(6, 3, 2, 1, 2)]
    gc.disable()
    try:
        outputs = [
            weakref.ref(tel.tree_ensemble(*tensors, backend="triton_sparse")) for _ in range(3)
        ]
        assert [output() for output in outputs] == [None] * 3
    finally:
        gc.enable()


class PeakBytes(TorchDispatchMode):
    def __init__(self, holder=weakref.WeakSet):
        super().__init__()
        self.live, self.peak = holder(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if torch.is_tensor(result) and not function.is_view:
            self.live.add(result.untyped_storage())
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.live))
        return result


@pytest.mark.parametrize("is_deterministic", [False, True])
@pytest.mark.parametrize("name", ["triton", "triton_sparse"])
@pytest.mark.parametrize(
    "shape",
    [
        (65_536, 64, 8, 256, 10),  # 17 billion leaves
        (16, 4, 1000, 70_000, 1),  # more trees than a grid's second axis takes
        (2**23 + 16, 256, 2, 1, 8),  # and more tiles of rows
        (4096, 1024, 100, 320, 6),
        (1000, 8, 20_000, 64, 8),
        (3000, 22_000, 3, 3, 7),
        (30_000, 1000, 100, 8, 11),
        (1024, 1024, 100, 80, 8),  # these keep large tapes, beside a walk
        (1024, 256, 10, 80, 10),
        (16_384, 1024, 10, 10, 8),
        (10_000, 256, 100, 50, 10),
        (8192, 64, 8, 64, 10),
        (8192, 128, 64, 48, 10),
        (4232, 1248, 12, 8, 8),  # the last chunk is ragged, and has fewer tiles to a program
        (479, 1438, 3, 270, 8),
        (60_000, 128, 32, 3, 12),
        (100_000, 100, 30, 1, 10),
        (4096, 32, 8, 4, 18),
        (2001, 33, 5, 7, 14),
        (256, 100, 20, 10, 14),
        (307, 8, 47, 1, 18),
        (8192, 64, 8, 16, 16),
        (4096, 64, 8, 16, 14),
    ],
)
def test_grids_and_workspace_are_bounded(shape, name, is_deterministic, dry, request):
    if is_deterministic:
        request.getfixturevalue("deterministic")
    with PeakBytes() as memory:
        y, *gradients = step(shape, name)
    assert all(len(grid) == 1 and 0 < grid[0] < 2**31 for _, grid, _ in dry)
    inputs_and_gradients = 2 * sum(gradient.nbytes for gradient in gradients)
    assert memory.peak - y.nbytes - inputs_and_gradients <= WORKSPACE_BYTES


def test_a_walk_through_many_large_trees_keeps_its_tape_and_short_offsets(dry):
    step((8192, 4096, 8, 130, 12), "triton_sparse")
    step((8192, 64, 8, 16, 16))
    walks = [
        arguments for kernel, _, arguments in dry if kernel.fn.__name__ == "sparse_backward_kernel"
    ]
    assert all(each["step"] * each["FEATURES"] << each["DEPTH"] < 2**31 for each in walks)
    assert walks[-1]["is_kept"]


def test_a_chunk_that_is_mostly_lists_leaves_room_for_long_turns(deterministic, dry):
    step((60_000, 16, 4, 50, 11), dtype=torch.bfloat16)
    assert len(dry) < 2000


@pytest.mark.parametrize(
    "shape",
    [
        (8192, 64, 8, 32, 10),
        (8192, 64, 8, 64, 10),
        (8192, 128, 32, 32, 10),
        (30_000, 128, 32, 4, 10),
        (4096, 32, 4, 10, 12),
        (4096, 301, 7, 17, 9),
        (4096, 64, 8, 8, 13),
    ],
)
def test_a_replay_has_room_for_all_its_scratch_at_once(shape, dry):
    problem = offline.meta_problem(Shape(*shape), torch.float32)
    algorithms, tape_bytes = backend._choose(job.Job.of(problem), "triton")
    assert all(algorithms)
    assert algorithms.is_replayable
    with PeakBytes(set) as forward:
        y, saved = dispatch.forward(problem, "triton", keep=True)
    with PeakBytes(set) as backward:
        gradients = dispatch.backward(
            problem._replace(gamma=saved[0]), "triton", saved, y, [True] * 4
        )
    assert forward.peak - y.nbytes <= WORKSPACE_BYTES
    assert (
        backward.peak + tape_bytes - sum(gradient.nbytes for gradient in gradients)
        <= WORKSPACE_BYTES
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("name", "depth"), [("triton", 4), ("triton", 8), ("triton", 10), ("triton_sparse", 8)]
)
def test_rows_trees_and_gamma_compile_nothing(name, depth, dtype, dry):
    def variants():
        """Triton compiles for each dtype and constant, and for a number that is 1 or a multiple of 16 unless told."""
        for kernel, _, arguments in dry:
            fixed = getattr(kernel, "kwargs", vars(kernel))["do_not_specialize"]
            sizes = {
                name: value
                for name, value in arguments.items()
                if name.islower() and type(value) in (int, float)
            }
            hints = {
                name: name in fixed or (value == 1, value % 16 == 0)
                for name, value in sizes.items()
            }
            yield kernel, *(arguments | hints).items(), *map(mangle_type, sizes.values())

    step((64, 8, 2, 1, depth), name, dtype, gamma=1.0)
    step((64, 8, 2, 2, depth), name, dtype, gamma=1.0)
    first = set(variants())
    for rows, trees, gamma in zip(range(65, 5000, 100), range(1, 51), range(1, 51), strict=True):
        step((rows, 8, 2, trees, depth), name, dtype, gamma=gamma / 7)
    assert set(variants()) == first


def test_precision_follows_pytorch(dry):
    try:
        for precision in ("highest", "high"):
            torch.set_float32_matmul_precision(precision)
            step((1, 1, 1, 1, 1))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert [arguments["ORDER"] for *_, arguments in dry if "ORDER" in arguments] == [3, 3, 2, 2]


@pytest.mark.parametrize("name", ["triton", "triton_sparse"])
@pytest.mark.parametrize("rows", [1, 63, 64, 8192, 2**22])
@pytest.mark.parametrize(("trees", "depth"), [(32, 10), (8, 14)])
def test_the_compiler_is_told_the_size_of_the_tape(name, rows, trees, depth, dry):
    problem = offline.meta_problem(Shape(rows, 64, 8, trees, depth))
    saved = dispatch.forward(problem, name, keep=True)[1]
    assert [(each.shape, each.dtype) for each in dispatch.memo_like(problem, name)] == [
        (each.shape, each.dtype) for each in saved
    ]
    assert (saved[1].numel() > 100 * rows) == (
        rows < 2**22
    )  # a job in chunks keeps nothing for its rows


@pytest.mark.parametrize(("trees", "depth"), [(32, 10), (8, 14)])
def test_one_compiled_graph_knows_the_tape_for_any_rows(trees, depth, dry):
    problem, mode = (
        offline.meta_problem(Shape(777, 64, 8, trees, depth)),
        FakeTensorMode(shape_env=ShapeEnv()),
    )
    x = mode.from_tensor(torch.empty(777, 64), static_shapes=False)
    with mode:
        size = dispatch.memo_like(problem._replace(x=x), "triton")[1].shape[0].node.expr
    assert not [guard for guard in mode.shape_env.guards if guard.expr.has(x.shape[0].node.expr)]
    for rows in (2, 3000, 50_000):
        tape = dispatch.memo_like(problem._replace(x=problem.x.new_empty(rows, 64)), "triton")[1]
        assert size.subs(x.shape[0].node.expr, rows) == len(tape)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("triton_sparse", (5, 4, 2, 3, 2), torch.float32),
        ("triton_dense", (5, 5, 2, 1, 7), torch.float16),
        ("triton_dense", (5, 130, 33, 2, 2), torch.float32),
    ],
)
def test_a_replayed_pass_is_of_its_own_tensors(name, shape, dtype, monkeypatch):
    for seed in range(4):
        tensors, gamma = make(*shape, dtype=dtype, seed=seed), 1.0 + seed
        assert_close(
            run(tensors, name, gamma=gamma),
            exact(tensors, gamma=gamma),
            max(1e-4, torch.finfo(dtype).eps),
        )
        if seed == 1:
            monkeypatch.setattr(
                backend.passes, "run", lambda *_: pytest.fail("the pass was not replayed")
            )


def test_a_replay_on_a_card_passes_addresses(monkeypatch):
    def tensors():
        return (
            torch.empty(9)[1:],
            0.5 + torch.rand(()).item(),
            None,
            torch.empty(80, dtype=torch.uint8)[16:],
        )

    x, gamma, _, tape = given = tensors()
    y, scratch, kernel = torch.empty(4, 2), torch.empty(6), MagicMock()
    arguments = [x, gamma, tape.view(torch.int16)[4:], (y[1:], None), scratch, scratch[2:], 7]
    script = replay.Script([replay.Launch(kernel, (1, 1, 1), arguments)], given, [y])
    monkeypatch.setattr(replay, "takes_addresses", lambda _: True)
    x, gamma, _, tape = given = tensors()
    (y,) = script(given)
    *found, first, second, size = kernel.__getitem__.return_value.call_args.args
    assert found == [x.data_ptr(), gamma, tape.data_ptr() + 8, (y.data_ptr() + 8, None)]
    assert (second - first, size) == (8, 7)


@pytest.mark.kernels
def test_a_replay_tells_apart_tensors_that_were_once_the_same():
    x, *weights = (tensor.to(DEVICE) for tensor in make(4, 2, 2, 1, 2))
    problem = dispatch.Problem(
        x, *weights, torch.ones((), device=DEVICE), tel.Routing.named("logistic"), True, x.dtype
    )
    for grad_y in (x, x, x, torch.randn_like(x)):
        gradients = dispatch.backward(problem, "triton", (), grad_y, [True] * 4)
    assert_close(gradients, exact([x, *weights], routing="logistic", grad_y=grad_y)[1:])
