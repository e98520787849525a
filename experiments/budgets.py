"""How much work each budget does. An experiment's other settings are at the top of its script."""

from dataclasses import dataclass, replace

from tel_triton.datasets import IMAGE_SETS, PMLB_CLASSIFICATION, PMLB_REGRESSION


@dataclass(frozen=True)
class Budget:
    seeds: int  # a seed picks the test rows, the initial weights and the tuner's proposals
    rounds: int  # of tuning, for every model alike
    min_learning_rate: float
    min_gamma: float
    datasets: tuple[str, ...]  # for classification
    # routing_auc, benchmark_auc and compactness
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
    # the estimators' experiments, and training_advice
    variant_seeds: int  # in place of `seeds`, in greedy_refinement, missing_values and single_tree
    regression_datasets: tuple[str, ...]
    advice_datasets: tuple[str, ...]
    max_steps: int | None  # None: as many as the estimator or the script takes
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
    variant_seeds=15,
    regression_datasets=PMLB_REGRESSION,
    advice_datasets=("satimage", "optdigits"),
    max_steps=None,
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
    variant_seeds=2,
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
    variant_seeds=1,
    regression_datasets=("503_wind",),
    advice_datasets=("vehicle",),
    max_steps=5,
    image_sets=("mnist",),
    max_images=100,
    cnn_epochs=1,
    cnn_tuning_epochs=1,
)

BUDGETS = {"smoke": SMOKE, "standard": STANDARD, "paper": PAPER}
