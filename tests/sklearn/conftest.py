"""A table with pandas' dtypes, missing values and useless columns, and a model of it."""

import numpy as np
import pandas as pd
import pytest
from table_cases import SIXTY_STEPS

from tel_triton.sklearn import TELClassifier


@pytest.fixture(scope="session")
def patients():
    """600 rows, and labels that depend on `age`, `smoker` and `diabetic`."""
    rng = np.random.default_rng(0)
    rows = 600
    table = pd.DataFrame(
        {
            "age": pd.array(rng.integers(20, 90, rows), dtype="Int64"),
            "lactate": rng.lognormal(size=rows),
            "smoker": rng.choice(["never", "former", "current"], rows),
            "diabetic": pd.array(rng.random(rows) < 0.3, dtype="boolean"),
            "ward": pd.Categorical(rng.choice([3, 7, 9], rows), categories=[9, 7, 3, 1]),
        }
    )
    risk_factors = [table.age > 60, table.smoker == "current", table.diabetic]
    risk = sum(factor.astype(int) for factor in risk_factors)
    table = table.mask(rng.random(table.shape) < 0.03)
    records = [f"patient {i}" for i in range(rows)]
    table = table.assign(record=records, site="A", dose=1.0, notes=None)
    return table, pd.Series(np.where(risk > 1, "ill", "well"), dtype="category")


@pytest.fixture(scope="session")
def patient_model(patients):
    """A classifier fitted to the first 400 patients."""
    table, y = patients
    return TELClassifier(**SIXTY_STEPS).fit(table[:400], y[:400])
