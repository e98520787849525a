"""`GammaScheduler` under Accelerate, beside an `ExponentialLR` that halves the rate as often."""

import pytest
import torch

pytest.importorskip("accelerate")

from tests.recipes.accelerated_training import HALVINGS, Training
from tests.recipes.test_several_devices import torchrun


@pytest.mark.parametrize("gives_optimizer", [True, False])
def test_accumulation_neither_hastens_the_schedule_nor_ends_it_early(gives_optimizer):
    training = Training(gives_optimizer)
    training.run(HALVINGS)
    assert training.layer.gamma == 2**-HALVINGS


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    unbroken = Training()
    unbroken.run(2)
    unbroken.accelerator.save_state(tmp_path)
    unbroken.run(3)

    resumed = Training()
    resumed.accelerator.load_state(tmp_path)
    resumed.run(3)
    assert resumed.layer.gamma == pytest.approx(2**-5)
    torch.testing.assert_close(
        resumed.layer.state_dict(), unbroken.layer.state_dict(), rtol=0, atol=0
    )


def test_a_step_that_overflows_is_not_counted():
    training = Training()
    # Accelerate makes a scaler only on a GPU, so the optimiser is prepared again with this one.
    scaler = torch.amp.GradScaler("cpu")
    training.accelerator.scaler = scaler
    training.optimizer.__init__(training.optimizer.optimizer, scaler=scaler)

    training.run(1)
    training.run(1, loss_factor=float("inf"))
    training.run(1)
    assert training.layer.gamma == pytest.approx(2**-2)


def test_each_process_counts_as_a_step():
    torchrun("tests.recipes.accelerated_training", str(HALVINGS // 2), num_processes=2)
