"""kernels/sweep.py."""

import pytest
import sweep
from cases import needs_triton

from tel_triton.bench import results


@needs_triton
@pytest.mark.parametrize("first_status", ["ok", "inaccurate", "failed"])
def test_a_candidate_passes_only_if_every_workload_does(
    exit_status, tmp_path, monkeypatch, first_status
):
    monkeypatch.setattr(sweep.rehearsal, "check_triton_runs", lambda _: None)
    statuses = iter([first_status])
    monkeypatch.setattr(sweep, "measure", lambda *_: [{"status": next(statuses, "ok")}])
    has_passed = not exit_status(sweep.main, tmp_path, "--candidate=1", "--rehearse")
    assert has_passed == (first_status == "ok")
    assert results.read(tmp_path / "sweep.csv").status[0] == first_status
