"""The rule that moves gamma. It is written once, for Python's numbers, tensors and Triton.

If a sample's rows reach n leaves of a tree on average, then

    gamma *= 1 + RATE · (1 - n / target) / slope

This is a damped Newton step, in which `slope` estimates that of log n against log gamma. If a share
f of the splits send a row both ways, then log n = depth · log(1 + f), and a small f is in
proportion to gamma. So the slope starts as log n, and it falls to 0 as n nears all L leaves. For
normal logits it is close to log n · √(1 - log n / log L).

The error is not taken in logarithms, since that would make too little of the few rows that reach
very many leaves. Those rows also make a batch's mean noisy, which is what limits RATE. A slope that
is measured on the batch shares that noise, and so biases the leaves reached.
"""

from collections.abc import Callable
from typing import Any

from ...checks import MAX_GAMMA, MIN_GAMMA
from ...routing import formula

# The share of the error that one call removes. More would pass on the sample's noise, and less
# would lag behind splits that grow fast.
RATE = 0.1

# The limits of one move, as factors on gamma.
MIN_FACTOR = 0.7
MAX_FACTOR = 2.0

# The slope is raised by the first of these, plus the second over the number of pairs. That bounds
# the move where the slope is 0, and keeps a small sample from moving gamma far.
SLOPE_OFFSET = 0.05
SMALL_SAMPLE_OFFSET = 4.0

# The square roots that `_log` takes. Up to 64 leaves, it is then within 1% of the logarithm.
LOG_ROOTS = 8


def where_for_floats(condition: bool, then: float, otherwise: float) -> float:
    """As `torch.where`."""
    return then if condition else otherwise


def moved_gamma(
    where: Callable[[Any, Any, Any], Any],
    gamma: Any,
    target: Any,
    tree_leaves: Any,
    pairs: Any,
    leaves: Any,
    fewest_leaves: Any,
) -> Any:
    """The gamma for the next call. The numbers are floats, 0-d tensors or a formula's values.

    Args:
        where: `where_for_floats`, `torch.where` or `formula.where`, to suit them.
        gamma: the present one.
        target: the layer's `target_leaves`.
        tree_leaves: L, the number of leaves in a tree.
        pairs, leaves, fewest_leaves: the sample's tally, as `engines.py` defines it.
    """
    mean_leaves = leaves / pairs
    log_leaves = _log(mean_leaves)
    # Rounding may leave the difference just below 0.
    slope = log_leaves * abs(1 - log_leaves / _log(tree_leaves)) ** 0.5
    slope += SLOPE_OFFSET + SMALL_SAMPLE_OFFSET / pairs
    factor = 1 + RATE * (1 - mean_leaves / target) / slope

    def clamp(value: Any, low: float, high: float) -> Any:
        return where(value < low, low, where(value > high, high, value))

    moved = clamp(gamma * clamp(factor, MIN_FACTOR, MAX_FACTOR), MIN_GAMMA, MAX_GAMMA)
    # This is false too after a NaN, and if no rank has a row.
    is_reachable = fewest_leaves < target * pairs
    return where(is_reachable, moved, gamma)


def _log(value: Any) -> Any:
    """A formula has no logarithm, so this takes k · (value^(1/k) - 1), which tends to it."""
    for _ in range(LOG_ROOTS):
        value = value**0.5
    return 2**LOG_ROOTS * (value - 1)


# The rule as a Triton kernel takes it.
FORMULA = str(formula.Formula.trace(lambda *inputs: (moved_gamma(formula.where, *inputs),), 6))
