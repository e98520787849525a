"""The CNN of `cnn_head` under a large dense head and under a TEL head, each chosen for accuracy.

A head chosen so may be over-confident. Dividing its logits by one number, the temperature, takes that part out of
its loss and changes no prediction.
"""

from functools import partial

import numpy as np
from optuna.distributions import FloatDistribution as Float
from optuna.distributions import IntDistribution as Int
from scipy.optimize import minimize_scalar
from torch import Tensor

from tel_triton.datasets import Examples

from . import cnn_head, data
from .budgets import Budget
from .cnn_head import fit, fit_and_score, scores, tune_head
from .run import Results, Row, Run
from .training import count_parameters, outputs
from .tuning import Space

HEADS = ("dense_large", "tel")
CALIBRATION_SHARE = 0.1  # of the training images, which fit the temperature and not the network
BINS = 15


def space(head: str, budget: Budget) -> Space:
    if head == "tel":
        return cnn_head.space("tel", budget, 0)
    rate = Float(
        budget.min_learning_rate / 5, 0.01, log=True
    )  # a stack of wide layers needs a lower one
    large = {"layers": Int(2, 5), "width": Int(512, 1024, log=True), "learning_rate": rate}
    return cnn_head.space("dense", budget, 0) | large


def calibration_error(logits: Tensor, y: np.ndarray) -> float:
    """The mean gap between confidence and accuracy, over rows binned by their confidence."""
    confidence, predicted = (part.numpy() for part in logits.double().softmax(1).max(1))
    gaps, _ = np.histogram(confidence, BINS, (0, 1), weights=confidence - (predicted == y))
    return float(np.abs(gaps).sum() / len(y))


def best_temperature(logits: Tensor, y: np.ndarray) -> float:
    def loss(log_temperature: float) -> float:
        return scores(logits.double() / np.exp(log_temperature), y)["loss"]

    return float(np.exp(minimize_scalar(loss, bounds=(-3, 3)).x))


def validate(run: Run, fitting: Examples, validation: Examples, epochs: int, settings: Row) -> Row:
    scored = fit_and_score(run, fitting, validation, epochs, settings)
    return scored | {"score": scored["accuracy"]}


def fit_and_test(run: Run, dataset: str, settings: Row, seed: int) -> Row:
    training, test = data.images(dataset, run.budget.max_images)
    fitting, held_out = training.divide(seed, held_out=CALIBRATION_SHARE)
    model = fit(run, fitting, run.budget.cnn_epochs, settings)
    temperature = best_temperature(outputs(model, held_out.x).cpu(), held_out.y)
    logits = outputs(model, test.x).cpu()
    return scores(logits, test.y) | {
        "calibration_error": calibration_error(logits, test.y),
        "temperature": temperature,
        "scaled_loss": scores(logits / temperature, test.y)["loss"],
        "scaled_calibration_error": calibration_error(logits / temperature, test.y),
        "parameters": count_parameters(model),
    }


def task(run: Run, dataset: str, head: str) -> Results:
    best, labels = tune_head(run, dataset, head, space(head, run.budget), validate)
    for seed in range(run.budget.seeds):
        row = run.once(
            partial(fit_and_test, run, dataset, best["settings"], seed), seed=seed, **labels
        )
        yield row | {"validation_accuracy": best["score"]} | best["cost"]


def measure(run: Run) -> Results:
    return run.each(task, run.budget.image_sets, HEADS)
