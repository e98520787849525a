"""A column as people save or type it gives the result of a clean one, or an error that names it."""

import datetime as dt
import io
from contextlib import nullcontext
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeRegressor

from tel_triton import TreeEnsemble, interpret
from tel_triton.sklearn import TELClassifier, TELRegressor

pl = pytest.importorskip("polars")

pytestmark = pytest.mark.filterwarnings("error")
QUICK = {"num_trees": 2, "depth": 2, "max_steps": 40, "learning_rate": 0.03}
RNG = np.random.default_rng(0)
CENTS = RNG.integers(-(10**5), 10**6, 300)
AMOUNT, NOISE, KIND = CENTS / 100, RNG.random(300), RNG.choice(["a", "b", "c"], 300)
Y = (AMOUNT > 4000) ^ (KIND == "a")


def table(amount=AMOUNT, kind=KIND):
    return pd.DataFrame({"amount": amount, "kind": kind, "noise": NOISE})


def outputs(X):
    return TELClassifier(**QUICK).fit(X, Y).decision_function(X)


def european(text):
    return text.translate(str.maketrans(",.", ".,"))


@pytest.mark.parametrize(
    "spell",
    [
        str,
        lambda v: f" {v} ",
        lambda v: f"{v:,.2f}",
        lambda v: f"{v:.6e}",
        lambda v: f"${v:,.2f}",
        lambda v: f"(${-v:,.2f})" if v < 0 else f"${v:,.2f}",
        lambda v: f"${v}" if v > 5000 else str(v),
        lambda v: f"{v}%",
        lambda v: f"{v} kg".replace("-", "−"),
        lambda v: european(f"{v:,.2f} €"),
        lambda v: european(str(v)),
        lambda v: f"{v:,.2f}".replace(",", "\N{NO-BREAK SPACE}"),
        lambda v: Decimal(str(v)),
        lambda v: v if v > 5000 else str(v),
    ],
)
def test_numbers_in_any_spelling_are_numbers(spell):
    np.testing.assert_array_equal(
        outputs(table([spell(v) for v in AMOUNT.tolist()])), outputs(table())
    )


@pytest.mark.parametrize("mark", ["?", "-", " ", "n.a.", "#DIV/0!", "Unknown", "\\N"])
@pytest.mark.parametrize("dtype", [None, "category"])
def test_a_mark_among_whole_numbers_is_a_gap(mark, dtype):
    text = table([mark, *CENTS[1:]]).to_csv(index=False)
    typed = pd.read_csv(io.StringIO(text), dtype={"amount": dtype} if dtype else None).assign(
        noise=NOISE
    )
    np.testing.assert_array_equal(outputs(typed), outputs(table([np.nan, *CENTS[1:]])))


@pytest.mark.parametrize(
    "values",
    [
        ["<0.1", *map(str, AMOUNT[1:])],
        ["refused", *map(str, CENTS[1:])],
        [f"{v:,}" for v in CENTS % 10**5],  # 12,345 is also twelve and a bit
        [european(f"{v:,} €") for v in CENTS % 10**4],  # 1.234 € would sort below 900 €
        [f"{v % 1000} {'kg' if v % 2 else 'lb'}" for v in CENTS],
        [f"{v % 7} ft {v % 120 / 10} in" for v in CENTS],
        [f"USD {v}" for v in CENTS],
        [f"Rs {abs(v)}" for v in CENTS],
        [f"{v % 24}:{v % 59:02}" for v in CENTS],
        [
            f"{v % 12 + 1}/{v % 11 + 1}/{1990 + v % 31}" for v in CENTS
        ],  # the day or the month may come first
        pd.to_datetime(CENTS % 9000, unit="D").strftime("%d-%m-%y"),
    ],
)
def test_quantities_in_doubt_are_refused_by_name(values):
    with pytest.raises(ValueError, match="column 'amount' holds"):
        outputs(table(values))


@pytest.mark.parametrize(
    "spell", ["{} years old".format, lambda v: f"{v % 12 + 1}/{v // 12 + 1}/24"]
)
def test_quantities_that_repeat_become_categories_with_a_warning(spell):
    with pytest.warns(UserWarning, match="'amount' holds quantities.*no order"):
        outputs(table([spell(v) for v in CENTS % 40]))


def test_a_column_of_only_new_values_is_named():
    model = TELClassifier(**QUICK).fit(table(), Y)
    with pytest.warns(UserWarning, match="'kind'.*no value that fit saw"):
        model.predict(table(kind=np.char.add("kind ", KIND)))


@pytest.mark.parametrize("levels", [[7, 12, "x"], [False, True, "maybe"]])
def test_a_value_and_its_text_are_one_category(levels):
    values = [levels["abc".index(kind)] for kind in KIND]
    mixed = [*values[:150], *map(str, values[150:])]
    np.testing.assert_array_equal(
        outputs(table(kind=mixed)), outputs(table(kind=list(map(str, values))))
    )


@pytest.mark.parametrize(
    "spell",
    [
        "patient {}".format,
        "{:08}".format,
        "A-{}".format,
        "555-{:04}".format,
        lambda i: f"{i * 7919**5 % 16**12:x}",
    ],
)
def test_identifiers_are_left_out_with_a_warning(spell):
    X = table().assign(record=[spell(i) for i in range(300)])
    with pytest.warns(UserWarning, match="'record'.*left out"):
        model = TELClassifier(**QUICK).fit(X, Y, np.full(300, 500))
    assert model.feature_importances_[3] == 0


@pytest.mark.parametrize("share", [0.6, 0.1, 0.98])
def test_having_a_code_at_all_can_decide(share):
    has_code = np.random.default_rng(0).random(1000) > share
    X = pd.DataFrame({"code": np.where(has_code, [f"C{i}" for i in range(1000)], "none")})
    with pytest.warns(UserWarning, match="'code'") if share < 0.5 else nullcontext():
        model = TELClassifier(**QUICK).fit(X[:500], has_code[:500])
    assert roc_auc_score(has_code[500:], model.decision_function(X[500:])) == 1


def test_spaces_and_a_change_of_case_or_type_keep_a_category():
    padded = [kind + " " * (i % 3) for i, kind in enumerate(KIND)]
    np.testing.assert_array_equal(outputs(table(kind=padded)), outputs(table()))
    codes = pd.Series(KIND).map({"a": "007", "b": "12", "c": "Other"})
    model, rows = TELClassifier(**QUICK).fit(table(kind=codes), Y), KIND != "c"
    expected = model.decision_function(table(kind=codes))
    np.testing.assert_array_equal(model.decision_function(table(kind=codes.str.upper())), expected)
    np.testing.assert_array_equal(
        model.decision_function(table(kind=codes)[rows].astype({"kind": int})), expected[rows]
    )


def test_dates_are_years_in_any_container():
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(300) * 5, unit="D")
    X, y = pd.DataFrame({"seen": days}), days > "2022-07-01"
    model = TELClassifier(1, 1, max_steps=40).fit(X, y)
    assert model.score(X, y) > 0.98
    assert model.export_text().startswith("seen ≤ 2022.")
    zoned = days.tz_localize("UTC").tz_convert("Asia/Tokyo")
    for same in (days.date, days.strftime("%Y-%m-%d"), zoned, zoned.astype(str), days.as_unit("s")):
        np.testing.assert_array_equal(
            model.decision_function(pd.DataFrame({"seen": same})), model.decision_function(X)
        )
    with pytest.raises(ValueError, match="'seen' held dates"):
        model.predict(X.astype("int64"))


@pytest.mark.parametrize(
    "form",
    [
        "%d/%m/%Y",
        "%m/%d/%Y %I:%M %p",
        "%d.%m.%Y %H:%M",
        "%Y/%m/%d",
        "%b %d, %Y",
        "%d %B %Y",
        "%Y-%m",
        "%b %Y",
    ],
)
def test_dates_in_any_notation_that_leaves_no_doubt(form):
    days = pd.to_datetime(CENTS % 9000, unit="D")
    days = days if "%d" in form else days.to_period("M").to_timestamp()
    model = TELClassifier(**QUICK).fit(table(days.strftime(form)), Y)
    np.testing.assert_array_equal(
        model.decision_function(table(days.strftime(form))), outputs(table(days))
    )


def test_a_word_in_several_spellings_is_one_category():
    towns = pd.Series(KIND).map({"a": "Zürich", "b": "São Paulo", "c": "no"})
    typed = towns.copy()
    typed[::5], typed[1::7] = (
        towns[::5].str.upper(),
        towns[1::7].str.normalize("NFD").str.replace(" ", "  "),
    )
    np.testing.assert_array_equal(outputs(table(kind=typed)), outputs(table(kind=towns)))
    codes = pd.Series(KIND).map({"a": "A", "b": "a", "c": "b"})
    np.testing.assert_array_equal(outputs(table(kind=codes)), outputs(table()))


def test_another_unit_is_refused():
    model = TELClassifier(**QUICK).fit(table([f"{v} kg" for v in AMOUNT]), Y)
    np.testing.assert_array_equal(model.decision_function(table()), outputs(table()))
    with pytest.raises(ValueError, match="'amount' held numbers in kg"):
        model.predict(table([f"{v} lb" for v in AMOUNT]))


def arrow_table():
    def gappy(values, kind=None):
        return pa.array([None, *list(values)[1:]], kind)

    return pa.table(
        {
            "amount": gappy((Decimal(int(c)) / 100 for c in CENTS), pa.decimal128(9, 2)),
            "kind": gappy(KIND.tolist()).dictionary_encode(),
            "text": gappy(KIND[::-1].tolist(), pa.large_string()),
            "count": gappy((CENTS % 100).tolist(), pa.int16()),
            "flag": gappy((NOISE > 0.5).tolist()),
            "day": gappy(dt.date(2020, 1, 1) + dt.timedelta(int(c % 900)) for c in CENTS),
            "stay": gappy(dt.timedelta(minutes=int(c % 700)) for c in CENTS),
            "hour": gappy(dt.time(c % 24, c % 59) for c in CENTS),
            "empty": pa.nulls(300),
        }
    )


@pytest.mark.parametrize(
    "convert", [lambda t: t, pl.from_arrow, lambda t: t.to_pandas(types_mapper=pd.ArrowDtype)]
)
def test_every_library_gives_one_model_with_names(convert):
    plain, X = arrow_table().to_pandas(), convert(arrow_table())
    expected, model = (TELClassifier(**QUICK).fit(rows, pl.Series(Y)) for rows in (plain, X))
    np.testing.assert_array_equal(model.decision_function(X), expected.decision_function(plain))
    assert model.export_text() == expected.export_text()
    assert set(np.argsort(model.feature_importances_)[-2:]) == {0, 1}
    row = plain.iloc[5]
    for form in (
        X[5:6],
        row[::-1],
        row[::-1].to_dict(),
        next(plain.iloc[5:, ::-1].itertuples(index=False)),
    ):
        assert model.explain(form).output == pytest.approx(model.decision_function(X)[5])
    for method in (model.predict, model.explain, model.export_text, model.prune):
        with pytest.raises(ValueError, match="'empty' in the place of 'amount'"):
            method(convert(arrow_table().select(range(8, -1, -1)))[:1])


@pytest.mark.parametrize(
    "convert",
    [
        pl.from_pandas,
        pa.table,
        pa.RecordBatch.from_pandas,
        lambda X: X.to_records(index=False),
        lambda X: X.to_dict("records"),
        lambda X: list(X.itertuples(index=False)),
        lambda X: [row for _, row in X.iterrows()],
    ],
)
def test_names_survive_any_container(convert):
    X = table().drop(columns="kind")
    model = TELClassifier(1, 1, max_steps=20).fit(convert(X), AMOUNT > 4000)
    assert model.export_text().startswith("amount")
    with pytest.raises(ValueError, match="'noise' in the place of 'amount'"):
        model.predict(convert(X[["noise", "amount"]]))


def test_targets_in_another_order_are_refused():
    X, y = table(), table()[["amount", "noise"]]
    with pytest.raises(ValueError, match="y_val must have the columns"):
        TELRegressor().fit(X, y, X_val=X, y_val=y[["noise", "amount"]])


def test_a_row_with_numbers_for_names_is_read_by_them():
    X = pd.DataFrame(np.column_stack([AMOUNT, NOISE]))
    model = TELClassifier(**QUICK).fit(X, Y)
    assert model.explain(X.iloc[3][::-1]).output == pytest.approx(model.decision_function(X)[3])


def test_a_bare_layer_reads_any_frame_by_name():
    layer, X = TreeEnsemble(2, 1, 1, 2), pl.DataFrame({"amount": AMOUNT / 1e4, "noise": NOISE})
    why = interpret.explain(layer, X[:1], X)
    assert set(why.contributions) == {"amount", "noise"}
    assert interpret.explain(layer, X[:1, ::-1], X).output == why.output
    with pytest.raises(ValueError, match="noisy"):
        interpret.explain(layer, pd.Series({"noisy": 0.5, "amount": 1.0}), X)


def test_sparse_rows_fit_as_dense_ones():
    X = OneHotEncoder().fit_transform(np.column_stack([KIND, AMOUNT > 4000]))
    for same in (
        X,
        sparse.coo_array(X),
        pd.DataFrame(X.toarray()).astype(pd.SparseDtype(float, 0)),
    ):
        np.testing.assert_array_equal(outputs(same), outputs(X.toarray()))
    with pytest.raises(ValueError, match="made dense"):
        TELClassifier().fit(sparse.eye(10**5), np.arange(10**5) % 2)


@pytest.mark.parametrize(
    "convert", [lambda values: values, list, lambda values: list(values[:, None])]
)
@pytest.mark.parametrize("name", ["y", "sample_weight", "groups", "y_val"])
def test_a_masked_value_is_never_read(name, convert):
    arguments = {"y": AMOUNT, name: convert(np.ma.masked_greater(NOISE, 0.9))}
    arguments |= {"X_val": table()} if name == "y_val" else {}
    with pytest.raises(ValueError, match=f"{name} contains NaN"):
        TELRegressor().fit(table(), **arguments)


def test_masked_rows_in_a_list_keep_their_gaps():
    x = np.ma.masked_greater(np.column_stack([AMOUNT, NOISE]), 8000)
    np.testing.assert_array_equal(outputs(list(x)), outputs(x.filled(np.nan)))


@pytest.mark.parametrize("label", ["yes ", "", "?", "#N/A", "nan"])
def test_a_mistyped_label_is_not_a_class(label):
    with pytest.raises(ValueError, match=f"label {label!r}"):
        TELClassifier().fit(table(), [label, *np.where(Y, "yes", "no")[1:]])


def test_labels_may_differ_in_case_only_if_they_are_codes():
    with pytest.raises(ValueError, match=r"'yes'.*case"):
        TELClassifier().fit(table(), ["Yes", *np.where(Y, "yes", "no")[1:]])
    assert TELClassifier(**QUICK).fit(table(), np.where(Y, "A", "a")).classes_.tolist() == [
        "A",
        "a",
    ]


def test_targets_that_are_objects():
    np.testing.assert_array_equal(
        TELClassifier(**QUICK).fit(table(), Y.astype(object)).decision_function(table()),
        outputs(table()),
    )
    with pytest.raises(ValueError, match="several types"):
        TELClassifier().fit(table(), np.array([1, "1", 0] * 100, object))
    with pytest.raises(ValueError, match="y must hold numbers, got '-'"):
        TELRegressor().fit(table(), ["-", *map(str, AMOUNT[1:])])


def test_measurements_keep_their_order_in_a_categorical_dtype():
    rounded = (AMOUNT / 1000).round(1)
    np.testing.assert_array_equal(outputs(table(pd.Categorical(rounded))), outputs(table(rounded)))


def test_a_lazy_frame_is_refused():
    with pytest.raises(TypeError, match="collect it"):
        outputs(pl.LazyFrame({"amount": AMOUNT}))


@pytest.mark.parametrize("num_trees", [1, 8])
@pytest.mark.parametrize(
    "case", ["code in 6%", "code in 70%", "two codes", "among the wild", "long tail", "two units"]
)
def test_wild_values_do_not_hide_the_signal(case, num_trees):
    rng = np.random.default_rng(0)
    z, draw = rng.normal(size=2000), rng.random(2000)
    x, y = {
        "code in 6%": (np.where(draw < 0.06, -9999, z), (z > 0.3) & (draw >= 0.06)),
        "code in 70%": (np.where(draw < 0.7, -9999, z), (z > 0.3) & (draw >= 0.7)),
        "two codes": (
            np.select([draw < 0.1, draw > 0.9], [-999, 1e9], z),
            (z > 0) & (abs(draw - 0.5) <= 0.4),
        ),
        "among the wild": (np.where(draw < 0.04, 1e6 + 1e5 * z, z), (draw < 0.04) & (z > 0)),
        "long tail": (np.exp(5 * z), z > 1.9),
        "two units": (np.where(draw < 0.5, 1e3, 1) * (10 + z), z > 0),
    }[case]
    x, y = np.column_stack([x, rng.random(2000)]), y + 0.03 * rng.normal(size=2000)
    models = (
        TELRegressor(num_trees, 3, max_steps=800),
        DecisionTreeRegressor(max_depth=3, random_state=0),
    )
    ours, cart = (model.fit(x[:1000], y[:1000]).score(x[1000:], y[1000:]) for model in models)
    assert ours > cart - 0.1
