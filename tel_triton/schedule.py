"""Annealing gamma during training."""

from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ._layer.rate_follower import follow_gamma, is_following_gamma
from ._layer.split_rates import copy_rate
from ._layer.state import gamma_as_float
from .checks import check_count, is_capturing
from .groups import layers_of


class GammaScheduler(LRScheduler):
    """Takes gamma from its present value to `final_gamma`, by the same factor at each step.

    Use it like a learning-rate scheduler: call `step()` after the optimiser's, and save
    `state_dict()` with your checkpoints. Given an optimiser, it can go wherever one of those can:
    to Accelerate, Lightning, Hugging Face's `Trainer`, `ChainedScheduler` or `SequentialLR`.
    Override `get_gamma` for another curve.

    A step skips the layers that have a `target_leaves`, and raises if all do. It also skips those
    whose splits are frozen, that is, need no gradient. A layer that is unfrozen, or loses its
    target, joins the curve at the next step.

    Args:
        model: a module with at least one `TreeEnsemble`. Each starts from its own gamma.
        final_gamma: the gamma after `total_steps` steps, and from then on.
        total_steps: how many calls of `step()` it takes to get there.
        optimizer: if it is given, the splits' learning rate follows gamma. The factor is applied
            only within `optimizer.step()`, so a group's "lr" is left to you and to any
            learning-rate scheduler. The splits need groups of their own, as from `param_groups`.

    Attributes:
        base_gammas: each layer's gamma at step 0.
        last_step: how many steps have been taken. It is -1 while the schedule waits for its turn in
            a `SequentialLR`.
        skipped_layers: the indices of the layers that the last step skipped.

    Example:
        >>> optimizer = torch.optim.Adam(param_groups(model, lr=0.01))
        >>> scheduler = GammaScheduler(model, 0.1, total_steps=1000, optimizer=optimizer)
        >>> for x, y in batches:
        ...     optimizer.zero_grad()
        ...     loss_fn(model(x), y).backward()
        ...     optimizer.step()
        ...     scheduler.step()
    """

    # A default, since a state or a pickle holds this attribute only if a layer was skipped.
    skipped_layers: tuple[int, ...] = ()

    def __init__(
        self,
        model: nn.Module,
        final_gamma: float,
        total_steps: int,
        optimizer: Optimizer | None = None,
    ) -> None:
        # LRScheduler.__init__ is not called. It needs an optimiser. It also takes a step, which
        # would call a subclass's `get_gamma` before that subclass has set its attributes.
        check_count("total_steps", total_steps)
        self.final_gamma = gamma_as_float(final_gamma)
        self.total_steps = int(total_steps)
        self.last_step = 0
        self.layers = layers_of(model)
        self.optimizer: Optimizer | None = optimizer  # type: ignore[assignment]
        if not self.layers:
            raise ValueError(
                f"model must hold a TreeEnsemble, got {type(model).__name__} with none"
            )
        self._check_for_a_layer_without_target()
        self.base_gammas = [layer.gamma for layer in self.layers]

        if optimizer is not None:
            self._attach(optimizer)

    def get_gamma(self, base_gamma: float, step: int) -> float:
        """The curve of the schedule, which a subclass may replace.

        Args:
            base_gamma: a layer's gamma at step 0.
            step: how many steps have been taken.

        Returns:
            That layer's gamma after those steps.
        """
        if step >= self.total_steps:
            return self.final_gamma
        progress = step / self.total_steps
        return base_gamma * (self.final_gamma / base_gamma) ** progress

    def get_last_gamma(self) -> list[float]:
        """Each layer's scheduled gamma, or its own if the last step skipped it.

        Unlike `layer.gamma`, this does not wait for the GPU, unless a skipped layer has a target or
        had its gamma set from a tensor there.
        """
        gammas = []
        for index, layer in enumerate(self.layers):
            if layer.target_leaves is not None:
                gammas.append(layer.gamma)
            elif self._is_scheduled(index):
                gammas.append(self._scheduled_gamma(index))
            else:
                gammas.append(float(layer.given_gamma))
        return gammas

    def step(self, epoch: int | None = None) -> None:
        """Set each layer's gamma to its next value. This must be outside any CUDA graph.

        Args:
            epoch: if it is given, go to the value after this many steps, forwards or backwards.
        """
        if epoch is None:
            epoch = self.last_step + 1
        elif not isinstance(epoch, Integral) or epoch < 0:
            raise ValueError(f"epoch must be a number of steps, at least 0, got {epoch!r}")
        self.last_epoch = int(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Every attribute but the layers and the optimiser, including those of a subclass."""
        state = {
            name: _without_numpy(value)
            for name, value in vars(self).items()
            if name not in ("layers", "optimizer")
        }
        # torch.distributed.checkpoint refuses a checkpoint that lacks a key of a fresh state.
        if not self.skipped_layers:
            state.pop("skipped_layers", None)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume a schedule, and set each layer's gamma to where it had got.

        Layers that a step would skip, or that the last one did, keep the gamma that the model has.

        Args:
            state: the `state_dict()` of a scheduler for as many layers.
        """
        stored_layers = len(state["base_gammas"])
        if stored_layers != len(self.layers):
            raise ValueError(
                f"state must be for {len(self.layers)} layers, got one for {stored_layers}"
            )
        self.skipped_layers = ()
        vars(self).update(state)
        self.skipped_layers = tuple(sorted({*self.skipped_layers, *self._layers_to_skip()}))
        self._set_gammas()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A scheduler pickled by version 0.1 has no such attribute.
        self.optimizer = None
        vars(self).update(state)
        # A copied or pickled optimiser has lost its hooks.
        if self.optimizer is not None:
            follow_gamma(self.optimizer, self.layers)

    # What PyTorch and the training frameworks expect of a learning-rate scheduler.

    @property
    def last_epoch(self) -> int:
        """PyTorch's name for `last_step`. Setting it moves the schedule to that step."""
        return self.last_step

    @last_epoch.setter
    def last_epoch(self, step: int) -> None:
        if is_capturing(self.layers[0].gamma_value):
            raise RuntimeError(
                "call GammaScheduler.step() outside the CUDA graph: every replay would set one "
                "gamma"
            )
        self._check_for_a_layer_without_target()
        self.last_step = step
        self.skipped_layers = self._layers_to_skip()
        self._set_gammas()

    def get_lr(self) -> list[float | Tensor]:
        """Each group's "lr", which a step leaves as it is. With no optimiser, an empty list."""
        if self.optimizer is None:
            return []
        return [copy_rate(group["lr"]) for group in self.optimizer.param_groups]

    def get_last_lr(self) -> list[float | Tensor]:
        """Each group's present "lr", without the factor by which the splits' follows gamma."""
        return self.get_lr()

    def _get_closed_form_lr(self) -> list[float | Tensor]:
        """The rates with which `SequentialLR` starts this phase.

        As with PyTorch's schedulers, they are the initial ones. A warm-up hands over one step
        before it reaches those, so the present rates would stay too low.
        """
        assert self.optimizer is not None
        return [group.get("initial_lr", group["lr"]) for group in self.optimizer.param_groups]

    @property
    def _step_count(self) -> int:
        """Always 0, or gradient accumulation would end the schedule early.

        Accelerate adds 1 to this for each accumulated batch, and stops stepping a scheduler once it
        passes `total_steps`.
        """
        return 0

    @_step_count.setter
    def _step_count(self, _count: int) -> None:
        pass

    # Helpers.

    def _attach(self, optimizer: Optimizer) -> None:
        """Make the splits' rate in this optimiser follow gamma."""
        # The rate follows the gamma that was last set, and a loader may have filled the buffer
        # without setting it.
        for layer, gamma in zip(self.layers, self.base_gammas, strict=True):
            if layer.target_leaves is None:
                layer.gamma = gamma

        # SequentialLR reads "initial_lr", which nothing else sets if all its phases anneal gamma.
        # A lone schedule must not set it: that would fix the rate from which a later scheduler
        # starts, and add a key that torch.distributed.checkpoint then demands of a checkpoint.
        is_later_phase = is_following_gamma(optimizer)
        follow_gamma(optimizer, self.layers)
        if is_later_phase:
            for group in optimizer.param_groups:
                group.setdefault("initial_lr", copy_rate(group["lr"]))

    def _layers_to_skip(self) -> tuple[int, ...]:
        return tuple(
            index
            for index, layer in enumerate(self.layers)
            if layer.target_leaves is not None or layer._has_frozen_splits()
        )

    def _check_for_a_layer_without_target(self) -> None:
        if all(layer.target_leaves is not None for layer in self.layers):
            raise ValueError(
                "every TreeEnsemble in the model has target_leaves, which steers its gamma, so "
                "there is none to schedule. Lower target_leaves instead, or set it to None"
            )

    def _is_scheduled(self, index: int) -> bool:
        """Whether the schedule has started, and its last step did not skip this layer."""
        return self.last_step >= 0 and index not in self.skipped_layers

    def _scheduled_gamma(self, index: int) -> float:
        return float(self.get_gamma(self.base_gammas[index], self.last_step))

    def _set_gammas(self) -> None:
        for index, layer in enumerate(self.layers):
            if self._is_scheduled(index):
                layer.gamma = self._scheduled_gamma(index)


def _without_numpy(value: Any) -> Any:
    """A copy with Python's numbers and lists in place of NumPy's, which `torch.load` refuses."""
    if type(value) in (list, tuple):
        return type(value)(_without_numpy(item) for item in value)
    if type(value) is dict:
        return {_without_numpy(key): _without_numpy(item) for key, item in value.items()}
    if isinstance(value, (np.generic, np.ndarray)):
        return value.tolist()
    return value
