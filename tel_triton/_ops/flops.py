"""What `torch.utils.flop_counter.FlopCounterMode` counts for the operators.

It is the count of the reference's matrix products, which visit every node. So it follows from the
shapes alone, and is the same on every backend.

PyTorch's module imports Triton, which is slow, and a counter copies the formulas when it is made.
So they are registered at the moment when something else imports that module.
"""

import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from ..problem import NeedsGrad

_COUNTER_MODULE = "torch.utils.flop_counter"


def register_formulas() -> None:
    """Give PyTorch the formulas: now if its counter has been imported, and else when it is."""
    if _COUNTER_MODULE in sys.modules:
        _register_with(sys.modules[_COUNTER_MODULE])
    else:
        sys.meta_path.insert(0, _RegisterOnImport())


# A formula gets its operator's arguments, with each tensor replaced by its shape.


def _forward_flops(
    x: torch.Size, split_weight: torch.Size, leaf_weight: torch.Size, *_others: Any, **_result: Any
) -> int:
    return _product_flops(x, split_weight) + _product_flops(x, leaf_weight)


def _backward_flops(
    x: torch.Size, split_weight: torch.Size, leaf_weight: torch.Size, *others: Any, **_result: Any
) -> int:
    needs_grad = NeedsGrad(*others[-len(NeedsGrad._fields) :])
    flops = 0
    if needs_grad.leaf_weight:
        flops += _product_flops(x, leaf_weight)
    if needs_grad.x or needs_grad.split_weight or needs_grad.split_bias:
        # Each of the three starts from the gradient of the leaves' probabilities.
        flops += _product_flops(x, leaf_weight)
    if needs_grad.x:
        flops += _product_flops(x, split_weight)
    if needs_grad.split_weight:
        flops += _product_flops(x, split_weight)
    return flops


def _product_flops(x: torch.Size, weight: torch.Size) -> int:
    """A multiplication and an addition, for each row of x and each element of a weight."""
    trees, nodes, width = weight
    return 2 * x[0] * trees * nodes * width


# Registration.


def _register_with(flop_counter: ModuleType) -> None:
    flop_counter.register_flop_formula(torch.ops.tel_triton.forward_with_memo)(_forward_flops)
    flop_counter.register_flop_formula(torch.ops.tel_triton.backward_with_memo)(_backward_flops)
    flop_counter.register_flop_formula(torch.ops.tel_triton.sparse_backward)(_backward_flops)


class _RegisterOnImport:
    """An import hook. It finds the counter's module as usual, and acts once that has been run."""

    def __init__(self) -> None:
        self.is_searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # A module that has been imported is looked for only by `importlib.reload`.
        if name != _COUNTER_MODULE or name in sys.modules or self.is_searching:
            return None
        # The search comes back to this hook, which must then leave it to the others.
        self.is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        run_module = spec.loader.exec_module

        def run_and_register(module: ModuleType) -> None:
            run_module(module)
            _register_with(module)

        spec.loader.exec_module = run_and_register
        return spec
