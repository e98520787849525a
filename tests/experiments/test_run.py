"""Sweeps, in one process and in several."""

import os

import numpy as np
import pandas as pd
import pytest
import torch

from experiments.budgets import SMOKE
from experiments.run import Run
from tel_triton.bench import provenance

CPU = torch.device("cpu")
# Only a run that is named for a script reuses trials.
SCRIPT = "activations"


def test_a_sweep_seeds_every_combination_and_saves_a_line_for_each_of_its_rows(tmp_path):
    def trial(device, depth, seed, name):
        assert device == CPU
        assert torch.initial_seed() == seed
        assert name == "fixed"
        yield {"model": "x", "value": np.int64(10 * depth + seed)}
        yield {"model": "y", "other": np.float32(0.5)}

    for expected_reuses in (0, 4):
        run = Run(SCRIPT, SMOKE, CPU, tmp_path)
        rows = run.sweep(trial, depth=(1, 2), seed=range(3, 5), name="fixed")
        table = pd.read_csv(run.save(rows))
        assert run.reused_trials == expected_reuses
        assert list(table.model) == ["x", "y"] * 4
        assert list(table.value.fillna(table.other)) == [13, 0.5, 14, 0.5, 23, 0.5, 24, 0.5]


def test_jobs_run_in_other_processes_and_share_the_journal(tmp_path):
    def trial(device, seed):
        return {
            "drawn": torch.rand(()).item(),
            "process": os.getpid(),
            "threads": torch.get_num_threads(),
        }

    first_run = Run(SCRIPT, SMOKE, CPU, tmp_path, jobs=2)
    first_rows = pd.DataFrame(first_run.sweep(trial, seed=range(3)))
    run = Run(SCRIPT, SMOKE, CPU, tmp_path, jobs=2)
    rows = pd.DataFrame(run.sweep(trial, seed=range(4)))

    assert run.reused_trials == 3
    assert rows[:3].equals(first_rows)
    draws = [torch.rand((), generator=torch.manual_seed(seed)).item() for seed in range(4)]
    assert list(rows.drawn) == draws
    assert os.getpid() not in set(rows.process)
    assert set(rows.threads) == {1}
    assert rows.device.str.contains("1 thread").all()


@pytest.mark.parametrize("name", ["source_hash", "commit", "torch", "cpu_seconds", "budget"])
def test_a_column_that_would_hide_one_of_the_runs_is_refused(name, new_run):
    run = new_run()
    with pytest.raises(ValueError, match=f"setting named '{name}'"):
        run.once(lambda: pytest.fail("it ran"), **{name: 1})
    with pytest.raises(ValueError, match=f"measurement named '{name}'"):
        run.once(lambda: [{name: 1}])


def test_a_setting_named_source_is_kept_beside_the_hash(new_run):
    run = new_run()
    table = pd.read_csv(run.save([run.once(dict, source="pmlb")]), dtype=str)
    assert table.source[0] == "pmlb"
    assert table.source_hash[0] == provenance.source_hash()
