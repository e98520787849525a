"""The Tree Ensemble Layer as a `torch.nn.Module`."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from ._layer import (
    data_init,
    fsdp,
    gamma_history,
    hugging_face,
    keras_import,
    parametrizations,
    random_init,
    split_rates,
    standardised_step,
    steering,
)
from ._layer.state import STATISTICS, LayerState
from ._ops import fx_tracing
from .checks import FLOATS, MAX_DEPTH, check_choice, check_count, check_splits, is_sharded
from .diagnostics import sparsity
from .dispatch import BACKENDS
from .functional import tree_ensemble
from .routing import Routing


class TreeEnsemble(LayerState):
    """A sum of soft decision trees (Hazimeh et al., 2020).

    Each split computes a logit, `t = split_weight[tree, node] · x + split_bias[tree, node]`. A row
    goes left if t ≥ gamma / 2 and right if t ≤ -gamma / 2. In the band between those, it goes both
    ways, with probabilities that change smoothly. A tree's output is the sum of its leaves, each
    weighted by the probability of reaching it. A branch that no row takes can be skipped.

    The inputs should be standardised, since the initialisation assumes unit variance. For rows at
    any other scale, call `init_from_data`.

    Args:
        in_features: the size of each input row.
        out_features: the size of each output row.
        num_trees: the number of trees.
        depth: the number of splits on a path, from 1 to 24. A tree has 2**depth leaves.
        gamma: the width of the band, from 1e-12 to 1e12. It is not learned: to learn it, pass it to
            `tree_ensemble` as a tensor.
        target_leaves: the mean number of leaves that a row should reach in a tree, above 1 and
            below 2**depth. Gamma then moves after each forward pass that trains, to hold that
            number. None leaves gamma alone.
        bias: whether the splits have a bias.
        routing: how a logit becomes the probability of going left: "smooth_step", "logistic",
            "hard" or a `Routing`.
        sum_trees: whether to add up the trees' outputs.
        backend: "auto", "triton", "triton_dense", "triton_sparse", "cpu", "cpu_dense" or
            "reference". "auto" chooses by the device, the shape and the present sparsity.
        sparse_grad: whether the weights get row-sparse gradients: COO tensors of the (tree, node)
            rows that are not all zero. `LazyAdam` then updates only those rows.
        device: the parameters' device.
        dtype: the parameters' dtype: float16, bfloat16, float32 or float64.

    Shape:
        - Input: [..., in_features].
        - Output: [..., out_features], or [..., num_trees, out_features] without `sum_trees`.

    Attributes:
        split_weight: [num_trees, 2**depth - 1, in_features], in breadth-first order: the children
            of node i are 2i + 1 (left) and 2i + 2 (right).
        split_bias: [num_trees, 2**depth - 1], or None without `bias`.
        leaf_weight: [num_trees, 2**depth, out_features], from left to right.
        gamma: a float that can be set at any time. Setting it never waits for the GPU, and reading
            it does. Casts such as `half()` do not round it.
        target_leaves, routing, sum_trees, backend, sparse_grad: as given. These can be set too.

    Example:
        >>> layer = TreeEnsemble(20, 3, num_trees=10, depth=6)
        >>> layer(torch.randn(128, 20)).shape
        torch.Size([128, 3])
    """

    split_weight: nn.Parameter
    split_bias: nn.Parameter | None
    leaf_weight: nn.Parameter

    # A layer pickled by version 0.1 has no such attribute of its own.
    sparse_grad = False

    # Nor has one pickled by any version before `target_leaves`.
    _target_leaves: float | None = None

    # The process groups of the weights' mesh, once they have been sharded.
    _mesh_groups = ""

    # Whether the layer was built on the meta device, and has not been moved or reset since.
    _lacks_weights = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        num_trees: int = 10,
        depth: int = 4,
        *,
        gamma: float | Tensor = 1.0,
        target_leaves: float | None = None,
        bias: bool = True,
        routing: str | Routing = "smooth_step",
        sum_trees: bool = True,
        backend: str = "auto",
        sparse_grad: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_count("in_features", in_features)
        check_count("out_features", out_features)
        check_count("num_trees", num_trees)
        check_count("depth", depth, MAX_DEPTH)
        check_choice("backend", backend, BACKENDS)
        if dtype is not None and dtype not in FLOATS:
            raise TypeError(f"dtype must be float16, bfloat16, float32 or float64, got {dtype}")

        super().__init__(gamma, routing)
        self.in_features = int(in_features)
        self.out_features = int(out_features)
        self.num_trees = int(num_trees)
        self.depth = int(depth)
        self.target_leaves = target_leaves
        self.sum_trees = sum_trees
        self.backend = backend
        self.sparse_grad = sparse_grad

        def new_parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        num_leaves = 2**self.depth
        num_splits = num_leaves - 1
        self.split_weight = new_parameter(self.num_trees, num_splits, self.in_features)
        if bias:
            self.split_bias = new_parameter(self.num_trees, num_splits)
        else:
            self.register_parameter("split_bias", None)
        self.leaf_weight = new_parameter(self.num_trees, num_leaves, self.out_features)
        self.reset_parameters()

    @property
    def target_leaves(self) -> float | None:
        """The mean number of leaves that gamma is steered to let a row reach in a tree, or None."""
        return self._target_leaves

    @target_leaves.setter
    def target_leaves(self, value: float | None) -> None:
        self._target_leaves = steering.checked_target(value, self.depth)

    def reset_parameters(self) -> None:
        """Draw new random weights, and restore the gamma that was last set or loaded.

        The splits are scaled by gamma / √in_features, so that logit / gamma has the same spread at
        any gamma and any width. A standardised row then reaches about `target_leaves` leaves or,
        with no target, about 64 in a deep tree.
        """
        self._restore_gamma()
        gamma = float(self.given_gamma)
        random_init.draw_weights(self, self.in_features, self.depth, gamma, self.target_leaves)
        self._set_statistics(None)
        self._lacks_weights = self._any_weight().is_meta

    def forward(self, x: Tensor) -> Tensor:
        """Route the rows through every tree, and add up the leaves that they reach.

        Args:
            x: [..., in_features].

        Returns:
            [..., out_features], or [..., num_trees, out_features] without `sum_trees`.
        """
        # A parametrized weight is computed each time that it is read.
        split_weight = self.split_weight
        split_bias = self.split_bias
        if self._target_leaves is None:
            gamma = self._gamma_in_force()
        else:
            gamma = self._steered_gamma(self._steering_call(x, split_weight, split_bias))
        return tree_ensemble(
            x,
            split_weight,
            self.leaf_weight,
            split_bias,
            gamma=gamma,
            routing=self.routing,
            sum_trees=self.sum_trees,
            backend=self.backend,
            sparse_grad=self._checked_sparse_grad(),
        )

    def init_from_data(self, x: Tensor) -> Self:
        """Place the splits where these rows are, so that deep trees use their leaves.

        The leaves are left as they are. With `param_groups`, the splits then train as they would on
        standardised rows.

        Args:
            x: finite rows, [..., in_features], at any scale. Give all the training rows if you
                can, since a branch ends for good where it holds only one of them.

        Returns:
            This layer.

        Example:
            >>> x = torch.randn(10_000, 2)
            >>> layer = TreeEnsemble(2, 3, depth=10).init_from_data(x)
        """
        weight = self.split_weight
        has_bias = self.split_bias is not None
        rows = data_init.checked_rows(x, self.in_features, weight)
        new_weight, new_bias = data_init.place_splits(
            rows, self.num_trees, self.depth, self.gamma, has_bias, weight.dtype
        )
        new_splits = {"split_weight": new_weight}
        if has_bias:
            new_splits["split_bias"] = new_bias
        parametrizations.overwrite_if_finite(self, new_splits)

        statistics = data_init.row_statistics(rows, weight.dtype)
        statistics = fsdp.from_first_rank(statistics, self._any_weight())
        self._set_statistics(None if data_init.is_standardised(statistics) else statistics)
        return self

    def routing_entropy(self, x: Tensor) -> Tensor:
        """A penalty to add to the loss, which pushes the routing towards hard.

        Args:
            x: [..., in_features].

        Returns:
            A scalar: the mean of `tel_triton.routing_entropy` over the rows and the trees.
        """
        if not Routing.named(self.routing).has_gradient:
            raise ValueError(
                f"routing_entropy needs a soft routing, such as 'smooth_step', got {self.routing!r}"
            )
        return fsdp.with_forward_hooks(self, "_routing_entropy")(x)

    def sparsity_report(self, x: Tensor) -> sparsity.SparsityReport:
        """Measure how these rows are routed.

        Args:
            x: [..., in_features].

        Returns:
            How many leaves a row reaches, how many rows reach each leaf, and how much hard routing
            would change the output. `SparsityReport` lists the fields.
        """
        with torch.no_grad():
            return fsdp.with_forward_hooks(self, "_sparsity_report")(x)

    def split_parameters(self) -> list[nn.Parameter]:
        """The parameters that an optimiser must update to train the splits.

        Returns:
            `split_weight` and `split_bias` or, where those are pruned or parametrized, the
            parameters that they are computed from.
        """
        return parametrizations.parameters_behind(self, "split_weight", "split_bias")

    def param_groups(self, lr: float, *, adaptive: bool = True) -> list[dict[str, Any]]:
        """Optimiser groups with which training is the same at any gamma.

        `tel_triton.param_groups` does the same for a whole model.

        Args:
            lr: the leaves' learning rate. The splits' is this times the present gamma.
            adaptive: whether the optimiser's steps are independent of the gradient's size, as
                Adam's are. For plain SGD pass False, which multiplies by gamma² instead.

        Returns:
            Two groups: the splits, and then the leaves.
        """
        splits = split_rates.split_group(self.split_parameters(), lr, self.gamma, adaptive)
        self._adapt_to_raw_rows(splits)
        leaves = {
            "params": parametrizations.parameters_behind(self, "leaf_weight"),
            "lr": split_rates.copy_rate(lr),
        }
        return [splits, leaves]

    @classmethod
    def from_keras_weights(cls, weights: Sequence[ArrayLike], *, sum_trees: bool = True) -> Self:
        """Build a layer from the weights of the authors' Keras layer, `tf_trees.TEL`.

        Args:
            weights: the result of its `get_weights()`. That is, for each tree, the splits as
                [features, leaves - 1] and the leaves as [outputs, leaves], and then 1 / gamma.
            sum_trees: its `sum_outputs`, which the weights do not record.

        Returns:
            A layer with the same outputs. Like the Keras layer, it has no bias.
        """
        split_weight, leaf_weight, gamma = keras_import.convert_weights(weights)
        shape = _layer_shape(split_weight, leaf_weight)
        layer = cls(*shape, gamma=gamma, bias=False, sum_trees=sum_trees)
        with torch.no_grad():
            layer.split_weight.copy_(split_weight)
            layer.leaf_weight.copy_(leaf_weight)
        return layer

    @classmethod
    def from_sklearn(cls, fitted: Any, max_depth: int | None = None) -> Self:
        """Build a layer with hard routing from a scikit-learn model.

        `tel_triton.greedy.soften` prepares the result for gradient descent.

        Args:
            fitted: a fitted decision tree, random forest or extra-trees ensemble.
            max_depth: where to cut deeper trees. A node at this depth becomes a leaf that predicts
                the mean of its training rows.

        Returns:
            A float32 layer on the CPU, whose output is a classifier's `predict_proba` or a
            regressor's `predict`.
        """
        # Imported here, since importing scikit-learn takes a second.
        from ._layer.sklearn_import import complete_trees

        split_weight, split_bias, leaf_weight = complete_trees(fitted, max_depth)
        shape = _layer_shape(split_weight, leaf_weight)
        # Built on the meta device, the layer draws nothing from PyTorch's global generator.
        layer = cls(*shape, routing="hard", device="meta").to_empty(device="cpu")
        layer.split_weight = nn.Parameter(split_weight)
        layer.split_bias = nn.Parameter(split_bias)
        layer.leaf_weight = nn.Parameter(leaf_weight)
        return layer

    def extra_repr(self) -> str:
        """The settings that `print(layer)` shows."""
        settings = [
            f"in_features={self.in_features}",
            f"out_features={self.out_features}",
            f"num_trees={self.num_trees}",
            f"depth={self.depth}",
            f"gamma={self.gamma:g}",
            f"bias={self.split_bias is not None}",
            f"routing={self.routing!r}",
            f"sum_trees={self.sum_trees}",
            f"backend={self.backend!r}",
        ]
        if self.target_leaves is not None:
            settings.append(f"target_leaves={self.target_leaves:g}")
        if self.sparse_grad:
            settings.append("sparse_grad=True")
        return ", ".join(settings)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """As in `nn.Module`. Note a sharded weight's mesh, since `forward` sees only whole ones."""
        super().register_parameter(name, param)
        if not self._mesh_groups and is_sharded(param):
            self._mesh_groups = fsdp.group_names(param)

    def _steering_call(
        self, x: Tensor, split_weight: Tensor, split_bias: Tensor | None
    ) -> steering.Call | None:
        """What steering needs of a forward pass, or None if the settings rule out a move."""
        routing = Routing.named(self.routing)
        if not self.training or not steering.has_band(routing) or self._has_frozen_splits():
            return None
        check_splits(x, split_weight, split_bias, self.gamma_value)
        assert self._target_leaves is not None
        return steering.Call(
            x.detach(),
            split_weight.detach(),
            None if split_bias is None else split_bias.detach(),
            routing.name,
            self.backend,
            self._target_leaves,
            self._mesh_groups if fsdp.is_managed(self) else "",
            torch.is_grad_enabled(),
        )

    def _steered_gamma(self, call: steering.Call | None) -> Tensor:
        """`_gamma_in_force` for a layer with a target. Given a call that trains, it moves gamma."""
        gamma = self.gamma_value
        # A library may have rounded the buffer, which would then lose small moves.
        if gamma.dtype != torch.float64 and call is not None and gamma_history.is_eager(gamma):
            self._place_buffers(gamma)
            gamma = self.gamma_value
        return self._undo_rounding(steering.gamma_for_call(gamma, call))

    def _has_frozen_splits(self) -> bool:
        """Whether no parameter behind the splits needs a gradient."""
        if self._has_plain_splits():
            # This is many times faster than `split_parameters`.
            splits = [self._parameters["split_weight"], self._parameters["split_bias"]]
        else:
            splits = list(self.split_parameters())
        for parameter in splits:
            if parameter is not None and parameter.requires_grad:
                return False
        # If there are none, a wrapper such as FSDP1 has replaced them by plain tensors.
        return len(splits) > 0

    def _adapt_to_raw_rows(self, splits: dict[str, Any]) -> None:
        """If the splits were placed on raw rows, keep their group's steps from undoing that."""
        statistics = self._buffers.get(STATISTICS)
        if statistics is None:
            return
        if self._has_plain_splits():
            splits[standardised_step.STATISTICS_KEY] = statistics
            standardised_step.announce(splits["params"][0], statistics)
        else:
            # Pruning keeps the parameter, which would otherwise still announce its statistics.
            standardised_step.announce(splits["params"][0], None)
            # The parameters behind a wrapped weight cannot be written in other units. They get the
            # rate that suits the largest feature.
            power = splits[split_rates.POWER_KEY]
            splits["lr"] /= standardised_step.largest_feature(statistics) ** power

    @property
    def _is_hf_initialized(self) -> bool:
        """Transformers reads this just before `_init_weights`, which knows only its own layers.

        `from_pretrained` builds a model on the meta device, and gives uninitialised memory to the
        weights that its checkpoint lacks. Drawn here, they can still be set by `_init_weights`.
        """
        is_initialised = vars(self).get(hugging_face.INITIALISED, False)
        if self._lacks_weights and not is_initialised and hugging_face.is_initialising():
            self.reset_parameters()
        return is_initialised

    @_is_hf_initialized.setter
    def _is_hf_initialized(self, value: bool) -> None:
        vars(self)[hugging_face.INITIALISED] = value

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        # After `to_empty`, the weights are the caller's to fill.
        self._lacks_weights &= self._any_weight().is_meta
        return self

    def __prepare_scriptable__(self) -> Self:
        """`torch.jit.script` calls this first. Its own error would be about some line of syntax."""
        raise NotImplementedError(
            "torch.jit.script cannot compile a TreeEnsemble. Use torch.export.export or "
            "torch.jit.trace, or replace the layer by torch.jit.trace(layer, x) and script the rest"
        )

    def _checked_sparse_grad(self) -> bool:
        if self.sparse_grad and torch.is_grad_enabled() and fsdp.is_managed(self):
            raise ValueError(
                "FSDP reduces only dense gradients: build the layer with sparse_grad=False"
            )
        return self.sparse_grad

    # These two are methods of their own so that FSDP can surround them with its hooks.

    def _routing_entropy(self, x: Tensor) -> Tensor:
        parametrizations.refresh(self)
        gamma = self._gamma_in_force() if self._target_leaves is None else self._steered_gamma(None)
        entropy = sparsity.routing_entropy(
            x,
            fsdp.gather(self.split_weight, x),
            fsdp.gather(self.split_bias, x),
            gamma=gamma,
            routing=self.routing,
            backend=self.backend,
            sparse_grad=self._checked_sparse_grad(),
        )
        return entropy.mean()

    def _sparsity_report(self, x: Tensor) -> sparsity.SparsityReport:
        parametrizations.refresh(self)
        return sparsity.report(
            x,
            fsdp.gather(self.split_weight, x),
            fsdp.gather(self.leaf_weight, x),
            fsdp.gather(self.split_bias, x),
            self._undo_rounding(self.gamma_value),
            self.routing,
            self.sum_trees,
            self.backend,
        )


fx_tracing.keep_whole(TreeEnsemble, "routing_entropy", "sparsity_report")


def _layer_shape(split_weight: Tensor, leaf_weight: Tensor) -> tuple[int, int, int, int]:
    """The `in_features`, `out_features`, `num_trees` and `depth` of a layer with these weights."""
    num_trees, num_splits, in_features = split_weight.shape
    out_features = leaf_weight.shape[2]
    depth = num_splits.bit_length()
    return in_features, out_features, num_trees, depth
