"""A user's file gives the clean file's table, or an error that names the cause."""

import gzip
from unicodedata import normalize

import numpy as np
import pandas as pd
import pytest

from tel_triton.bench.cli.errors import CommandError
from tel_triton.bench.user_data import values
from tel_triton.bench.user_data.encoding import encode
from tel_triton.bench.user_data.table import load_table
from tel_triton.datasets import Examples

CLEAN = pd.DataFrame(
    {
        "age": np.arange(24) * 1.25 + 20,
        "city": ["Köln", "Kyiv", None] * 8,
        "outcome": ["ill", "well"] * 12,
    }
)
TEXT = CLEAN.to_csv(index=False, lineterminator="\n")


@pytest.fixture
def load(tmp_path):
    def load(contents, target="outcome", name="table.csv", **options):
        if isinstance(contents, pd.DataFrame):
            contents = contents.to_csv(index=False)
        file = tmp_path / name
        file.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return load_table(file, target, **options)

    return load


def test_a_clean_file(load):
    table = load(TEXT)
    x, y = table.examples
    assert x.x0.tolist() == CLEAN.age.tolist()
    assert x.x1.cat.categories.tolist() == ["Kyiv", "Köln"]
    assert x.x1.cat.codes.tolist() == [1, 0, -1] * 8
    assert y.tolist() == [0, 1] * 12
    assert table.class_names == ("ill", "well")


SAVED_OTHERWISE = {
    "windows": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "decimal comma": CLEAN.to_csv(index=False, sep=";", decimal=","),
    "tabs": CLEAN.to_csv(index=False, sep="\t"),
    "index": CLEAN.to_csv(),
    "index saved twice": CLEAN.rename_axis("Unnamed: 0").reset_index().to_csv(),
    "reset index": CLEAN.reset_index(),
    "markdown": TEXT.replace("\n", "\n:---,---,---:\n", 1).replace(",", " | "),
    "title": "Patients\n\n" + TEXT + ",,\n\n",
    "spaces and empty column": TEXT.replace(",", ", ").replace("\n", ",\n"),
    "case": TEXT.replace("outcome", "OUTCOME").replace("well", "Well", 1),
    "accents": normalize("NFD", TEXT),
    "order": CLEAN.iloc[:, ::-1],
    "joined": TEXT + "age,city,outcome\n",
    "identifiers": CLEAN.assign(name=[f"patient {letter}" for letter in map(chr, range(97, 121))]),
}


@pytest.mark.parametrize("way", SAVED_OTHERWISE)
def test_the_way_it_is_saved_changes_nothing(load, way):
    assert load(SAVED_OTHERWISE[way]).sha256 == load(TEXT).sha256


def test_compressed_and_parquet_files(load):
    expected = load(TEXT).sha256
    assert load(gzip.compress(TEXT.encode()), name="table.csv.gz").sha256 == expected
    pytest.importorskip("pyarrow")
    assert load(CLEAN.to_parquet(), name="table.parquet").sha256 == expected
    with_named_index = CLEAN.set_index(["age", "outcome"])
    assert load(with_named_index.to_parquet(), name="table.pq").sha256 == expected


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ("", "is not a table"),
        ("age,outcome\n", "no rows"),
        (TEXT.encode("cp1252"), "not UTF-8"),
        (TEXT.encode("utf-16"), "not UTF-8"),
        (TEXT.replace("outcome", "outcomes"), "did you mean 'outcomes'"),
        (TEXT.partition("\n")[2], "needs a header"),
        (TEXT.replace("age", "city"), "several columns named 'city'"),
        (TEXT + "31.5,Ky", "row 26 .* fewer cells"),
        (TEXT + "31,5,Kyiv,ill\n", "line 26"),
        (TEXT + '31.5,"Kyiv,ill\n', "quote"),
        (TEXT + "Total,,24\n", "row 26 .* totals"),
        (TEXT + "34.4,Average,ill\n", "row 26 .* totals"),
        (TEXT.replace("ill", "2.4").replace("well", "1.2") + ",,43.1\n", "row 26 .* total of"),
        ("who,where,what\n" + TEXT, "'outcome' in row 2, but row 1 is as wide"),
        (TEXT + "31.5,Kyiv,\n", "missing .* row 26"),
        (TEXT + "31.5,Kyiv,NA\n", "missing .* row 26"),
        (TEXT + "31.5,Kyiv,ill.\n", "both 'ill' and 'ill.'"),
        (TEXT + "about 30,Kyiv,ill\n", "'age' .* 'about 30'"),
        (TEXT.replace("well", "ill"), "nothing to learn"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_an_error_names_the_cause(load, contents, cause):
    with pytest.raises(CommandError, match=cause):
        load(contents)


def test_other_columns_of_whole_numbers_are_kept(load, capsys):
    table = load(CLEAN.assign(index=[3, 1] * 12, step=range(1, 25)))
    assert table.describe().endswith(
        "3 columns of numbers and 1 of labels; the target 'outcome' holds 2 classes: 'ill', 'well'"
    )
    (warning,) = capsys.readouterr().err.splitlines()
    assert "'step' counts the rows" in warning


@pytest.mark.parametrize(
    ("texts", "is_plain"),
    [
        (["0.1", "", "-12", "1.250", "2.5e-07", "0.30000000000000004"], True),
        (["1.250", "900"], False),
        (["3.1", "3.10"], False),
        (["1.5", "007"], False),
        (["1.5", "1e400"], False),
        (["1.5", "n/a"], False),
    ],
)
def test_only_floats_with_one_reading_skip_the_estimators_rules(texts, is_plain):
    cells = pd.Series(texts, name="size")
    floats = values._plain_floats(cells)
    assert (floats is not None) == is_plain
    if is_plain:
        expected = values._as_the_estimators_do(cells, decimal=None)
        pd.testing.assert_series_equal(floats, expected, check_exact=True)


def test_labels_that_look_like_one_number_stay_apart(load):
    table = load(CLEAN.assign(city=["3.1", "3.10", "3.9"] * 8), target="city")
    assert table.class_names == ("3.1", "3.10", "3.9")


def test_a_point_in_doubt_needs_the_decimal_mark(load):
    frame = CLEAN.assign(age=["58.550", "900"] * 12)
    with pytest.raises(CommandError, match=r"58\.550.*--decimal"):
        load(frame)
    assert load(frame, decimal=".").examples.x.x0[0] == 58.55
    assert load(frame, decimal=",").examples.x.x0[0] == 58550

    all_with_points = CLEAN.assign(age=["58.550", "1.900"] * 12)
    assert load(all_with_points, decimal=",").examples.x.x0[0] == 58550


def test_numbers_are_classes_if_they_are_few_and_whole(load):
    grades = CLEAN.assign(outcome=[10, 2, -1] * 8)
    assert load(grades).class_names == ("-1", "2", "10")
    assert load(grades, task="regression").examples.y.tolist() == [10, 2, -1] * 8
    assert load(TEXT, target="age").examples.y.tolist() == CLEAN.age.tolist()
    with pytest.raises(CommandError, match="holds labels"):
        load(TEXT, task="regression")


def test_test_rows_reach_no_encoding():
    rng = np.random.default_rng(0)
    # So many categories are target-encoded.
    x = pd.DataFrame({"x0": rng.normal(size=3000), "x1": rng.integers(400, size=3000)})
    x["x1"] = x.x1.astype(str).astype("category")
    training, test = Examples(x, rng.integers(2, size=3000)).divide(seed=0)
    other_test = Examples(test.x.assign(x0=test.x.x0 + 100), 1 - test.y)

    encoded, encoded_test = encode(training, test)
    again, other_encoded_test = encode(training, other_test)
    np.testing.assert_array_equal(encoded.x, again.x)
    np.testing.assert_array_equal(encoded_test.x[:, 1:], other_encoded_test.x[:, 1:])
    # The targets are noise, so only a row's own target could correlate with its encoding.
    assert abs(np.corrcoef(encoded.x[:, -1], training.y)[0, 1]) < 0.1
