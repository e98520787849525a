"""The size of the tape, as torch.compile is told it."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from tel_triton import dispatch
from tel_triton.problem import Shape

pytest.importorskip("triton")

from tel_triton.bench import offline
from tel_triton.kernels import guard

pytestmark = pytest.mark.usefixtures("dry_launches")
LAYERS = pytest.mark.parametrize(("trees", "depth"), [(32, 8), (32, 10), (8, 14)])


def shapes_and_dtypes(tensors):
    return [(tensor.shape, tensor.dtype) for tensor in tensors]


@LAYERS
@pytest.mark.parametrize("backend", ["triton", "triton_sparse"])
@pytest.mark.parametrize("rows", [1, 63, 64, 8192, 2**22])
def test_memo_like_matches_what_forward_saves(backend, rows, trees, depth):
    problem = offline.meta_problem(Shape(rows, 64, 8, trees, depth))
    _, saved = dispatch.forward(problem, backend, keep=True)
    assert shapes_and_dtypes(dispatch.memo_like(problem, backend)) == shapes_and_dtypes(saved)

    # The largest job goes in chunks, and so saves nothing for its rows.
    _, tape = saved
    assert (tape.numel() > 100 * rows) == (rows < 2**22)


@LAYERS
def test_one_compiled_graph_knows_the_size_for_any_rows(trees, depth):
    assert_size_is_known_for_any_rows(Shape(777, 64, 8, trees, depth))


def test_it_also_knows_the_size_where_only_narrower_kernels_fit(monkeypatch):
    def fit_fault(dense, is_gated):
        return "too large" if dense.job.narrowing == 0 else None

    monkeypatch.setattr(guard, "fit_fault", fit_fault)
    assert_size_is_known_for_any_rows(Shape(777, 128, 8, 1, 13))


def assert_size_is_known_for_any_rows(shape):
    problem = offline.meta_problem(shape)
    mode = FakeTensorMode(shape_env=ShapeEnv())
    x = mode.from_tensor(torch.empty(shape.rows, shape.features), static_shapes=False)
    with mode:
        _, symbolic_tape = dispatch.memo_like(problem._replace(x=x), "triton")
    symbolic_rows = x.shape[0].node.expr
    symbolic_size = symbolic_tape.shape[0].node.expr

    assert not any(each.expr.has(symbolic_rows) for each in mode.shape_env.guards)
    for rows in (2, 3000, 20_000, 32_768, 50_000):
        _, tape = dispatch.memo_like(offline.meta_problem(shape._replace(rows=rows)), "triton")
        assert symbolic_size.subs(symbolic_rows, rows) == len(tape)
