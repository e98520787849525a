"""Whatever works in chunks gives the same on many chunks of unlike rows as on one."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import load_wine

from tel_triton.interpret import census, feature_importances
from tel_triton.sklearn import TELClassifier, base, prediction

X, Y = load_wine(return_X_y=True)  # sorted by class, so no two chunks are alike


def fit():
    return TELClassifier(4, 2, max_steps=40, learning_rate=0.03).fit(
        X, Y, 1 + np.arange(len(Y)) / 50
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.predict_proba(sparse.csr_array(np.tile(X, (2, 1)))),
        lambda _: TELClassifier(2, 7, max_steps=5).fit(X, Y).predict_proba(X),
        lambda model: feature_importances(model, X),
        lambda model: model.export_text(X, Y),
        lambda model: model.prune(X, Y).decision_function(X),
        lambda _: fit().feature_importances_,
        lambda _: fit().export_text(),
    ],
)
def test_chunks_do_not_show(call, monkeypatch):
    model = fit()
    whole = call(model)
    for module in (base, census, prediction):
        monkeypatch.setattr(module, "CHUNK_ELEMENTS", 25 * model.layer_.in_features)
    assert call(model) == (whole if isinstance(whole, str) else pytest.approx(whole, rel=1e-9))
