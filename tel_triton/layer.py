"""The Tree Ensemble Layer as a module."""

from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from . import sparsity
from .checks import FLOATS, MAX_DEPTH, check_choice, check_count, check_gamma
from .dispatch import BACKENDS
from .functional import tree_ensemble
from .routing import Routing

INITIAL_LEAVES = 64  # about how many leaves a standardised row reaches in a new deep tree


class TreeEnsemble(nn.Module):
    """A sum of soft decision trees: [..., in_features] -> [..., out_features].

    Inputs should be standardised. See `tree_ensemble` for the arguments and the parameters' layouts.
    """

    gamma_value: Tensor
    _replaced_gamma: Tensor | None = None  # the latest forward's gamma, if another has been set since

    def __init__(
        self,
        in_features: int,
        out_features: int,
        num_trees: int = 10,
        depth: int = 4,
        *,
        gamma: float | Tensor = 1.0,
        bias: bool = True,
        routing: str | Routing = "smooth_step",
        sum_trees: bool = True,
        backend: str = "auto",
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_count("in_features", in_features)
        check_count("out_features", out_features)
        check_count("num_trees", num_trees)
        check_count("depth", depth, MAX_DEPTH)
        Routing.named(routing)
        check_choice("backend", backend, BACKENDS)
        if dtype is not None and dtype not in FLOATS:
            raise TypeError(f"dtype must be float16, bfloat16, float32 or float64, got {dtype}")
        self.in_features, self.out_features = int(in_features), int(out_features)
        self.num_trees, self.depth = int(num_trees), int(depth)
        self.routing, self.sum_trees, self.backend = routing, sum_trees, backend
        # A tensor, changed in place, so that compiled code and CUDA graphs follow it.
        self.register_buffer("gamma_value", torch.ones((), dtype=torch.float64, device="cpu"))
        self.gamma = gamma.item() if isinstance(gamma, Tensor) and gamma.dim() == 0 else gamma

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(self.num_trees, *shape, device=device, dtype=dtype))

        leaves = 2**self.depth
        self.split_weight = parameter(leaves - 1, self.in_features)
        self.split_bias: nn.Parameter | None
        self.register_parameter("split_bias", parameter(leaves - 1) if bias else None)
        self.leaf_weight = parameter(leaves, self.out_features)
        self.reset_parameters()
        self._place_gamma(self.gamma_value)

    @property
    def gamma(self) -> float:
        """The band's width. Setting it never waits for the GPU; reading it does."""
        return self.gamma_value.item()

    @gamma.setter
    def gamma(self, value: float | Tensor) -> None:
        check_gamma(value, self.gamma_value.device)
        if isinstance(value, Tensor) and value.requires_grad:
            raise ValueError("gamma must not require a gradient here; to learn it, pass it to tree_ensemble")
        if self._replaced_gamma is None:
            self._replaced_gamma = self.gamma_value.clone()
        self.gamma_value.fill_(value if isinstance(value, Tensor) else float(value))

    def __setattr__(self, name: str, value: Any) -> None:
        # nn.Module would register a Parameter under this name, where forward would never see it.
        (object if name == "gamma" else nn.Module).__setattr__(self, name, value)

    def reset_parameters(self) -> None:
        """Scale the splits so that logit / gamma has the same spread at any gamma and any width."""
        # A row goes both ways with probability f = 2Φ(1 / (2 spread)) - 1, and reaches (1 + f)^depth leaves.
        spread = 0.3
        if 2**self.depth > INITIAL_LEAVES:
            spread = 0.5 / NormalDist().inv_cdf(INITIAL_LEAVES ** (1 / self.depth) / 2)
        spread *= self.gamma
        # Most of the spread is the bias's: without it, a row near the mean would reach every leaf.
        weight_share = 1.0 if self.split_bias is None else 0.6
        nn.init.normal_(self.split_weight, std=weight_share * spread / self.in_features**0.5)
        if self.split_bias is not None:
            nn.init.normal_(self.split_bias, std=0.8 * spread)
        # Small, but not zero, so that the splits and earlier layers have a gradient from the first step.
        nn.init.normal_(self.leaf_weight, std=0.01)

    def forward(self, x: Tensor) -> Tensor:
        return tree_ensemble(
            x,
            self.split_weight,
            self.leaf_weight,
            self.split_bias,
            gamma=self._gamma_in_force(),
            routing=self.routing,
            sum_trees=self.sum_trees,
            backend=self.backend,
        )

    def routing_entropy(self, x: Tensor) -> Tensor:
        """A penalty that pushes routing towards hard: the mean of `tel_triton.routing_entropy` over rows and trees."""
        if not Routing.named(self.routing).has_gradient:
            raise ValueError(f"routing_entropy needs a soft routing, such as 'smooth_step', got {self.routing!r}")
        options: dict[str, Any] = {"gamma": self._gamma_in_force(), "routing": self.routing, "backend": self.backend}
        return sparsity.routing_entropy(x, self.split_weight, self.split_bias, **options).mean()

    def sparsity_report(self, x: Tensor) -> sparsity.SparsityReport:
        """How these rows are routed."""
        weights = self.split_weight, self.leaf_weight, self.split_bias
        return sparsity.report(x, *weights, self.gamma_value, self.routing, self.sum_trees, self.backend)

    def param_groups(self, lr: float, *, adaptive: bool = True) -> list[dict[str, Any]]:
        """Optimiser groups, splits then leaves, with the splits' learning rate scaled by today's gamma.

        Training is then the same at any gamma, for optimisers whose steps do not depend on the gradient's
        size, such as Adam. For plain SGD, pass `adaptive=False`, which scales by gamma² instead.
        """
        splits = [self.split_weight] if self.split_bias is None else [self.split_weight, self.split_bias]
        split_lr = lr * self.gamma ** (1 if adaptive else 2)
        return [{"params": splits, "lr": split_lr}, {"params": [self.leaf_weight], "lr": lr}]

    @classmethod
    def from_keras_weights(cls, weights: Sequence[ArrayLike], *, sum_trees: bool = True) -> Self:
        """Load `get_weights()` of the authors' Keras layer.

        That is, for each tree, [features, leaves - 1] splits and [outputs, leaves] leaves; then 1 / gamma.
        """
        arrays = [np.asarray(weight, dtype=np.float32) for weight in weights]
        shapes = [array.shape for array in arrays]
        expected = "weights must be [features, 2**depth - 1] and [outputs, 2**depth] for each tree, then 1 / gamma"
        if len(arrays) < 3 or len(shapes[0]) != 2 or len(shapes[1]) != 2 or arrays[-1].size != 1:
            raise ValueError(f"{expected}; got shapes {shapes}")
        (features, splits), outputs, trees = shapes[0], shapes[1][0], len(arrays) // 2
        depth = splits.bit_length()
        if shapes[:-1] != [(features, 2**depth - 1), (outputs, 2**depth)] * trees or not arrays[-1].item() > 0:
            raise ValueError(f"{expected}; got shapes {shapes}, ending in {arrays[-1].item()}")
        layer = cls(features, outputs, trees, depth, gamma=1 / arrays[-1].item(), bias=False, sum_trees=sum_trees)
        with torch.no_grad():
            layer.split_weight.copy_(torch.from_numpy(np.stack(arrays[0:-1:2])).mT)
            layer.leaf_weight.copy_(torch.from_numpy(np.stack(arrays[1:-1:2])).mT)
        return layer

    @classmethod
    def from_sklearn(cls, fitted: Any, max_depth: int | None = None) -> Self:
        """A hard-routed layer that predicts as a fitted scikit-learn decision tree or forest does."""
        from .cart import complete_trees  # importing scikit-learn takes a second

        weight, bias, leaves = map(torch.from_numpy, complete_trees(fitted, max_depth))
        (trees, splits, features), outputs = weight.shape, leaves.shape[2]
        # Built on the meta device, the layer draws nothing from PyTorch's global generator.
        layer = cls(features, outputs, trees, splits.bit_length(), routing="hard", device="meta").to_empty(device="cpu")
        layer.split_weight, layer.split_bias, layer.leaf_weight = map(nn.Parameter, (weight, bias, leaves))
        return layer

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, num_trees={self.num_trees}, "
            f"depth={self.depth}, gamma={self.gamma:g}, bias={self.split_bias is not None}, "
            f"routing={self.routing!r}, sum_trees={self.sum_trees}, backend={self.backend!r}"
        )

    def _gamma_in_force(self) -> Tensor:
        """Activation checkpointing calls forward again during backward, and must get the same gamma again."""
        if torch.compiler.is_compiling() or self._replaced_gamma is None:
            return self.gamma_value
        if torch._C._current_graph_task_id() != -1:
            return self._replaced_gamma
        self._replaced_gamma = None
        return self.gamma_value

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Gamma follows the parameters' device, but half() must not round it, nor to_empty() erase it."""
        gamma, self._buffers["gamma_value"] = self.gamma_value, None
        try:
            return super()._apply(fn, recurse)
        finally:
            self._place_gamma(gamma)

    def _place_gamma(self, gamma: Tensor) -> None:
        device = self.split_weight.device
        # A meta tensor holds no value and MPS has no float64; a 0-d CPU tensor works with both.
        self.gamma_value = gamma.to("cpu" if device.type in ("meta", "mps") else device)
        if self.split_weight.is_cpu and self.split_weight.is_shared():
            self.gamma_value.share_memory_()
