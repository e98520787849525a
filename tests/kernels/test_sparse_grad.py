"""Row-sparse gradients by the sparse algorithm, and what a step asks of the host."""

import re
from collections import Counter

import pytest
import torch
from cases import DEVICE, assert_close, exact, make, run, use_settings

import tel_triton as tel
from tel_triton import dispatch

pytest.importorskip("triton")

from triton.runtime.jit import KernelInterface

from tel_triton.kernels import adam, backend, guard
from tel_triton.kernels.runtime import replay
from tel_triton.kernels.sparse import launcher, plan

# NumPy warns of NaN in the interpreter.
pytestmark = [pytest.mark.kernels, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.fixture
def no_dense_gradients(monkeypatch):
    """Make it an error to fall back on the ordinary backward pass."""
    monkeypatch.setattr(backend, "backward", None)


def assert_lists_the_nonzero_rows(tensors, name="triton_sparse", tolerance=1e-5, **options):
    """Assert that the results are right, and that the same rows are listed as in float64."""
    results = run(tensors, name, sparse_grad=True, **options)
    expected = exact(tensors, **options)
    for gradient, exact_gradient in zip(results[2:], expected[2:], strict=True):
        rounded = exact_gradient.to(gradient.dtype)
        assert torch.equal(gradient.indices(), rounded.to_sparse(2).indices())
    assert_close([result.to_dense() for result in results], expected, tolerance)


def names_of(launches):
    return [name for name, _, _ in launches]


@pytest.mark.emulated
@pytest.mark.usefixtures("no_dense_gradients")
class TestRows:
    def test_trees_whose_splits_start_within_a_word(self, launches):
        assert_lists_the_nonzero_rows(make(32, 8, 2, 3, 7), gamma=0.4)
        programs = {name: grid[0] for name, grid, _ in launches}
        assert programs["sparse_backward_kernel"] > 1
        assert programs["write_indices"] > 1

    def test_every_bit_of_a_word_and_rows_of_several_tiles(self):
        assert_lists_the_nonzero_rows(make(1, 70, 37, 1, 5), gamma=50.0)

    def test_no_forks(self):
        assert_lists_the_nonzero_rows(make(3, 3, 2, 2, 3), gamma=1e-9)

    def test_tracks_that_fill(self, either_mode, monkeypatch):
        use_settings(monkeypatch, walk_programs=0)
        monkeypatch.setattr(launcher, "TAPE_BYTES", 1)
        assert_lists_the_nonzero_rows(make(3, 3, 2, 2, 3), gamma=3.0)

    def test_chunks_of_rows_with_no_tape(self, sum_trees, monkeypatch, launches):
        monkeypatch.setattr(launcher, "SUM_BYTES", 1)
        assert_lists_the_nonzero_rows(make(33, 3, 2, 1, 6), gamma=0.1, sum_trees=sum_trees)
        assert names_of(launches).count("sparse_forward_kernel") == 2

    def test_a_row_is_zero_only_if_all_its_columns_are(self):
        tensors = make(2, 3, 20, 1, 5)
        grad_y = torch.zeros(2, 20)
        grad_y[1, -1] = 1
        assert_lists_the_nonzero_rows(tensors, gamma=0.5, grad_y=grad_y)

    def test_a_row_that_rounds_to_zero_is_not_listed(self):
        # The row forks, and the right leaf has 0.001 of it.
        tensors = [torch.ones(1, 1), torch.full((1, 1, 1), 0.48), torch.ones(1, 2, 1)]
        _, grad_leaf = run(
            [tensor.half() for tensor in tensors],
            "triton_sparse",
            sparse_grad=True,
            needs_grad=[False, False, True],
            grad_y=torch.full((1, 1), 1e-6),
        )
        assert grad_leaf.indices().tolist() == [[0], [0]]

    def test_many_rows_are_summed_in_float64(self, monkeypatch):
        monkeypatch.setattr(plan, "SUM_CHUNK_ROWS", 16)
        # Every row reaches the first leaf. In float32, the total of the first 16 absorbs each 1.
        tensors = [torch.ones(32, 1), torch.ones(1, 31, 1), torch.ones(1, 32, 1)]
        grad_y = torch.ones(32, 1)
        grad_y[:16] = 2**21
        *_, grad_leaf = run(tensors, "triton_sparse", sparse_grad=True, grad_y=grad_y)
        assert grad_leaf.values().tolist() == [[2**25 + 16]]

    def test_a_node_that_is_not_in_the_set_adds_to_no_other(self, monkeypatch):
        collect_nodes = launcher.SparseLauncher.collect_nodes

        def of_harder_trees(self, problem, gate, _tape, grad_y):
            harder = problem._replace(gamma=problem.gamma / 2)
            return collect_nodes(self, harder, gate, None, grad_y)

        monkeypatch.setattr(launcher.SparseLauncher, "collect_nodes", of_harder_trees)
        tensors = make(3, 3, 2, 1, 4)
        gradients = run(tensors, "triton_sparse", sparse_grad=True, gamma=2.0)[2:]
        for gradient, expected in zip(gradients, exact(tensors, gamma=2.0)[2:], strict=True):
            assert 0 < len(gradient.values()) < len(expected.to_sparse(2).values())
            assert_close([gradient.values()], [expected[tuple(gradient.indices())]])


@pytest.mark.emulated
@pytest.mark.parametrize(("gamma", "is_listed"), [(0.01, True), (100.0, False)])
def test_they_follow_the_probes_choice(gamma, is_listed, launches):
    assert_lists_the_nonzero_rows(make(5, 4, 2, 1, 8), "triton", 1e-4, gamma=gamma)
    assert "probe" in names_of(launches)
    assert ("write_indices" in names_of(launches)) == is_listed
    assert ("dense_backward_kernel" in names_of(launches)) != is_listed


def test_a_tape_that_forward_left_unwritten_is_not_read(no_dense_gradients, monkeypatch):
    monkeypatch.setattr(guard, "verdict", lambda *_: guard.Verdict.FAILED)
    forward = dispatch.forward

    def with_a_tape_of_zeros(*arguments):
        y, (gamma, tape) = forward(*arguments)
        return y, (gamma, tape.zero_())

    monkeypatch.setattr(dispatch, "forward", with_a_tape_of_zeros)
    assert_lists_the_nonzero_rows(make(5, 4, 2, 1, 8), "triton", gamma=0.1)


def test_the_tape_spares_a_second_walk(traffic):
    rows = 32
    features = 64
    x, *weights = make(rows, features, 1, 1, 8)
    weights = [weight.requires_grad_() for weight in weights]
    y = tel.tree_ensemble(x, *weights, gamma=0.01, backend="triton_sparse", sparse_grad=True)
    traffic["load"] = 0
    y.sum().backward()
    assert traffic["load"] < rows * 8 * features * x.itemsize / 2


# The host's work.


LAUNCH = "a launch"
READ = "a read"
# The operators that only allocate, make views, or look at a tensor's description.
FREE_OPERATORS = re.compile(
    ".*empty.*|resize_|.*sparse_coo_tensor.*|_indices|_values|sparse_dim|is_coalesced|"
    "_coalesced_|is_set_to|view|as_strided|unbind|slice|flatten|detach|resolve_conj|resolve_neg|to|alias|select"
)


def work_in(events):
    """The launches, the reads, and the outermost operators that would run a kernel on a GPU."""
    for event in events:
        name = event.name.removeprefix("aten::")
        is_operator = name != event.name and not FREE_OPERATORS.fullmatch(name)
        if is_operator or name in (LAUNCH, READ):
            yield name
        else:
            yield from work_in(event.cpu_children)


@pytest.mark.parametrize("has_zero_rows", [False, True])
def test_a_step_reads_twice_and_launches_little(has_zero_rows, monkeypatch):
    monkeypatch.setattr("tel_triton.optimizer.row_update_for", lambda _: adam.update_rows)
    layer = tel.TreeEnsemble(3, 2, 2, 4, sparse_grad=True, backend="triton_sparse", device=DEVICE)
    optimizer = tel.LazyAdam(layer.param_groups(0.01))
    x = torch.randn(4, 3, device=DEVICE, requires_grad=True)
    grad_y = torch.randn(4, 2, device=DEVICE)
    # The first step allocates the optimiser's state.
    layer(x).backward(grad_y)
    optimizer.step()
    x.grad = None

    get_launcher = KernelInterface.__getitem__

    def labelled_launcher(kernel, grid):
        return torch.profiler.record_function(LAUNCH)(get_launcher(kernel, grid))

    monkeypatch.setattr(KernelInterface, "__getitem__", labelled_launcher)
    # A replay would not go through that method.
    monkeypatch.setattr(replay, "run", lambda _key, _given, work: work())
    monkeypatch.setattr(
        torch.Tensor, "tolist", torch.profiler.record_function(READ)(torch.Tensor.tolist)
    )
    if has_zero_rows:
        grad_y[1:] = 0
    with torch.autograd.profiler.profile() as profile:
        optimizer.zero_grad()
        layer(x).backward(grad_y)
        optimizer.step()

    expected = Counter({READ: 2, LAUNCH: 8}, new_zeros=5, zeros_like=1, cumsum_=1, add=3)
    if has_zero_rows:
        expected.update(any=3, nonzero_static=3, index_select=6)
    outermost = [event for event in profile.function_events if event.cpu_parent is None]
    assert Counter(work_in(outermost)) == expected
