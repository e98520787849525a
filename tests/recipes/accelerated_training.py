"""A run under Accelerate, in which gamma must keep up with the rate of an `ExponentialLR`.

test_accelerate_schedule.py imports it, and also runs it under torchrun, on two ranks.
"""

import sys

import accelerate
import pytest
import torch
from torch.optim.lr_scheduler import ExponentialLR

import tel_triton as tel
from examples.sharded import finish

HALVINGS = 6
ACCUMULATION = 4


class Training:
    """The leaves' rate and gamma both start at 1, and both halve at each step."""

    def __init__(self, gives_optimizer=True):
        torch.manual_seed(0)
        self.accelerator = accelerate.Accelerator(
            cpu=True, gradient_accumulation_steps=ACCUMULATION
        )
        self.layer = tel.TreeEnsemble(3, 2, num_trees=2, depth=2, backend="reference")
        optimizer = torch.optim.Adam(tel.param_groups(self.layer, 1.0, split_lr=0.01))
        follower = optimizer if gives_optimizer else None
        annealing = tel.GammaScheduler(self.layer, 2**-HALVINGS, HALVINGS, follower)
        self.model, self.optimizer, self.annealing, self.decay = self.accelerator.prepare(
            self.layer, optimizer, annealing, ExponentialLR(optimizer, 0.5)
        )
        self.x = torch.randn(50, 3)

    def run(self, steps, loss_factor=1.0):
        for _ in range(steps * ACCUMULATION):
            with self.accelerator.accumulate(self.model):
                loss = (self.model(self.x) - self.x[:, :2]).square().mean()
                self.accelerator.backward(loss_factor * loss)
                self.optimizer.step()
                self.annealing.step()
                self.decay.step()
                self.optimizer.zero_grad()
            assert self.layer.gamma == pytest.approx(self.decay.get_last_lr()[1])


if __name__ == "__main__":
    training = Training()
    assert training.accelerator.num_processes == 2
    training.run(int(sys.argv[1]))
    assert training.layer.gamma == 2**-HALVINGS
    finish()
