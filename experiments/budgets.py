"""How much work each budget does. An experiment's other settings are at the top of its script."""

from dataclasses import dataclass, replace

from tel_triton.datasets import IMAGE_SETS, PMLB_CLASSIFICATION


@dataclass(frozen=True)
class Budget:
    seeds: int  # a seed picks the train/test split, the initial weights and the tuner's proposals
    rounds: int  # of tuning, for every model alike
    min_learning_rate: float
    min_gamma: float
    # routing_auc, benchmark_auc and compactness
    datasets: tuple[str, ...]
    max_rows: int | None
    validation_rows: int | None  # None: all five folds
    max_epochs: int
    compactness_datasets: tuple[str, ...]
    compactness_trees: tuple[int, ...]
    # reached_leaves and training_time
    timing_datasets: tuple[str, ...]
    timing_depths: tuple[int, ...]
    timing_epochs: int
    # speed: the name of a preset in tel_triton.bench.speed
    speed: str
    # cnn_head
    image_sets: tuple[str, ...]
    max_images: int | None
    channels: tuple[int, int]
    cnn_epochs: int
    cnn_tuning_images: int | None
    cnn_tuning_epochs: int


PAPER = Budget(
    seeds=15,
    rounds=50,
    min_learning_rate=1e-5,
    min_gamma=1e-4,
    datasets=PMLB_CLASSIFICATION,
    max_rows=None,
    validation_rows=None,
    max_epochs=100,
    compactness_datasets=("heart_c", "spambase", "crx"),
    compactness_trees=(1, 2, 4, 8, 16, 32, 64, 100, 250, 500),
    timing_datasets=("yeast", "spambase", "churn"),
    timing_depths=(2, 4, 6, 8, 10, 12),
    timing_epochs=50,
    speed="FULL",
    image_sets=IMAGE_SETS,
    max_images=None,
    channels=(32, 64),
    cnn_epochs=30,
    cnn_tuning_images=None,
    cnn_tuning_epochs=30,
)

STANDARD = replace(
    PAPER,
    seeds=3,
    rounds=10,
    # Ten rounds over the full ranges would spend most on models that learn nothing, or route hard at once.
    min_learning_rate=1e-3,
    min_gamma=0.1,
    max_rows=10_000,
    validation_rows=200,
    max_epochs=50,
    compactness_trees=(1, 3, 10, 30, 100, 500),
    image_sets=("mnist", "fashion-mnist"),
    channels=(8, 16),
    cnn_epochs=10,
    cnn_tuning_images=15_000,
    cnn_tuning_epochs=5,
)

SMOKE = replace(
    STANDARD,
    seeds=2,
    rounds=2,
    min_learning_rate=1e-2,
    datasets=("heart_c", "vehicle"),
    max_rows=200,
    validation_rows=1,
    max_epochs=5,
    compactness_datasets=("heart_c",),
    compactness_trees=(1, 4),
    timing_datasets=("heart_c",),
    timing_depths=(2, 4),
    timing_epochs=2,
    speed="SMOKE",
    image_sets=("mnist",),
    max_images=100,
    cnn_epochs=1,
    cnn_tuning_epochs=1,
)

BUDGETS = {"smoke": SMOKE, "standard": STANDARD, "paper": PAPER}
