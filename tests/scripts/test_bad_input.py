"""Every script ends a bad path, size or file with one line, before it measures anything."""

import zipfile
from importlib import import_module

import pytest
from cases import needs_triton
from measuring import jobs, rehearsal

from tel_triton.bench import timing

TINY = "--workload=6,3,2,2,3,0.5"
ANOTHER_TABLE = "device,mode\nanother GPU,graph\n"
CUT_SHORT = "part,workload,device\ntargets,de"


def with_triton(*values):
    return pytest.param(*values, marks=needs_triton)


@pytest.fixture
def refusal(exit_status, tmp_path, monkeypatch, capsys):
    """A function that runs a command in `tmp_path`, and returns the line with which it fails."""
    monkeypatch.chdir(tmp_path)
    for module, name in ((timing, "quartiles"), (timing, "seconds"), (jobs, "run")):
        monkeypatch.setattr(module, name, lambda *_, **__: pytest.fail("it started"))
    monkeypatch.setattr(rehearsal, "check_triton_runs", lambda _: None)

    def contents():
        return {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}

    def run(command):
        before = contents()
        script, *arguments = command.split()
        assert exit_status(import_module(script).main, *arguments) in (1, 2)
        assert contents() == before
        *usage, line = capsys.readouterr().err.splitlines()
        assert not usage or usage[0].startswith("usage:")
        return line

    return run


@pytest.mark.parametrize(
    "command",
    [
        f"suite taken {TINY}",
        f"suite taken/below {TINY}",
        "report taken",
        "publish --into taken",
        "publish taken --into preview",
        "run_gpu taken --rehearse",
        "run_gpu out --rehearse --resume taken",
        "sweep taken --candidate=0 --rehearse",
        with_triton("rates taken --rehearse"),
        with_triton("adopt taken"),
        with_triton("compiled --csv taken/counts.csv"),
    ],
)
def test_a_file_in_place_of_a_folder(refusal, tmp_path, command):
    (tmp_path / "taken").write_text("mine")
    assert "taken" in refusal(command)


@pytest.mark.parametrize("text", ["", CUT_SHORT, ANOTHER_TABLE], ids=["empty", "cut", "another"])
@pytest.mark.parametrize(
    ("command", "name"),
    [
        (f"suite . {TINY}", "suite.csv"),
        ("report .", "suite.csv"),
        ("report .", "run.zip"),
        ("publish . --into preview", "run.zip"),
        ("run_gpu . --rehearse", "run.zip"),
        ("sweep . --candidate=0 --rehearse", "sweep.csv"),
        with_triton("rates . --rehearse", "rates.csv"),
        with_triton("adopt . --table table.json", "sweep.csv"),
    ],
)
def test_a_damaged_file(refusal, tmp_path, command, name, text):
    (tmp_path / name).write_text(text)
    assert name in refusal(command)


@pytest.mark.parametrize("command", ["run_gpu . --rehearse", "publish . --into preview"])
@pytest.mark.parametrize(
    "members",
    [{}, {"progress.json": "{"}, {"progress.json": "[]"}, {"progress.json": "{}", "suite.csv": ""}],
)
def test_an_archive_with_damaged_contents(refusal, tmp_path, command, members):
    with zipfile.ZipFile(tmp_path / "run.zip", "w") as packed:
        for name, text in members.items():
            packed.writestr(name, text)
    assert "run.zip" in refusal(command)


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("suite out --workload=10000000000,64,8,32,4,1", "--workload"),
        ("suite out --workload=8,100000,8,32,24,1", "--workload"),
        ("sparse_step 4 --rows=10000000000", "--rows"),
        ("sparse_step 4 --rows=0", "--rows"),
        ("sparse_step 0", "depths"),
        ("sparse_step 99", "depths"),
        ("run_gpu out --rehearse --launcher=no-such-program", "--launcher"),
        ("profile_cpu --depth=4", "--depth"),
        ("small_cases --depth=4", "--depth"),
    ],
)
def test_a_bad_option(refusal, command, named):
    assert named in refusal(command)
