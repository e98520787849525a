"""How much work each budget does. An experiment's other settings are at the top of its script."""

from dataclasses import dataclass, replace

from tel_triton.datasets import IMAGE_SETS, PMLB_CLASSIFICATION, PMLB_REGRESSION

from .synthetic import TABLES


@dataclass(frozen=True)
class Budget:
    """The defaults are the budget `paper`."""

    seeds: int = 15  # a seed picks the test rows, the initial weights and the tuner's proposals
    rounds: int = 50  # of tuning, for every model alike
    min_learning_rate: float = 1e-5
    min_gamma: float = 1e-4
    datasets: tuple[str, ...] = PMLB_CLASSIFICATION
    # routing_auc, benchmark_auc and compactness
    max_rows: int | None = None
    validation_rows: int | None = None  # None: all five folds
    max_epochs: int = 100
    compactness_datasets: tuple[str, ...] = ("heart_c", "spambase", "crx")
    compactness_trees: tuple[int, ...] = (1, 2, 4, 8, 16, 32, 64, 100, 250, 500)
    # matched_trees and sparse_splits, which take `compactness_trees` and the tuning's settings too
    matched_seeds: tuple[tuple[str, int], ...] = (("heart_c", 15), ("crx", 15))  # for each set
    sparse_datasets: tuple[str, ...] = ("heart_c", "spambase", "crx")
    sparse_seeds: int = 15
    # reached_leaves and training_time
    timing_datasets: tuple[str, ...] = ("yeast", "spambase", "churn")
    timing_depths: tuple[int, ...] = (2, 4, 6, 8, 10, 12)
    timing_extra_depths: tuple[
        int, ...
    ] = ()  # at which only the two routings are timed, and at one learning rate
    timing_epochs: int = 50
    timing_seeds: int = 15  # in place of `seeds`, in training_time
    # speed
    speed: str = "FULL"  # the name of a preset in tel_triton.bench.speed
    speed_processes: int = 3
    # the estimators' experiments, and training_advice
    variant_seeds: int = (
        15  # in place of `seeds`, in greedy_refinement, missing_values and single_tree
    )
    regression_datasets: tuple[str, ...] = PMLB_REGRESSION
    synthetic_tables: tuple[str, ...] = tuple(TABLES)
    catboost_rows: int | None = None  # of a PMLB set, in estimator_catboost and estimator_speed
    timed_fit_stride: int = 1  # estimator_speed fits every so-manyth of `datasets`
    advice_datasets: tuple[str, ...] = ("satimage", "optdigits")
    max_steps: int | None = None  # None: as many as the estimator or the script takes
    # depth_scaling, which takes `variant_seeds` and `max_steps` too
    scaling_depths: tuple[int, ...] = (4, 8, 12, 14, 16, 20)
    # cnn_head and cnn_calibration
    image_sets: tuple[str, ...] = IMAGE_SETS
    max_images: int | None = None
    channels: tuple[int, int] = (32, 64)
    cnn_epochs: int = 30
    cnn_tuning_images: int | None = None
    cnn_tuning_epochs: int = 30


STANDARD = Budget(
    seeds=3,
    rounds=10,
    # Ten rounds over the full ranges would spend most on models that learn nothing, or route hard at once.
    min_learning_rate=1e-3,
    min_gamma=0.1,
    max_rows=10_000,
    validation_rows=200,
    max_epochs=50,
    compactness_trees=(1, 3, 10, 30, 100, 500),
    sparse_datasets=("heart_c", "crx"),
    timing_depths=(2, 6, 10),
    timing_extra_depths=(12,),
    timing_seeds=2,
    variant_seeds=2,
    catboost_rows=5000,
    timed_fit_stride=2,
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
    matched_seeds=(("heart_c", 2),),
    sparse_datasets=("heart_c",),
    sparse_seeds=1,
    timing_datasets=("heart_c",),
    timing_depths=(2,),
    timing_extra_depths=(4,),
    timing_seeds=1,
    timing_epochs=2,
    speed="SMOKE",
    speed_processes=1,
    variant_seeds=1,
    regression_datasets=("503_wind",),
    synthetic_tables=("categories_skewed",),
    advice_datasets=("vehicle",),
    max_steps=5,
    scaling_depths=(2, 4),
    image_sets=("mnist",),
    max_images=100,
    cnn_epochs=1,
    cnn_tuning_epochs=1,
)

BUDGETS = {"smoke": SMOKE, "standard": STANDARD, "paper": Budget()}
