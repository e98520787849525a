"""How much work each budget does. An experiment's other settings are at the top of its script."""

from dataclasses import dataclass, replace

from tel_triton.datasets import IMAGE_SETS, PMLB_CLASSIFICATION, PMLB_REGRESSION

from .synthetic import TABLES


@dataclass(frozen=True)
class Budget:
    """The sizes of the experiments. The defaults are the budget `paper`.

    A limit of None means no limit.

    Attributes:
        seeds: How many seeds. A seed picks the test rows, the initial weights and the tuner's
            proposals.
        rounds: The rounds of a search, which are the same for every model.
        min_learning_rate: The lower end of the learning rates that a search tries.
        min_gamma: The lower end of the gammas that a search tries.
        datasets: The classification tables.
        own_table: The key of a user's table, if that has replaced every list of tables.

        max_rows: The most rows of a table, where models are tuned and in `hierarchical_leaves`.
        validation_rows: A search uses enough folds to hold out this many rows. None uses all five.
        max_epochs: The most epochs that a search gives the layer.
        compactness_datasets: The tables of `compactness`.
        compactness_trees: The numbers of trees in `compactness`, `matched_trees` and
            `sparse_splits`.
        matched_seeds: The tables of `matched_trees`, each with its number of seeds.
        sparse_datasets: The tables of `sparse_splits`.
        sparse_seeds: Replaces `seeds` in `sparse_splits`.

        timing_datasets: The tables of `reached_leaves` and `training_time`.
        timing_depths: The depths at which `training_time` makes every run.
        timing_extra_depths: Further depths, at which both routings try only one recipe.
        timing_other_methods: What it times besides the two routings.
        timing_epochs: The epochs of `fractional_tree`, `reached_leaves` and `training_time`.
        timing_seeds: Replaces `seeds` in `training_time`.
        speed: The name of the preset in `tel_triton.bench.speed` that `speed` runs.
        speed_processes: How many fresh processes run it.

        variant_seeds: Replaces `seeds` in `depth_scaling`, `greedy_refinement`, `missing_values`
            and `single_tree`.
        regression_datasets: The regression tables, for the estimators and `hierarchical_leaves`.
        synthetic_tables: The generated tables of `estimator_catboost`.
        catboost_rows: The most rows of a PMLB table in `estimator_catboost` and `estimator_speed`.
        timed_fit_stride: `estimator_speed` fits `datasets[::timed_fit_stride]`.
        advice_datasets: The tables of `training_advice`.
        max_steps: Replaces the number of steps of an estimator, or of a script that counts steps.
        scaling_depths: The depths of `depth_scaling`.

        image_sets: The data sets of `cnn_head` and `cnn_calibration`.
        max_images: The most training images, and the most test images.
        channels: The output channels of the two convolutions.
        cnn_epochs: The epochs of the final training.
        cnn_tuning_images: The most images in a search, those for validation included.
        cnn_tuning_epochs: The epochs of each round of a search.

        transformer_sizes: A name in `builtin/language/sizes.py`. None takes "cpu" or "gpu".
    """

    seeds: int = 15
    rounds: int = 50
    min_learning_rate: float = 1e-5
    min_gamma: float = 1e-4
    datasets: tuple[str, ...] = PMLB_CLASSIFICATION
    own_table: str | None = None

    # Tuned models on tables
    max_rows: int | None = None
    validation_rows: int | None = None
    max_epochs: int = 100
    compactness_datasets: tuple[str, ...] = ("heart_c", "spambase", "crx")
    compactness_trees: tuple[int, ...] = (1, 2, 4, 8, 16, 32, 64, 100, 250, 500)
    matched_seeds: tuple[tuple[str, int], ...] = (("heart_c", 15), ("crx", 15))
    sparse_datasets: tuple[str, ...] = ("heart_c", "spambase", "crx")
    sparse_seeds: int = 15

    # Routing and timing
    timing_datasets: tuple[str, ...] = ("yeast", "spambase", "churn")
    timing_depths: tuple[int, ...] = (2, 4, 6, 8, 10, 12)
    timing_extra_depths: tuple[int, ...] = ()
    timing_other_methods: tuple[str, ...] = ("dense_compiled", "sparse_grad")
    timing_epochs: int = 50
    timing_seeds: int = 15
    speed: str = "FULL"
    speed_processes: int = 3

    # The estimators, and the advice on training
    variant_seeds: int = 15
    regression_datasets: tuple[str, ...] = PMLB_REGRESSION
    synthetic_tables: tuple[str, ...] = tuple(TABLES)
    catboost_rows: int | None = None
    timed_fit_stride: int = 1
    advice_datasets: tuple[str, ...] = ("satimage", "optdigits")
    max_steps: int | None = None
    scaling_depths: tuple[int, ...] = (4, 8, 12, 14, 16, 20)

    # The CNN
    image_sets: tuple[str, ...] = IMAGE_SETS
    max_images: int | None = None
    channels: tuple[int, int] = (32, 64)
    cnn_epochs: int = 30
    cnn_tuning_images: int | None = None
    cnn_tuning_epochs: int = 30

    # The transformer
    transformer_sizes: str | None = None


# The budget of the committed results.
STANDARD = Budget(
    seeds=3,
    rounds=10,
    # Over the full ranges, most of ten rounds would go to models that learn nothing, or whose
    # routing is hard from the start.
    min_learning_rate=1e-3,
    min_gamma=0.1,
    max_rows=10_000,
    validation_rows=200,
    max_epochs=50,
    compactness_trees=(1, 3, 10, 30, 100, 500),
    sparse_datasets=("heart_c", "crx"),
    timing_depths=(2, 6, 10),
    timing_extra_depths=(12,),
    # On a CPU, the first is slower than logistic routing, and the second than dense gradients.
    timing_other_methods=(),
    timing_seeds=2,
    variant_seeds=2,
    scaling_depths=(4, 8, 12, 16),
    catboost_rows=5000,
    timed_fit_stride=2,
    image_sets=("mnist", "fashion-mnist"),
    channels=(8, 16),
    cnn_epochs=10,
    cnn_tuning_images=15_000,
    cnn_tuning_epochs=5,
)

# Only enough to show that everything runs.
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
    timing_other_methods=Budget.timing_other_methods,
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
    transformer_sizes="smoke",
)

BUDGETS = {"smoke": SMOKE, "standard": STANDARD, "paper": Budget()}
