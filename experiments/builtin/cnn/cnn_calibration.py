"""How much of a TEL head's lead over a large dense head is only the dense head's over-confidence?

Dividing the logits by one number, the *temperature*, removes the over-confidence from the loss,
and changes no prediction.

Protocol: tune each head once for validation accuracy. From each seed, train it on 90% of the
training images, and fit the temperature to the rest.

Columns, with a line for each image set, head and seed, beside the chosen settings:
    loss, accuracy, calibration_error: On the test images.
    temperature: The fitted one.
    scaled_loss, scaled_calibration_error: On the test images, at that temperature.
    parameters: Of the whole network.
    validation_accuracy: Of the search's best round.
    tuning_rows, tuning_epochs, rounds, tuning_cpu_seconds: The size and cost of the search.
"""

from functools import partial

import numpy as np
from optuna.distributions import FloatDistribution as Float
from optuna.distributions import IntDistribution as Int
from scipy.optimize import minimize_scalar
from torch import Tensor

from experiments import data
from experiments.budgets import Budget
from experiments.run import Results, Row, Run
from experiments.training import count_parameters, outputs
from experiments.tuning import Space
from tel_triton.datasets import Examples

from .network import fit, scores
from .search import fit_and_score, head_space, tune_head

HEADS = ("dense_large", "tel")
CALIBRATION_SHARE = 0.1
CONFIDENCE_BINS = 15
LOG_TEMPERATURE_BOUNDS = (-3, 3)


def measure(run: Run) -> Results:
    """Run a task for each image set and head."""
    return run.each(task, run.budget.image_sets, HEADS)


def task(run: Run, dataset: str, head: str) -> Results:
    """Tune one head, and then train, calibrate and test it from each seed."""
    tuned = tune_head(run, dataset, head, _space(head, run.budget), _validate_by_accuracy)
    for seed in range(run.budget.seeds):
        trial = partial(_fit_and_test, run, dataset, tuned.best["settings"], seed)
        row = run.once(trial, seed=seed, **tuned.labels)
        yield row | {"validation_accuracy": tuned.best["score"]} | tuned.cost


def calibration_error(logits: Tensor, y: np.ndarray) -> float:
    """The mean distance between confidence and accuracy, over rows binned by their confidence.

    Args:
        logits: [rows, classes], on the CPU.
        y: The labels, [rows].
    """
    top = logits.double().softmax(dim=1).max(dim=1)
    confidence = top.values.numpy()
    correctness = (top.indices.numpy() == y).astype(float)
    excess_by_bin, _ = np.histogram(
        confidence, bins=CONFIDENCE_BINS, range=(0, 1), weights=confidence - correctness
    )
    return float(np.abs(excess_by_bin).sum() / len(y))


def best_temperature(logits: Tensor, y: np.ndarray) -> float:
    """The divisor of logits [rows, classes] that gives the lowest loss on the labels y [rows]."""

    def loss(log_temperature: float) -> float:
        return scores(logits.double() / np.exp(log_temperature), y)["loss"]

    optimum = minimize_scalar(loss, bounds=LOG_TEMPERATURE_BOUNDS)
    return float(np.exp(optimum.x))


def _space(head: str, budget: Budget) -> Space:
    if head == "tel":
        return head_space("tel", budget)
    return head_space("dense", budget) | {
        "layers": Int(2, 5),
        "width": Int(512, 1024, log=True),
        # A stack of wide layers needs a lower learning rate.
        "learning_rate": Float(budget.min_learning_rate / 5, 0.01, log=True),
    }


def _validate_by_accuracy(
    run: Run, fitting: Examples, validation: Examples, epochs: int, settings: Row
) -> Row:
    row = fit_and_score(run, fitting, validation, epochs, settings)
    return row | {"score": row["accuracy"]}


def _fit_and_test(run: Run, dataset: str, settings: Row, seed: int) -> Row:
    training, test = data.images(dataset, run.budget.max_images)
    fitting, calibration = training.divide(seed, held_out=CALIBRATION_SHARE)
    model = fit(run, fitting, run.budget.cnn_epochs, settings)
    temperature = best_temperature(outputs(model, calibration.x).cpu(), calibration.y)

    logits = outputs(model, test.x).cpu()
    scaled_logits = logits / temperature
    return scores(logits, test.y) | {
        "calibration_error": calibration_error(logits, test.y),
        "temperature": temperature,
        "scaled_loss": scores(scaled_logits, test.y)["loss"],
        "scaled_calibration_error": calibration_error(scaled_logits, test.y),
        "parameters": count_parameters(model),
    }
