"""The two columns that say which code ran: its source hash and its commit."""

import shutil
import subprocess

import pytest
import torch

from tel_triton.bench import environment, provenance

CPU = torch.device("cpu")
GIT = ["git", "-c", "user.name=A", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false"]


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
        return subprocess.check_output([*GIT, *arguments], cwd=self.root, text=True).strip()

    def commit(self):
        """Commit every file, in a new repository if need be, and return the commit's id."""
        self.git("init", "--quiet")
        self.git("add", ".")
        self.git("commit", "--quiet", "--message=A change")
        return self.git("rev-parse", "HEAD")


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    if not shutil.which("git"):
        pytest.skip("needs Git")
    # A Git hook that runs the tests sets these.
    for name in ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(provenance, "ROOT", tmp_path)
    # These two are cached for the life of a process.
    monkeypatch.setattr(environment, "_commit", environment._commit.__wrapped__)
    monkeypatch.setattr(environment, "_source_hash", environment._source_hash.__wrapped__)
    return Checkout(tmp_path)


def test_a_source_recorded_with_no_history_leads_to_the_newest_commit_that_has_it(checkout):
    description = environment.describe(CPU)
    assert description["commit"] == "unknown"
    assert provenance.commit_with_source(description["source_hash"]) is None
    checkout.commit()
    checkout.write("README.md", "Words\n")
    newest = checkout.commit()
    checkout.write("tel_triton/a.py", "a = 2\n")
    assert provenance.commit_with_source(provenance.source_hash()) is None
    checkout.commit()
    assert provenance.commit_with_source(description["source_hash"]) == newest[:12]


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
