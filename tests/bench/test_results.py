"""Results files, and tables as Markdown."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from cases import ROOT

from tel_triton.bench import environment, results
from tel_triton.bench.cli.errors import CommandError

CPU = torch.device("cpu")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new folder" / "results.csv"


def test_every_row_ends_in_its_environment_unless_it_brings_its_own(path):
    description = environment.describe(CPU)
    rows = [{"device": "another", "a": 1}, {"a": 2, "b": np.float64(1 / 3)}]
    table = results.write(path, rows, CPU)
    assert list(table) == ["a", "b", *description]
    assert list(table.device) == ["another", description["device"]]
    assert list(table.torch) == [torch.__version__] * 2
    assert table.b[1] == 0.3333333
    assert list(path.parent.iterdir()) == [path]


def test_without_a_key_the_file_is_replaced(path):
    results.write(path, [{"a": 1}], CPU)
    assert list(results.write(path, [{"a": 2}], CPU).a) == [2]


def test_new_rows_replace_those_with_any_of_their_keys(path):
    def write(lines):
        rows = [{"name": name, "gamma": gamma, "ms": ms} for name, gamma, ms in lines]
        return results.write(path, rows, CPU, key=["name", "gamma"])

    write(
        [
            ("a", 1 / 3, 1),
            ("a", 1 / 3, 2),
            ("a", 1, 3),
            ("b", 1 / 3, 4),
            ("b", None, 5),
            ("b", 1, 6),
        ]
    )
    table = write([("a", 1 / 3, 7), ("b", None, 8), ("b", 1.0, 9)])
    assert list(table.ms) == [3, 4, 7, 8, 9]


def test_earlier_rows_keep_their_text_and_their_counts(path):
    first = {
        "name": "None",
        "commit": "001234e5",
        "source_hash": "0012e5",
        "triton": "3.10",
        "bytes": 123456789012,
    }
    results.write(path, [first, first | {"name": "NA", "bytes": None}], CPU)
    later = first | {"name": "b", "dtype": "half"}
    table = results.write(path, [later], CPU, key=["name", "dtype"])
    assert list(table.name) == ["None", "NA", "b"]
    assert table.iloc[0][list(first)].to_dict() == first


def test_a_file_is_not_continued_on_another_device(path):
    results.write(path, [{"a": 1, "device": "H100"}], CPU)
    with pytest.raises(ValueError, match="holds results from H100"):
        results.write(path, [{"a": 1}], CPU, key=["a"])
    assert list(results.read(path).device) == ["H100"]


def test_an_interrupted_or_empty_write_loses_nothing(path, monkeypatch):
    def stop_halfway(table, file, **_):
        file.write_text("a,")
        raise KeyboardInterrupt

    results.write(path, [{"a": 1}], CPU)
    with pytest.raises(ValueError, match="no rows"):
        results.write(path, [], CPU)
    monkeypatch.setattr(pd.DataFrame, "to_csv", stop_halfway)
    with pytest.raises(KeyboardInterrupt):
        results.write(path, [{"a": 2}], CPU)
    assert list(results.read(path).a) == [1]


def test_markdown_rounds_floats_and_keeps_text_in_its_cell():
    table = pd.DataFrame(
        {"name": ["a|b\nc", "d"], "ms": [1234.5, np.nan], "rows": [65536, 1], 2: [0.012345, 2.0]}
    )
    assert results.markdown(table).splitlines() == [
        "| name | ms | rows | 2 |",
        "| --- | ---: | ---: | ---: |",
        r"| a\|b c | 1230 | 65536 | 0.0123 |",
        "| d |  | 1 | 2 |",
    ]


def test_a_released_file_without_a_source_hash_is_continued(tmp_path):
    path = tmp_path / "suite.csv"
    shutil.copy(ROOT / "tests/bench/released/suite.csv", path)
    earlier = results.read(path)
    assert "source_hash" not in earlier
    row = {"workload": "new", "device": earlier.device[0]}
    table = results.write(path, [row], CPU, key=["workload"])
    assert table.commit.tolist()[:-1] == earlier.commit.tolist()
    assert table.source_hash[:-1].isna().all()
    assert table.source_hash.iloc[-1] == environment.describe(CPU)["source_hash"]


@pytest.mark.parametrize(
    "contents",
    [b"", b"a,device\n", b"a,b,device\n1,2,x\n3,", b"a,device\n1,x,2\n", b"\xff\xfe", b"a\n1\n"],
    ids=["empty", "no rows", "cut short", "too wide", "not text", "another table"],
)
def test_a_damaged_file_is_named_and_not_continued(tmp_path, contents):
    path = tmp_path / "suite.csv"
    path.write_bytes(contents)
    with pytest.raises(CommandError, match=r"suite\.csv.* (damaged|not a results file)"):
        results.write(path, [{"a": 1, "device": "x"}], CPU, key=["a"])
    assert path.read_bytes() == contents
