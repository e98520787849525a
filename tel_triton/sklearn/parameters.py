"""The parameters that both estimators take: their defaults, their limits, and what "auto" means."""

from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real

import numpy as np
import torch
from sklearn.utils import check_random_state, check_scalar

from .. import MAX_DEPTH, TreeEnsemble
from .training import TrainingSettings

# The type, the least value and the greatest value of each numeric parameter.
LIMITS = {
    "num_trees": (Integral, 1, None),
    "depth": (Integral, 1, MAX_DEPTH),
    "sparsity": (Real, 0, None),
    "hardness": (Real, 0, 1),
    "learning_rate": (Real, 1e-12, None),
    "batch_size": (Integral, 1, None),
    "max_steps": (Integral, 1, None),
    "validation_fraction": (Real, 0, 0.5),
    "patience": (Integral, 1, None),
}
CHOICES = {"init": ("auto", "random", "greedy"), "encoding": ("auto", "linear", "piecewise")}

# With their gradients, Adam's moments and two averages, this many weights take 6 GiB.
MAX_WEIGHTS = 2**28
# The automatic batch size gives this many batches to an epoch, within these limits.
BATCHES_PER_EPOCH = 32
MIN_BATCH_SIZE = 256
MAX_BATCH_SIZE = 1024
# Random splits get this many steps to turn towards the columns that matter before `sparsity` acts.
STEPS_BEFORE_SPARSITY = 40
# From this product of a batch's rows and the weights, a fit on the CPU takes about as long as
# compiling the GPU's kernels. It is estimated from the CPU's side, with no measurement on a GPU.
MIN_GPU_PRODUCTS = 2**29


# This is a dataclass only for its `__init__`, whose signature tells scikit-learn the parameters.
@dataclass(eq=False, repr=False)
class Parameters:
    """The estimators' constructor arguments, which `TELClassifier` and `TELRegressor` document."""

    num_trees: int = 40
    depth: int = 4
    _: KW_ONLY
    init: str = "auto"
    encoding: str = "auto"
    sparsity: float = 0.0
    hardness: float = 0.5
    target_leaves: float | None = None
    learning_rate: float = 0.005
    batch_size: int | str = "auto"
    max_steps: int = 3000
    validation_fraction: float = 0.2
    patience: int = 200
    device: str | torch.device = "auto"
    random_state: int | np.random.RandomState | None = 0
    verbose: bool | str = "auto"

    def _check_parameters(self) -> None:
        for name, (kind, low, high) in LIMITS.items():
            value = getattr(self, name)
            if name == "batch_size" and value == "auto":
                continue
            check_scalar(value, name, kind, min_val=low, max_val=high)
            if not np.isfinite(value):
                raise ValueError(f"{name} must be finite, got {value}")
        if self.target_leaves is not None:
            # The layer knows the target's limits, and on the meta device it takes no memory.
            TreeEnsemble(1, 1, 1, self.depth, target_leaves=self.target_leaves, device="meta")
        for name, choices in CHOICES.items():
            value = getattr(self, name)
            if value not in choices:
                raise ValueError(f"{name} must be one of {choices}, got {value!r}")
        if self.verbose != "auto" and not isinstance(self.verbose, (Integral, np.bool_)):
            raise ValueError(f"verbose must be 'auto', True or False, got {self.verbose!r}")

        device_type, _, _ = str(self.device).partition(":")
        if device_type not in ("auto", "cpu", "cuda"):
            raise ValueError(f"device must be 'auto', 'cpu' or a CUDA device, got {self.device!r}")
        if device_type == "cuda" and not torch.cuda.is_available():
            raise ValueError(f"device is {self.device!r}, but PyTorch finds no GPU")

    def _count_weights(self, num_features: int, num_outputs: int) -> int:
        """Returns about how many weights the layer will have, and raises if that is too many."""
        count = self.num_trees * 2**self.depth * (num_features + num_outputs)
        if count > MAX_WEIGHTS:
            raise ValueError(
                f"num_trees={self.num_trees} and depth={self.depth} need {count:,} weights on this "
                f"table, and the limit is {MAX_WEIGHTS:,}; lower depth"
            )
        return count

    def _is_piecewise(self) -> bool:
        if self.encoding == "auto":
            return self.num_trees > 1
        return self.encoding == "piecewise"

    def _starts_greedy(self) -> bool:
        if self.init == "auto":
            return self.num_trees == 1
        return self.init == "greedy"

    def _make_generator(self) -> np.random.Generator:
        if self.random_state is None:
            return np.random.default_rng()
        seed = check_random_state(self.random_state).randint(2**31 - 1)
        return np.random.default_rng(seed)

    def _choose_device(self, products_per_step: int) -> torch.device:
        if self.device != "auto":
            return torch.device(self.device)
        if products_per_step >= MIN_GPU_PRODUCTS and torch.cuda.is_available():
            return torch.device("cuda")
        return torch.device("cpu")

    def _choose_batch_size(self, num_rows: int) -> int:
        if self.batch_size == "auto":
            size = min(max(num_rows // BATCHES_PER_EPOCH, MIN_BATCH_SIZE), MAX_BATCH_SIZE)
        else:
            size = int(self.batch_size)
        # A larger batch would only repeat the rows.
        return min(size, max(num_rows, MIN_BATCH_SIZE))

    def _training_settings(self, num_rows: int, has_validation: bool) -> TrainingSettings:
        max_steps = self.max_steps
        # The table is too small for the validation rows that were asked for.
        if self.validation_fraction and not has_validation:
            max_steps = min(max_steps, self.patience)

        # The penalty spares a split's largest weight, and after a random start that may be on any
        # column at all. So it waits, but for no more than a quarter of a short fit.
        steps_before_sparsity = 0
        if not self._starts_greedy():
            steps_before_sparsity = min(STEPS_BEFORE_SPARSITY, max_steps // 4, self.patience // 4)

        return TrainingSettings(
            learning_rate=float(self.learning_rate),
            batch_size=self._choose_batch_size(num_rows),
            max_steps=max_steps,
            patience=self.patience,
            sparsity=float(self.sparsity),
            steps_before_sparsity=steps_before_sparsity,
            hardness=float(self.hardness) if self.num_trees == 1 else 0.0,
            target_leaves=self.target_leaves,
            verbose=self.verbose,
        )
