"""The Tree Ensemble Layer as a module."""

from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from ._layer import checkpoint, parametrizations
from ._layer.data_init import place_splits
from ._layer.gamma_history import change_gamma, gamma_in_force, pass_on_history
from .checks import (
    FLOATS,
    MAX_DEPTH,
    MAX_GAMMA,
    MIN_GAMMA,
    check_choice,
    check_count,
    check_gamma,
    is_sharded,
)
from .diagnostics import sparsity
from .dispatch import BACKENDS
from .functional import tree_ensemble
from .problem import sum_dtype
from .routing import Routing

INITIAL_LEAVES = 64  # about how many leaves a standardised row reaches in a new deep tree
# A group of splits notes the gamma that its rate was set for, and the power of gamma that the rate goes with.
GAMMA_KEY, POWER_KEY = "tel_gamma", "tel_gamma_power"


class TreeEnsemble(nn.Module):
    """A sum of soft decision trees: [..., in_features] -> [..., out_features].

    Inputs should be standardised. See `tree_ensemble` for the arguments and the parameters' layouts.

    Gamma is held twice. The buffer `gamma_value` is what is computed with and stored. It changes in place, so
    compiled code and CUDA graphs follow it. But libraries round, erase and replace a module's buffers, so
    `given_gamma` keeps the value that was last set or loaded, and the buffer is mended from that.
    """

    gamma_value: Tensor
    given_gamma: float | Tensor
    sparse_grad = False  # a layer pickled by version 0.1 has none of its own
    _version = checkpoint.VERSION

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
        sparse_grad: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_count("in_features", in_features)
        check_count("out_features", out_features)
        check_count("num_trees", num_trees)
        check_count("depth", depth, MAX_DEPTH)
        check_choice("backend", backend, BACKENDS)
        if dtype is not None and dtype not in FLOATS:
            raise TypeError(f"dtype must be float16, bfloat16, float32 or float64, got {dtype}")
        self.in_features, self.out_features = int(in_features), int(out_features)
        self.num_trees, self.depth = int(num_trees), int(depth)
        self.given_gamma = fixed_gamma(gamma)
        self._buffers["gamma_value"] = torch.full(
            (), self.given_gamma, dtype=torch.float64, device="cpu"
        )
        self.routing, self.sum_trees, self.backend, self.sparse_grad = (
            routing,
            sum_trees,
            backend,
            sparse_grad,
        )

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(self.num_trees, *shape, device=device, dtype=dtype))

        leaves = 2**self.depth
        self.split_weight = parameter(leaves - 1, self.in_features)
        self.split_bias: nn.Parameter | None
        self.register_parameter("split_bias", parameter(leaves - 1) if bias else None)
        self.leaf_weight = parameter(leaves, self.out_features)
        self.reset_parameters()

    @property
    def gamma(self) -> float:
        """The band's width. Setting it never waits for the GPU; reading it does."""
        return self._exact(self.gamma_value).item()

    @gamma.setter
    def gamma(self, value: float | Tensor) -> None:
        _check_fixed(value, self.gamma_value.device)
        if self.gamma_value.dtype != torch.float64:
            self._place_buffers(self.gamma_value)
        given = value.to(torch.float64, copy=True) if isinstance(value, Tensor) else float(value)
        self.given_gamma = change_gamma(self.gamma_value, given)

    def __setattr__(self, name: str, value: Any) -> None:
        if (
            name == "gamma"
        ):  # nn.Module would register a Parameter under this name, where forward would never see it
            return object.__setattr__(self, name, value)
        if name == "gamma_value" and isinstance(value, Tensor):
            value = self._adopt_gamma(value)
        elif name == "routing":
            self._mark_routing(value)
        return super().__setattr__(name, value)

    def reset_parameters(self) -> None:
        """Scale the splits so that logit / gamma has the same spread at any gamma and any width."""
        # A row goes both ways with probability f = 2Φ(1 / (2 spread)) - 1, and reaches (1 + f)^depth leaves.
        spread = 0.3
        if 2**self.depth > INITIAL_LEAVES:
            spread = 0.5 / NormalDist().inv_cdf(INITIAL_LEAVES ** (1 / self.depth) / 2)
        spread *= float(self.given_gamma)
        self._place_buffers(self.gamma_value)
        self.gamma = self.given_gamma
        # Most of the spread is the bias's: without it, a row near the mean would reach every leaf.
        weight_share = 1.0 if self.split_bias is None else 0.6
        parametrizations.draw_normal(
            self, "split_weight", weight_share * spread / self.in_features**0.5
        )
        if self.split_bias is not None:
            parametrizations.draw_normal(self, "split_bias", 0.8 * spread)
        # Small, but not zero, so that the splits and earlier layers have a gradient from the first step.
        parametrizations.draw_normal(self, "leaf_weight", 0.01)

    def init_from_data(self, x: Tensor) -> Self:
        """Place the splits where these rows [..., in_features] are, so that deep trees use their leaves.

        Give it all the training rows if you can: a branch ends for good where it holds only one of them. The leaves
        are left as they are.
        """
        weight, has_bias = self.split_weight, self.split_bias is not None
        if not isinstance(x, Tensor) or not x.is_floating_point() or x.layout != torch.strided:
            found = f"{x.layout} {x.dtype}" if isinstance(x, Tensor) else type(x).__name__
            raise TypeError(f"x must be a dense floating-point torch.Tensor, got {found}")
        if x.dim() == 0 or x.shape[-1] != self.in_features or x.numel() == 0:
            raise ValueError(
                f"x must have shape [..., {self.in_features}] and at least one row, got {list(x.shape)}"
            )
        if weight.is_meta:
            raise ValueError(
                "the layer is on the meta device: call to_empty() and reset_parameters() first"
            )
        rows = x.detach().reshape(-1, self.in_features).to(weight.device, sum_dtype(weight))
        if not (is_finite := rows.isfinite()).all():
            row, column = (~is_finite).nonzero()[0].tolist()
            raise ValueError(
                f"x must hold no NaN or infinity, got {rows[row, column]} in row {row}, column {column}"
            )
        new_weight, new_bias = place_splits(
            rows, self.num_trees, self.depth, self.gamma, has_bias, weight.dtype
        )
        parametrizations.overwrite(self, "split_weight", new_weight)
        if has_bias:
            parametrizations.overwrite(self, "split_bias", new_bias)
        return self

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
            sparse_grad=self._checked_sparse_grad(),
        )

    def routing_entropy(self, x: Tensor) -> Tensor:
        """A penalty that pushes routing towards hard: the mean of `tel_triton.routing_entropy` over rows and trees."""
        if not Routing.named(self.routing).has_gradient:
            raise ValueError(
                f"routing_entropy needs a soft routing, such as 'smooth_step', got {self.routing!r}"
            )
        return parametrizations.as_forward(self, "_routing_entropy")(x)

    def sparsity_report(self, x: Tensor) -> sparsity.SparsityReport:
        """How these rows are routed."""
        with torch.no_grad():
            return parametrizations.as_forward(self, "_sparsity_report")(x)

    def split_parameters(self) -> list[nn.Parameter]:
        """The splits' weight and bias or, where those are pruned or parametrized, the parameters behind them."""
        return parametrizations.parameters_behind(self, "split_weight", "split_bias")

    def param_groups(self, lr: float, *, adaptive: bool = True) -> list[dict[str, Any]]:
        """Optimiser groups, splits then leaves, with the splits' learning rate scaled by today's gamma.

        Training is then the same at any gamma, for optimisers whose steps do not depend on the gradient's
        size, such as Adam. For plain SGD, pass `adaptive=False`, which scales by gamma² instead.
        """
        gamma, power = self.gamma, 1 if adaptive else 2
        return [
            {
                "params": self.split_parameters(),
                "lr": own_rate(lr * gamma**power),
                GAMMA_KEY: gamma,
                POWER_KEY: power,
            },
            {"params": parametrizations.parameters_behind(self, "leaf_weight"), "lr": own_rate(lr)},
        ]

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
        if (
            shapes[:-1] != [(features, 2**depth - 1), (outputs, 2**depth)] * trees
            or not arrays[-1].item() > 0
        ):
            raise ValueError(f"{expected}; got shapes {shapes}, ending in {arrays[-1].item()}")
        layer = cls(
            features,
            outputs,
            trees,
            depth,
            gamma=1 / arrays[-1].item(),
            bias=False,
            sum_trees=sum_trees,
        )
        with torch.no_grad():
            layer.split_weight.copy_(torch.from_numpy(np.stack(arrays[0:-1:2])).mT)
            layer.leaf_weight.copy_(torch.from_numpy(np.stack(arrays[1:-1:2])).mT)
        return layer

    @classmethod
    def from_sklearn(cls, fitted: Any, max_depth: int | None = None) -> Self:
        """A hard-routed layer that predicts as a fitted scikit-learn decision tree or forest does."""
        from ._layer.sklearn_import import complete_trees  # importing scikit-learn takes a second

        weight, bias, leaves = map(torch.from_numpy, complete_trees(fitted, max_depth))
        (trees, splits, features), outputs = weight.shape, leaves.shape[2]
        # Built on the meta device, the layer draws nothing from PyTorch's global generator.
        layer = cls(
            features, outputs, trees, splits.bit_length(), routing="hard", device="meta"
        ).to_empty(device="cpu")
        layer.split_weight, layer.split_bias, layer.leaf_weight = map(
            nn.Parameter, (weight, bias, leaves)
        )
        return layer

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, num_trees={self.num_trees}, "
            f"depth={self.depth}, gamma={self.gamma:g}, bias={self.split_bias is not None}, "
            f"routing={self.routing!r}, sum_trees={self.sum_trees}, backend={self.backend!r}"
        ) + (", sparse_grad=True" if self.sparse_grad else "")

    def _checked_sparse_grad(self) -> bool:
        if self.sparse_grad and torch.is_grad_enabled() and parametrizations.is_under_fsdp(self):
            raise ValueError(
                "FSDP reduces only dense gradients: build the layer with sparse_grad=False"
            )
        return self.sparse_grad

    def _routing_entropy(self, x: Tensor) -> Tensor:
        splits = parametrizations.weights_for(x, self, "split_weight", "split_bias")
        options: dict[str, Any] = {
            "gamma": self._gamma_in_force(),
            "routing": self.routing,
            "backend": self.backend,
        }
        return sparsity.routing_entropy(
            x, *splits, **options, sparse_grad=self._checked_sparse_grad()
        ).mean()

    def _sparsity_report(self, x: Tensor) -> sparsity.SparsityReport:
        weight, leaves, bias = parametrizations.weights_for(
            x, self, "split_weight", "leaf_weight", "split_bias"
        )
        gamma = self._exact(self.gamma_value)
        return sparsity.report(
            x, weight, leaves, bias, gamma, self.routing, self.sum_trees, self.backend
        )

    # Keeping gamma and the routing through casts, copies and checkpoints.

    def _gamma_in_force(self) -> Tensor:
        return self._exact(gamma_in_force(self.gamma_value))

    def _exact(self, gamma: Tensor) -> Tensor:
        """In float64, and the given gamma wherever this is only what a cast has left of it."""
        if gamma.dtype == torch.float64 or gamma.requires_grad:
            return gamma
        given = torch.empty((), dtype=torch.float64, device=gamma.device).fill_(self.given_gamma)
        return torch.where(gamma == given.to(gamma.dtype), given, gamma)

    def _adopt_gamma(self, gamma: Tensor) -> Tensor:
        """Loaders assign the buffer: a checkpoint's value, or for want of one, uninitialised memory."""
        _check_fixed(gamma, gamma.device)
        exact = self._exact(gamma)
        if parametrizations.is_loaded(gamma) and not gamma.is_meta:
            self.given_gamma = fixed_gamma(exact)
        return torch.where((exact >= MIN_GAMMA) & (exact <= MAX_GAMMA), exact, self.given_gamma)

    def _mark_routing(self, routing: str | Routing) -> None:
        key = checkpoint.routing_key(Routing.named(routing))
        for name in [name for name in self._buffers if name.startswith(checkpoint.PREFIX)]:
            del self._buffers[name]
        if key is not None:
            self._buffers[key] = torch.ones((), dtype=torch.long, device=self.gamma_value.device)

    def _place_buffers(self, gamma: Tensor) -> None:
        weight = next(self.parameters(), None)
        weight = self.leaf_weight if weight is None else weight
        # A meta tensor holds no value and MPS has no float64; a 0-d CPU tensor works with both.
        device = torch.device("cpu") if weight.device.type in ("meta", "mps") else weight.device
        if gamma.is_meta:
            gamma = torch.empty_like(gamma, device=device, dtype=torch.float64).fill_(
                self.given_gamma
            )
        self._buffers["gamma_value"] = self._exact(gamma).to(device)
        if weight.is_cpu and not is_sharded(weight) and weight.is_shared():
            self.gamma_value.share_memory_()
        pass_on_history(gamma, self.gamma_value)
        self._mark_routing(self.routing)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Gamma follows the parameters' device, but half() must not round it, nor to_empty() erase it."""
        gamma, self._buffers["gamma_value"] = self.gamma_value, None
        try:
            return super()._apply(fn, recurse)
        finally:
            self._place_buffers(gamma)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}gamma_value"] = self._exact(destination[f"{prefix}gamma_value"])

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        *_, errors = (
            rest  # unlike missing and unexpected keys, these are raised even with strict=False
        )
        gamma, routing = state.get(f"{prefix}gamma_value"), Routing.named(self.routing)
        try:
            checkpoint.reconcile_routing(state, prefix, metadata.get("version"), routing)
            if isinstance(gamma, Tensor) and gamma.numel() == 1 and not gamma.is_meta:
                self.gamma = self._exact(gamma.detach().reshape(()).cpu()).item()
                state[f"{prefix}gamma_value"] = self.gamma_value
        except ValueError as error:
            errors.append(f"{prefix}{type(self).__name__}: {error}")
            return
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        self._place_buffers(self.gamma_value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "given_gamma" not in state:  # pickled by version 0.1
            vars(self).pop("_replaced_gamma", None)
            self.given_gamma = self.gamma_value.item()
            self._mark_routing(self.routing)


def fixed_gamma(gamma: float | Tensor) -> float:
    """A checked float. Unlike `check_gamma`, this reads a tensor's value."""
    _check_fixed(gamma, gamma.device if isinstance(gamma, Tensor) else torch.device("cpu"))
    check_gamma(float(gamma), torch.device("cpu"))
    return float(gamma)


def _check_fixed(gamma: float | Tensor, device: torch.device) -> None:
    check_gamma(gamma, device)
    if isinstance(gamma, nn.Parameter) or (isinstance(gamma, Tensor) and gamma.requires_grad):
        raise ValueError(
            "gamma must not be a Parameter or require a gradient here, where it would never be learned. To learn it, "
            "call tel_triton.tree_ensemble(x, layer.split_weight, layer.leaf_weight, layer.split_bias, gamma=gamma)"
        )


def own_rate(lr: float | Tensor) -> float | Tensor:
    """Schedulers change a tensor in place, and `torch.load` refuses an optimiser's state with NumPy's numbers."""
    return lr.clone() if isinstance(lr, Tensor) else float(lr)
