"""Steering gamma, so that a row reaches `target_leaves` leaves in a tree on average.

The rule
--------
A call that trains keeps a copy of gamma to compute with. It then counts the mean number of leaves n
that a sample of its rows reach, and moves the buffer for the next call:

    gamma *= 1 + rate · (1 - n / target) / log n

If a share f of the splits send a row both ways, then log n = depth · log(1 + f), and a small f is
in proportion to gamma. So widening gamma by 1% adds about (log n)% to n, and each call removes the
same share of the error, at any depth and scale. The error is not taken in logarithms, since that
would make too little of the few rows that reach very many leaves.

Gamma stays still if the sample has a NaN logit, or if no gamma is narrow enough: a logit of exactly
0 goes both ways at any gamma, as with rows of zeros and no bias.

Nothing waits for a GPU, and nothing but gamma is kept from one call to the next.

Checkpointing and torch.compile
-------------------------------
A recomputed call does not move gamma, and gets the copy that it first had from `gamma_history.py`.
Only at run time can a call tell that it is one. So compiled code runs the same Python as eager code
does, inside the operators at the end of this file.
"""

import math
from functools import lru_cache
from numbers import Real
from statistics import NormalDist
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from .. import dispatch
from .._ops import entry, torch_internals
from ..checks import MAX_GAMMA, MIN_GAMMA, is_capturing
from ..problem import Problem, sum_dtype
from ..routing import Routing
from . import fsdp, gamma_history

# The share of the error in log gamma that one call removes. More would pass on the sample's noise,
# and less would lag behind splits that grow fast.
RATE = 0.2

# The limits of one move, as shares of gamma.
MIN_MOVE = -0.3
MAX_MOVE = 1.0

# A sample has about as many rows as make rows · trees · features equal SAMPLE_PRODUCTS, within the
# two limits. Of a large batch it takes one row in MAX_STRIDE, if that is more.
SAMPLE_PRODUCTS = 2**14
MIN_SAMPLE_ROWS = 32
MAX_SAMPLE_ROWS = 128
MAX_STRIDE = 32

# The logarithm in the rule is raised by the first of these, plus the second over the number of
# counts. That bounds the move where n is 1, and keeps a small sample from moving gamma far.
LOG_OFFSET = 0.05
SMALL_SAMPLE_OFFSET = 4.0

# The rate is raised by at most this factor where n responds little to gamma.
MAX_BOOST = 4.0


class Call(NamedTuple):
    """What steering must know of a call of the layer. These are the operator's arguments too.

    Attributes:
        x: the checked input, [..., features], detached.
        split_weight, split_bias: the splits that the call uses, detached.
        routing: the routing's name.
        backend: the layer's.
        target: its `target_leaves`.
        groups: the process groups to average over, from `fsdp.group_names`.
        is_grad_enabled: whether it is, at the call. Compiled code always runs with it off.
    """

    x: Tensor
    split_weight: Tensor
    split_bias: Tensor | None
    routing: str
    backend: str
    target: float
    groups: str
    is_grad_enabled: bool

    @property
    def depth(self) -> int:
        """The depth of the trees."""
        return self.split_weight.shape[1].bit_length()


def checked_target(target: float | None, depth: int) -> float | None:
    """Check a value of `target_leaves`, and return it as a Python float or None."""
    if target is None:
        return None
    if isinstance(target, bool) or not isinstance(target, Real):
        raise TypeError(f"target_leaves must be a number or None, got {target!r}")
    if not 1 < target < 2**depth:
        raise ValueError(
            f"target_leaves must be above 1 and below {2**depth}, the leaves in a tree of depth "
            f"{depth}, got {target}"
        )
    return float(target)


def has_band(routing: Routing) -> bool:
    """Whether the leaves that a row reaches depend on gamma."""
    return routing.has_gradient and not routing.reaches_everything


def gamma_for_call(gamma: Tensor, call: Call | None) -> Tensor:
    """The gamma that a layer with a target must compute with. If the call trains, move the buffer.

    Args:
        gamma: the layer's 0-d buffer.
        call: None if the layer already knows that this call must leave gamma still.
    """
    if gamma_history.is_eager(gamma):
        return _steer(gamma, call)
    if torch.compiler.is_compiling() and gamma_history.can_use_operators(gamma):
        return torch.ops.tel_triton.steer_once(gamma, *(call or ()))
    return gamma_history.gamma_in_force(gamma)


def _steer(gamma: Tensor, call: Call | None) -> Tensor:
    checkpoints = torch_internals.enclosing_checkpoints()
    is_repeat = checkpoints.recomputed is not None or torch_internals.running_backward() is not None
    history = gamma_history.history_of(gamma)
    with torch_internals.outside_selective_checkpointing():
        own_gamma = history.gamma_for_steered_call(gamma, checkpoints)
        if call is None or is_repeat or call.x.is_meta:
            return own_gamma
        if call.is_grad_enabled or checkpoints.hides_gradients:
            counts, squares = _count(own_gamma, call, history)
            history.record_change(gamma, copy=own_gamma)
            # NumPy has no bfloat16, to which a library may have rounded the buffer.
            is_on_host = counts.is_cpu and gamma.dtype == torch.float64 and not is_capturing(gamma)
            if is_on_host and not call.groups:
                _move_on_host(gamma, call, counts, squares)
            else:
                _move_on_device(gamma, call, counts, squares)
    return own_gamma


# The rule. Both functions take the results of `_count`. As in `change_gamma`, they write to gamma
# in a way that autograd does not see.


def _move_on_host(gamma: Tensor, call: Call, counts: Tensor, squares: Tensor) -> None:
    """Move gamma with Python's numbers, which are faster than a CPU's tensors."""
    num_counts = counts.numel()
    least_total = float((1 / squares.numpy()).sum())
    # This is false too after a NaN, and with no rows.
    is_reachable = least_total < call.target * num_counts
    if not is_reachable:
        return
    leaves = float(counts.numpy().sum()) / num_counts
    shortfall = _rate(call.target, call.depth) * (1 - leaves / call.target)
    move = shortfall / (math.log(leaves) + _log_offset(num_counts))
    move = min(max(move, MIN_MOVE), MAX_MOVE)
    buffer = gamma.numpy()
    buffer[()] = min(max(buffer.item() * (1 + move), MIN_GAMMA), MAX_GAMMA)


def _move_on_device(gamma: Tensor, call: Call, counts: Tensor, squares: Tensor) -> None:
    """The same with tensors, in as few launches as possible, and for all the ranks together."""
    num_counts: float | Tensor = counts.numel()
    if call.groups:
        sums = fsdp.add_up(call.groups, counts.sum(), squares.reciprocal().sum(), num_counts)
        total, least_total, num_counts = sums
        is_reachable = least_total < call.target * num_counts
        # The mean is NaN if no rank has a row.
        leaves = (total / num_counts).nan_to_num(1)
    elif counts.numel() > 0:
        # This norm is 1 / least_total.
        is_reachable = torch.linalg.vector_norm(squares, -1) > 1 / (call.target * num_counts)
        leaves = counts.mean()
    else:
        return

    rate = _rate(call.target, call.depth)
    shortfall = torch.rsub(leaves, rate, alpha=rate / call.target)
    move = shortfall / (leaves.log() + _log_offset(num_counts))
    move = move.clamp(MIN_MOVE, MAX_MOVE) * is_reachable
    gamma.data.addcmul_(gamma, move.to(gamma.device)).clamp_(MIN_GAMMA, MAX_GAMMA)


def _log_offset(num_counts: Any) -> Any:
    return LOG_OFFSET + SMALL_SAMPLE_OFFSET / num_counts


@lru_cache
def _rate(target: float, depth: int) -> float:
    """RATE, divided by the slope of log log n against log gamma at the target.

    The slope is that for normal logits. It is about 1 until the band holds most of them.
    """
    branches_per_split = target ** (1 / depth)
    normal = NormalDist()
    # The half-width of the band, in standard deviations. Rounding must not make it infinite.
    edge = normal.inv_cdf(min(branches_per_split / 2, 0.999))
    growth = 2 * edge * normal.pdf(edge) / branches_per_split
    if growth == 0:
        return RATE
    return RATE * min(math.log(branches_per_split) / growth, MAX_BOOST)


# Counting.


def _count(gamma: Tensor, call: Call, history: gamma_history.GammaHistory) -> tuple[Tensor, Tensor]:
    """Count a sample's leaves with the layer's own kernels, as `diagnostics.sparsity` does.

    Returns:
        The leaves reached, and the sum of P(leaf)² at the narrowest gamma, each [rows, trees]. At
        that gamma a row is shared evenly between the branches that it still takes, so the second
        is 1 over the fewest leaves that it can reach. Unlike a count, it is NaN if a logit is.
    """
    rows = _sample(call.x, num_trees=call.split_weight.shape[0])
    routing = Routing.named(call.routing)
    ones = _leaves_of_one(call.split_weight, history)
    backend = _sparse_backend(call.backend, rows)

    def sum_over_leaves(gamma: float | Tensor, routing: Routing) -> Tensor:
        problem = Problem(
            rows, call.split_weight, ones, call.split_bias, gamma, routing, False, sum_dtype(rows)
        )
        return entry.tree_ensemble(problem, backend)

    return sum_over_leaves(gamma, routing.counting), sum_over_leaves(MIN_GAMMA, routing.squared)


def _sample(x: Tensor, num_trees: int) -> Tensor:
    """Evenly spaced rows of x, [rows, features]."""
    rows = x.reshape(-1, x.shape[-1])
    num_rows, num_features = rows.shape
    sample_rows = SAMPLE_PRODUCTS // (num_trees * num_features)
    sample_rows = min(max(sample_rows, MIN_SAMPLE_ROWS), MAX_SAMPLE_ROWS)
    stride = min(max(num_rows // sample_rows, 1), MAX_STRIDE)
    # In a batch of sequences, a stride that shares a factor with their length would meet only some
    # of the positions.
    while num_rows > 0 and math.gcd(stride, num_rows) > 1:
        stride += 1
    return rows[::stride].contiguous()


def _sparse_backend(backend: str, x: Tensor) -> str:
    """The backend's sparse algorithm, if it has one. That suits few rows, and needs no probe."""
    resolved = dispatch.resolve(backend, x)
    if resolved in ("triton", "triton_dense"):
        return "triton_sparse"
    if resolved in ("auto", "cpu_dense"):
        return "cpu"
    return resolved


# Filling a deep tree's leaves would take longer than a step with `sparse_grad`. They are kept for
# as long as the layer's history is, since a CUDA graph may hold their address.
_ones: WeakKeyDictionary[gamma_history.GammaHistory, dict[object, Tensor]] = WeakKeyDictionary()


def _leaves_of_one(split_weight: Tensor, history: gamma_history.GammaHistory) -> Tensor:
    """[trees, leaves, 1], in the weight's dtype and on its device."""
    trees, splits, _ = split_weight.shape
    kept = _ones.setdefault(history, {})
    key = (trees, splits, split_weight.dtype, split_weight.device)
    ones = kept.get(key)
    if ones is None:
        ones = split_weight.new_ones(trees, splits + 1, 1)
        # A capture fills nothing until it is replayed.
        if not is_capturing(ones):
            kept[key] = ones
    return ones


# torch.compile.


def _steer_operator(gamma: Tensor, *arguments: object) -> Tensor:
    # The dispatcher leaves out trailing arguments that have their defaults.
    call = Call(*arguments) if arguments else None  # type: ignore[arg-type]
    # An operator's result must be its own, and the history keeps this one.
    return _steer(gamma, call).clone()


def _steer_once_operator(*arguments: object) -> Tensor:
    """A compiler traces through this operator, which is the moment at which to mark the other."""
    with torch_internals.never_recomputed():
        return torch.ops.tel_triton.steer(*arguments)


# The schema hides the write to gamma. If it declared it, a compiler would pass a copy of the
# buffer, by which the history could not be found.
_SCHEMA = (
    "(Tensor gamma, Tensor? x=None, Tensor? split_weight=None, Tensor? split_bias=None, "
    "str? routing=None, str? backend=None, float? target=None, str? groups=None, "
    "bool? is_grad_enabled=None) -> Tensor"
)
_library = torch.library.Library("tel_triton", "FRAGMENT")

# A replay would skip the operator's Python, so mode="reduce-overhead" must leave it out.
_library.define(f"steer{_SCHEMA}", tags=(torch.Tag.cudagraph_unsafe,))
_library.impl("steer", _steer_operator, "CompositeExplicitAutograd")
torch.library.register_fake("tel_triton::steer", lambda gamma, *_: torch.empty_like(gamma))
torch_internals.keep_every_call(_library, "tel_triton::steer")

_library.define(f"steer_once{_SCHEMA}")
_library.impl("steer_once", _steer_once_operator, "CompositeImplicitAutograd")
