"""The one writer of results files, and of Markdown tables, and the labels that say which code ran."""

import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
import torch
from cases import ROOT

from tel_triton.bench import environment, provenance, results

CPU = torch.device("cpu")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new folder" / "results.csv"


def test_every_row_ends_in_its_environment_unless_it_brings_its_own(path):
    facts = environment.describe(CPU)
    table = results.write(
        path, [{"device": "another", "a": 1}, {"a": 2, "b": np.float64(1 / 3)}], CPU
    )
    assert list(table) == ["a", "b", *facts]
    assert list(table.device) == ["another", facts["device"]]
    assert list(table.torch) == [torch.__version__] * 2
    assert table.b[1] == 0.3333333
    assert list(path.parent.iterdir()) == [path]


def test_without_a_key_the_file_is_replaced(path):
    results.write(path, [{"a": 1}], CPU)
    assert list(results.write(path, [{"a": 2}], CPU).a) == [2]


def test_new_rows_replace_those_with_any_of_their_keys(path):
    def write(*rows):
        rows = (dict(zip(("name", "gamma", "ms"), row, strict=True)) for row in rows)
        return list(results.write(path, rows, CPU, key=["name", "gamma"]).ms)

    write(
        ("a", 1 / 3, 1), ("a", 1 / 3, 2), ("a", 1, 3), ("b", 1 / 3, 4), ("b", None, 5), ("b", 1, 6)
    )
    assert write(("a", 1 / 3, 7), ("b", None, 8), ("b", 1.0, 9)) == [3, 4, 7, 8, 9]


def test_earlier_rows_keep_their_text_and_their_counts(path):
    first = {
        "name": "None",
        "commit": "001234e5",
        "source": "0012e5",
        "triton": "3.10",
        "bytes": 123456789012,
    }
    results.write(path, [first, first | {"name": "NA", "bytes": None}], CPU)
    table = results.write(
        path, [first | {"name": "b", "dtype": "half"}], CPU, key=["name", "dtype"]
    )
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


def test_a_released_file_without_a_source_is_continued(tmp_path):
    path = tmp_path / "suite.csv"
    shutil.copy(ROOT / "tests/bench/released/suite.csv", path)
    earlier = results.read(path)
    assert "source" not in earlier
    table = results.write(
        path, [{"workload": "new", "device": earlier.device[0]}], CPU, key=["workload"]
    )
    assert table.commit.tolist()[:-1] == earlier.commit.tolist()
    assert table.source[:-1].isna().all()
    assert table.source.iloc[-1] == environment.describe(CPU)["source"]


class Checkout:
    """A small package in a folder, which stands in for the project's."""

    def __init__(self, root):
        self.root = root
        self.write("tel_triton/a.py", "a = 1\n")
        self.write("tel_triton/kernels/tuned.json", "{}\n")

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())

    def git(self, *arguments):
        settings = [
            "-c",
            "user.name=A",
            "-c",
            "user.email=a@example.org",
            "-c",
            "commit.gpgsign=false",
        ]
        return subprocess.check_output(
            ["git", *settings, *arguments], cwd=self.root, text=True
        ).strip()

    def commit(self):
        self.git("init", "--quiet")
        self.git("add", ".")
        self.git("commit", "--quiet", "--message=A change")
        return self.git("rev-parse", "HEAD")


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    if not shutil.which("git"):
        pytest.skip("needs Git")
    for name in (
        "GIT_DIR",
        "GIT_INDEX_FILE",
        "GIT_WORK_TREE",
    ):  # a Git hook that runs the tests sets these
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(provenance, "ROOT", tmp_path)
    monkeypatch.setattr(environment, "_commit", environment._commit.__wrapped__)
    monkeypatch.setattr(environment, "_source", environment._source.__wrapped__)
    return Checkout(tmp_path)


def test_a_source_recorded_with_no_history_leads_to_the_newest_commit_that_has_it(checkout):
    facts = environment.describe(CPU)
    assert facts["commit"] == "unknown"
    assert provenance.commit_with_source(facts["source"]) is None
    checkout.commit()
    checkout.write("README.md", "Words\n")
    newest = checkout.commit()
    checkout.write("tel_triton/a.py", "a = 2\n")
    assert provenance.commit_with_source(provenance.source_hash()) is None
    checkout.commit()
    assert provenance.commit_with_source(facts["source"]) == newest[:12]


@pytest.mark.parametrize(
    ("name", "text", "is_same"),
    [
        ("tel_triton/a.py", "a = 2\n", False),
        ("tel_triton/kernels/tuned.json", "[]\n", False),
        ("tel_triton/empty.py", "", False),
        ("tel_triton/a.py", "a = 1\r\n", True),
        ("tel_triton/__pycache__/a.pyc", "", True),
        ("tests/test_a.py", "", True),
    ],
)
def test_the_source_is_the_packages_code_and_settings(checkout, name, text, is_same):
    before = provenance.source_hash()
    checkout.write(name, text)
    assert (provenance.source_hash() == before) == is_same


def test_only_the_projects_own_history_names_a_commit(checkout, monkeypatch):
    checkout.write("script.py", "")
    first = checkout.commit()
    assert environment.describe(CPU)["commit"] == "unknown"
    monkeypatch.setattr(environment, "FIRST_COMMIT", first)
    assert environment.describe(CPU)["commit"] == first[:12]
    checkout.write("script.py", "b = 1\n")
    assert environment.describe(CPU)["commit"] == f"{first[:12]}-modified"
    second = checkout.commit()
    assert environment.describe(CPU)["commit"] == second[:12]
    checkout.write("tel_triton/untracked.py", "")
    assert environment.describe(CPU)["commit"] == f"{second[:12]}-modified"
