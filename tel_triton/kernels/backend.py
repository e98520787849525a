"""The Triton backends, as `dispatch` calls them.

`choice` says which algorithms a call launches, and `passes` runs them. Before the dense kernels
first serve a kind of layer, `guard` checks their results.
"""

from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from ..problem import Gradients, NeedsGrad, Problem, SavedTensors, Shape, sum_dtype
from . import guard, passes, sparse_grad, tape_size
from .choice import choose, symbolic_tape_bytes
from .guard import Verdict
from .passes import Algorithms
from .runtime import replay
from .runtime.device import on_device_of
from .runtime.jit import settle_hashes
from .runtime.job import Job

# Both algorithms' kernels have been imported by here.
settle_hashes()


def forward(problem: Problem, name: str, keep: bool) -> tuple[Tensor, SavedTensors]:
    """Compute y.

    Args:
        problem: The inputs.
        name: "triton", "triton_dense" or "triton_sparse".
        keep: Whether a backward pass may follow.

    Returns:
        y, and the saved tensors: a copy of gamma and, with `keep`, the tape, which may be empty.
    """
    with on_device_of(problem.x, name):
        algorithms, tape_bytes = choose(Job.of(problem), name)
        # Two algorithms share one tape even if it is not saved, so that only one is allocated.
        tape = None
        if keep or all(algorithms):
            tape = problem.x.new_empty(tape_bytes, dtype=torch.uint8)
        y, gamma = _run(algorithms, problem, tape)
    if keep and tape is not None:
        return y, (gamma, tape)
    return y, (gamma,)


def backward(
    problem: Problem, name: str, saved: SavedTensors, grad_y: Tensor, needs_grad: NeedsGrad
) -> Gradients:
    """Compute the gradients.

    Args:
        problem: The inputs, with forward's copy of gamma.
        name: The backend, as in `forward`.
        saved: What `forward` saved, or an empty tuple to route the rows again.
        grad_y: The gradient of y.
        needs_grad: Which gradients to compute.

    Returns:
        The gradients, with None for those that are not needed.
    """
    tape = saved[1] if saved else None
    with on_device_of(problem.x, name):
        algorithms, _ = choose(_backward_job(problem, tape), name)
        return Gradients(*_run(algorithms, problem, tape, grad_y, needs_grad))


def sparse_backward(
    problem: Problem, name: str, saved: SavedTensors, grad_y: Tensor, needs_grad: NeedsGrad
) -> Gradients:
    """As `backward`, but the weights' gradients are row-sparse if the sparse algorithm runs."""
    tape = saved[1] if saved else None
    with on_device_of(problem.x, name):
        algorithms, _ = choose(_backward_job(problem, tape), name)
        gradients = sparse_grad.backward(algorithms, problem, tape, grad_y, needs_grad)
    return gradients or backward(problem, name, saved, grad_y, needs_grad)


def memo_like(problem: Problem, name: str) -> SavedTensors:
    """Allocate what `forward` would save, for torch.compile. The rows may be symbolic."""
    rows, features, outputs, trees, depth = problem.shape
    # The other sizes decide which kernels are compiled, so they must be plain numbers.
    shape = Shape(rows, int(features), int(outputs), int(trees), int(depth))
    with torch.cuda.device_of(problem.x):
        job = Job.of(problem)._replace(shape=shape)
        tape_bytes = symbolic_tape_bytes(job, name)
    gamma = problem.x.new_empty((), dtype=sum_dtype(problem.x))
    tape = problem.x.new_empty(tape_bytes, dtype=torch.uint8)
    return gamma, tape


# Running what was chosen.


def _backward_job(problem: Problem, tape: Tensor | None) -> Job:
    """Return backward's job. It keeps the tape's precision, even if PyTorch's setting has moved."""
    tape_bytes = 0 if tape is None else tape.numel()
    allows_tf32 = tape_size.was_written_under_tf32(tape_bytes) if tape_bytes else None
    return Job.of(problem, is_backward=True, allows_tf32=allows_tf32)


def _run(
    algorithms: Algorithms,
    problem: Problem,
    tape: Tensor | None,
    grad_y: Tensor | None = None,
    needs_grad: NeedsGrad | None = None,
) -> Any:
    """As `passes.run`, but with the guard's check first, and as a replay where that is possible."""
    if tape is not None and tape.numel() == 0:
        tape = None
    run_pass = partial(passes.run, algorithms, problem, tape, grad_y, needs_grad)

    verdict = guard.verdict(algorithms, problem, needs_grad)
    if verdict is not Verdict.PASSED:
        assert algorithms.dense is not None
        if verdict is Verdict.POSTPONED and needs_grad is None and tape is not None:
            # Fill the tape anyway: a backward outside the CUDA graph may pass its check and read
            # it. This y is discarded.
            run_pass()
        fallback = Algorithms(algorithms.dense.sparse_beside, None)
        return passes.run(fallback, problem, None, grad_y, needs_grad)

    x, split_weight, leaf_weight, split_bias, gamma, _, _, _ = problem
    if x.is_meta or not _is_replayable(algorithms):
        return run_pass()
    given = (x, split_weight, leaf_weight, split_bias, gamma, grad_y, tape)
    return replay.run((algorithms, needs_grad), given, run_pass)


@lru_cache(maxsize=1024)
def _is_replayable(algorithms: Algorithms) -> bool:
    return algorithms.is_replayable
