"""What the estimators' benchmarks share: the splits, the score and the results files."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import sklearn
from sklearn.base import is_classifier
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error
from sklearn.model_selection import train_test_split

from tel_triton.bench.environment import default_device, describe
from tel_triton.datasets import PMLB_CLASSIFICATION, load_pmlb

RESULTS = Path(__file__).parent / "results"
Result = dict[str, Any]


def split(dataset: str, seed: int) -> list[np.ndarray]:
    """x_train, x_test, y_train, y_test at 70/30. The defaults were chosen on seeds 100 and 101."""
    x, y = load_pmlb(dataset)
    strata = y if dataset in PMLB_CLASSIFICATION else None
    return train_test_split(x, y, test_size=0.3, stratify=strata, random_state=seed)


def auc(y: np.ndarray, probability: np.ndarray) -> float:
    """The mean over classes of each against the rest."""
    return roc_auc_score(np.eye(probability.shape[1])[y], probability)


def score(model: Any, x: np.ndarray, y: np.ndarray) -> Result:
    if is_classifier(model):
        probability = model.predict_proba(x)
        return {"auc": auc(y, probability), "log_loss": log_loss(y, probability)}
    return {"rmse": root_mean_squared_error(y, model.predict(x))}


def record(name: str, results: Iterable[Result], **versions: str) -> pd.DataFrame:
    environment = describe(default_device()) | {"sklearn": sklearn.__version__} | versions
    rows = []
    for result in results:
        print(result, flush=True)
        rows.append(result)
    table = pd.DataFrame(rows)
    table.assign(**environment).to_csv(RESULTS / f"{name}.csv", index=False, float_format="%.6g")
    return table
