"""Everything that works in chunks of rows gives the same result on many chunks as on one."""

import numpy as np
import pytest
from scipy import sparse
from table_cases import WINE_X, WINE_Y

from tel_triton.interpret import census, feature_importances
from tel_triton.sklearn import TELClassifier


def fit():
    # The rows are sorted by class and their weights rise, so no two chunks are alike.
    weight = 1 + np.arange(len(WINE_Y)) / 50
    return TELClassifier(4, 2, max_steps=40, learning_rate=0.03).fit(WINE_X, WINE_Y, weight)


@pytest.mark.parametrize(
    "compute",
    [
        lambda model: model.predict_proba(sparse.csr_array(np.tile(WINE_X, (2, 1)))),
        lambda _: TELClassifier(2, 7, max_steps=5).fit(WINE_X, WINE_Y).predict_proba(WINE_X),
        lambda model: feature_importances(model, WINE_X),
        lambda model: model.export_text(WINE_X, WINE_Y),
        lambda model: model.prune(WINE_X, WINE_Y).decision_function(WINE_X),
        lambda _: fit().feature_importances_,
        lambda _: fit().export_text(),
    ],
)
def test_the_chunk_size_does_not_change_the_result(compute, monkeypatch):
    model = fit()
    in_one_chunk = compute(model)
    monkeypatch.setattr(census, "CHUNK_ELEMENTS", 25 * model.layer_.in_features)
    in_many_chunks = compute(model)
    if isinstance(in_one_chunk, str):
        assert in_many_chunks == in_one_chunk
    else:
        assert in_many_chunks == pytest.approx(in_one_chunk, rel=1e-9)
