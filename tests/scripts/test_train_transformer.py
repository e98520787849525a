"""kernels/train_transformer.py, and the CUDA graph in which its models train."""

from dataclasses import replace

import pytest
import torch
import train_transformer
from measuring import rehearsal

from experiments.builtin.language.sizes import SMOKE
from experiments.builtin.language.trial import Length, trial
from experiments.text import standard_library
from tel_triton.bench import results


def test_a_rehearsal_is_labelled_and_resumes(tmp_path, capsys):
    sizes = train_transformer.REHEARSAL_SIZES
    # The interpreter would take half a minute.
    sizes = sizes._replace(trees=replace(sizes.trees, backend="cpu"))
    train_transformer.run_experiment(tmp_path, sizes, is_rehearsal=True)
    rows = results.read(tmp_path / "transformer.csv")
    assert set(rows.device) == {rehearsal.LABEL}

    train_transformer.run_experiment(tmp_path, sizes, is_rehearsal=True)
    assert f"reusing {len(rows)} finished" in capsys.readouterr().out.splitlines()[-1]


@pytest.mark.gpu
@pytest.mark.parametrize("block", SMOKE.blocks, ids=str)
def test_replays_train_as_steps_on_the_cpu_do(block):
    text = standard_library()
    model = SMOKE.model._replace(width=32, batch_size=32, scored_batches=8)
    losses = []
    for device in map(torch.device, ("cpu", "cuda")):
        torch.manual_seed(0)
        row = trial(device, text, model, block, 0.01, Length(100, "steps"), seed=0)
        losses.append(row["test_loss"])
    # Training lowers the loss by about 3, and the GPU rounds to bfloat16.
    assert losses[1] == pytest.approx(losses[0], abs=0.1)
