"""Tables as they come: gaps, categories, pandas' dtypes and mistakes."""

import numpy as np
import pandas as pd
import pytest
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

from tel_triton.sklearn import TELClassifier, TELRegressor

pytestmark = pytest.mark.filterwarnings("error", "ignore:most values of column '(record|x4)'")
# On the CPU, because a GPU rounds anew each run.
QUICK = {"num_trees": 4, "depth": 2, "max_steps": 60, "learning_rate": 0.03, "device": "cpu"}


@pytest.fixture(scope="module")
def patients():
    rng, rows = np.random.default_rng(0), 600
    table = pd.DataFrame(
        {
            "age": pd.array(rng.integers(20, 90, rows), dtype="Int64"),
            "lactate": rng.lognormal(size=rows),
            "smoker": rng.choice(["never", "former", "current"], rows),
            "diabetic": pd.array(rng.random(rows) < 0.3, dtype="boolean"),
            "ward": pd.Categorical(rng.choice([3, 7, 9], rows), categories=[9, 7, 3, 1]),
        }
    )
    risk = (table.age > 60).astype(int) + (table.smoker == "current") + table.diabetic.astype(int)
    table = table.mask(rng.random(table.shape) < 0.03)
    table = table.assign(
        record=[f"patient {i}" for i in range(rows)], site="A", dose=1.0, notes=None
    )
    return table, pd.Series(np.where(risk > 1, "ill", "well"), dtype="category")


@pytest.fixture(scope="module")
def model(patients):
    return TELClassifier(**QUICK).fit(patients[0][:400], patients[1][:400])


def test_a_messy_table_is_learnt(patients, model):
    assert model.score(patients[0][400:], patients[1][400:]) > 0.93
    importance = pd.Series(model.feature_importances_, model.feature_names_in_)
    assert set(importance.nlargest(3).index) == {"age", "smoker", "diabetic"}
    assert not importance[["record", "site", "dose", "notes"]].any()
    assert importance.sum() == pytest.approx(1)


def test_a_prediction_does_not_depend_on_its_batch(patients, model):
    table = patients[0]
    together = model.predict_proba(table)
    for row in np.flatnonzero(table.iloc[:, :5].isna().any(axis=1))[:20]:
        np.testing.assert_array_equal(model.predict_proba(table.iloc[[row]])[0], together[row])
    np.testing.assert_array_equal(model.predict_proba(table[::-3]), together[::-3])


def test_dtypes_may_change_between_fit_and_predict(patients, model):
    table = patients[0]
    expected = model.predict_proba(table)
    plain = table.astype({"age": float, "diabetic": float, "ward": float, "smoker": "category"})
    for same in (plain, table.astype(object), table.convert_dtypes()):
        np.testing.assert_array_equal(model.predict_proba(same), expected)


def test_arrays_and_lists_may_hold_strings(patients):
    table, y = (
        patients[0].drop(columns="ward"),
        patients[1],
    )  # only a frame can mark numbers as categories
    model = TELClassifier(**QUICK).fit(table[:400], y[:400])
    for rows in (table.to_numpy(), table.to_numpy().tolist()):
        unnamed = TELClassifier(**QUICK).fit(rows[:400], y[:400].tolist())
        np.testing.assert_array_equal(unnamed.predict_proba(rows), model.predict_proba(table))


def test_a_masked_value_is_a_gap():
    x = np.ma.masked_greater(np.arange(80).reshape(40, 2), 50)
    model = TELRegressor(**QUICK).fit(x, np.arange(40))
    np.testing.assert_array_equal(model.predict(x), model.predict(x.astype(float).filled(np.nan)))


def test_numbered_columns_keep_their_numbers():
    table = pd.DataFrame({2019: np.arange(40.0), 2020: 1.0})
    model = TELRegressor(1, 1, max_steps=20).fit(table, table[2019])
    assert model.export_text().startswith("x2019 ≤")
    with pytest.raises(ValueError, match="'x2020' in the place of 'x2019'"):
        model.predict(table[[2020, 2019]])
    with pytest.raises(ValueError, match="'x2021' in the place of 'x2020'"):
        model.predict(table.rename(columns={2020: 2021}))
    for row in (table.iloc[39][::-1], {2020: 1.0, 2019: 39.0}):
        assert model.explain(row).output == pytest.approx(model.predict(table)[39])


@pytest.mark.parametrize(
    "levels", [pd.interval_range(0, 2), pd.date_range("2020", periods=2), [1, "many"]]
)
def test_categories_of_any_type_survive_the_loss_of_their_dtype(levels):
    table = pd.DataFrame({"band": pd.Categorical.from_codes([0, 1] * 20, levels), "size": 1.0})
    model = TELRegressor(1, 1, max_steps=20).fit(table, [0, 1] * 20)
    expected = model.predict(table)
    np.testing.assert_array_equal(model.predict(table.astype(object)), expected)
    assert model.explain(table.iloc[1]).output == pytest.approx(expected[1])


def test_what_training_never_saw_counts_as_average():
    table = pd.DataFrame({"kind": ["a", "b", "c"] * 40, "size": np.arange(120.0)})
    model = TELRegressor(**QUICK, encoding="linear").fit(
        table, table["size"] + 50 * (table.kind == "a")
    )
    assert (
        not model.encode(pd.DataFrame({"kind": ["z", None], "size": [np.nan, 59.5]}))
        .abs()
        .gt(1e-12)
        .any()
    )


def test_an_unseen_category_is_not_a_gap():
    table = pd.DataFrame({"kind": ["a", "b", "c", None] * 30})
    model = TELClassifier(**QUICK).fit(table, table.kind.isna())
    assert model.predict(pd.DataFrame({"kind": ["z", None]})).tolist() == [False, True]
    notes = [
        "is a new or rare category" in str(model.explain({"kind": kind}))
        for kind in ("z", "a", None)
    ]
    assert notes == [True, False, False]


@pytest.mark.parametrize("num_trees", [1, 4])
def test_informative_gaps_beat_filling_in_the_mean(num_trees):
    # The gaps hide the high counts, and the mean that would fill them is the commonest low count.
    count = np.tile([1.0, 2.0, 2.0, 3.0, 9.0], 200)
    x = np.column_stack([np.where(count > 3, np.nan, count), np.random.default_rng(0).random(1000)])
    y = count > 3
    routed = TELClassifier(num_trees, 1, max_steps=100)
    filled = make_pipeline(SimpleImputer(), TELClassifier(num_trees, 1, max_steps=100))
    assert routed.fit(x[:500], y[:500]).score(x[500:], y[500:]) == 1
    assert filled.fit(x[:500], y[:500]).score(x[500:], y[500:]) < 0.9


def test_each_split_learns_its_own_way_for_a_gap():
    rng = np.random.default_rng(0)
    group, value, gap = rng.integers(2, size=900), rng.normal(size=900), rng.random(900) < 0.3
    y = 10 * group + np.where(
        gap, group == 1, value > 0
    )  # a gap acts as a high value in one group only
    x = np.column_stack([group, np.where(gap, np.nan, value)])
    model = TELRegressor(1, 2, max_steps=400).fit(x, y)
    rows = [[0, np.nan], [0, -1], [0, 1], [1, np.nan], [1, -1], [1, 1]]
    np.testing.assert_allclose(model.predict(rows), [0, 0, 1, 11, 10, 11], atol=0.1)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda t: t.assign(lactate=np.inf), ValueError, "'lactate' holds an infinite value"),
        (
            lambda t: t.assign(age=pd.Series(-np.inf, t.index, object)),
            ValueError,
            "'age' holds an infinite",
        ),
        (lambda t: t.assign(ward=np.inf), ValueError, "'ward' holds an infinite value"),
        (lambda t: t.rename(columns={"age": "years"}), ValueError, r"(?s)years.*age"),
        (lambda t: t.drop(columns="ward"), ValueError, "ward"),
        (lambda t: t[t.columns[::-1]], ValueError, "'notes' in the place of 'age'"),
        (lambda t: t.assign(age="old"), ValueError, "'age' held numbers"),
        (lambda t: t.assign(smoker=1), ValueError, "'smoker' held values such as 'current'"),
        (lambda t: t.assign(diabetic="yes"), ValueError, "'diabetic' held values such as False"),
        (
            lambda t: t.assign(age=[1, "90+"] * 300),
            ValueError,
            "'age' held numbers in fit, got '90",
        ),
        (lambda t: t[:0], ValueError, "at least one row"),
    ],
)
def test_mistakes_at_prediction_name_their_column(patients, model, change, error, message):
    with pytest.raises(error, match=message):
        model.predict(change(patients[0]))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda t: t.assign(dose=-np.inf), ValueError, "'dose' holds an infinite value"),
        (
            lambda t: np.where(np.eye(600, 3, 2), np.inf, 0),
            ValueError,
            "'x2' holds an infinite value",
        ),
        (lambda t: t.assign(seen=[[1, 2]] * 600), TypeError, "'seen' holds list"),
        (lambda t: t.assign(seen=1j), TypeError, "'seen' holds complex"),
        (lambda t: t.rename(columns={"dose": "age"}), ValueError, "(?s)several columns.*'age'"),
    ],
)
def test_mistakes_at_fitting_name_their_column(patients, change, error, message):
    with pytest.raises(error, match=message):
        TELClassifier(**QUICK).fit(change(patients[0]), patients[1])


@pytest.mark.parametrize(
    "y", [["a", "b", None], ["a", "b", np.nan], pd.array([0, 1, None], dtype="Int64")]
)
def test_a_missing_label_is_refused(y):
    with pytest.raises(ValueError, match="1 of its values are missing"):
        TELClassifier().fit([[0], [1], [2]], y)
