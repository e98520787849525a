"""A table with awkward names, units and missing values, and four kinds of model of it."""

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

from tel_triton.sklearn import TELClassifier, TELRegressor


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


@pytest.fixture(scope="session")
def table_and_risk():
    rng = np.random.default_rng(0)
    rows = 500
    table = pd.DataFrame(
        {
            "born": rng.normal(1960, 12, rows),
            # Matplotlib would read the text between two dollar signs as mathematics.
            "dose $ per $": rng.lognormal(-6, 0.5, rows),
            "smoker": rng.choice(["never", "former", "current"], rows),
            "noise": rng.random(rows),
        }
    )
    smoking_risk = np.where(table.smoker == "current", 2, 0)
    risk = (1960 - table.born) / 8 + 400 * table["dose $ per $"] + smoking_risk
    table = table.mask(rng.random(table.shape) < 0.1)
    return table, risk + rng.normal(0, 0.5, rows)


@pytest.fixture(scope="session")
def patients(table_and_risk):
    table, _ = table_and_risk
    return table


@pytest.fixture(scope="session", params=["tree", "classes", "regressor", "two targets"])
def model(request, table_and_risk):
    """An estimator fitted to `patients`."""
    table, risk = table_and_risk
    cases = {
        "tree": (TELClassifier(1, 3), np.where(risk > 2, "ill", "well")),
        "classes": (TELClassifier(16, 2), np.digitize(risk, [-1, 0.5, 1.5, 2.5, 4])),
        "regressor": (TELRegressor(3, 3), 100 + 10 * risk),
        "two targets": (TELRegressor(1, 2), np.column_stack([risk, risk**2])),
    }
    estimator, y = cases[request.param]
    return estimator.set_params(max_steps=80, learning_rate=0.02).fit(table, y)
