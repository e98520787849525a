"""Training with FSDP2, from a model that is built on the meta device.

    torchrun --standalone --nproc-per-node 2 examples/sharded.py FOLDER STEPS

It trains up to step STEPS, and saves a sharded checkpoint in FOLDER. Run it again with more steps,
on any number of ranks, and it resumes.
"""

import os
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.optim import Optimizer

import tel_triton as tel

PENALTY_WEIGHT = 0.01
STEPS_PER_REPORT = 10


class Network(nn.Module):
    """A linear body with a head of trees."""

    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Linear(8, 16)
        self.head = tel.TreeEnsemble(16, 2, num_trees=6, gamma=0.5)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Map rows [batch, 8] to logits [batch, 2], and the scalar penalty on soft routing."""
        features = self.body(x)
        return self.head(features), self.head.routing_entropy(features)


def build_sharded_model(device: torch.device) -> Network:
    """Shard a model that has no memory yet, and then allocate and initialise the shards."""
    with torch.device("meta"):
        model = Network()
    # With the head as a unit of its own, its `routing_entropy` can be called anywhere.
    fully_shard(model.head)
    fully_shard(model)
    model.to_empty(device=device)
    model.head.reset_parameters()
    model.body.reset_parameters()
    return model


def training_state(
    model: nn.Module, optimizer: Optimizer, scheduler: tel.GammaScheduler
) -> dict[str, Any]:
    """What a checkpoint holds, with this rank's shards of the tensors."""
    model_state, optimizer_state = get_state_dict(model, optimizer)
    return {"model": model_state, "optimizer": optimizer_state, "scheduler": scheduler.state_dict()}


def resume(
    folder: Path, model: nn.Module, optimizer: Optimizer, scheduler: tel.GammaScheduler
) -> None:
    """Load the checkpoint in `folder` into the model, the optimiser and the scheduler."""
    # `dcp.load` fills a state that already has the right keys and shapes.
    state = training_state(model, optimizer, scheduler)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    scheduler.load_state_dict(state["scheduler"])


def train(folder: Path, last_step: int, device: torch.device) -> None:
    """Learn whether two features have the same sign.

    Args:
        folder: the checkpoint, which is loaded if it exists, and saved at the end.
        last_step: where to stop, counting the steps of earlier runs.
        device: this rank's device.
    """
    torch.manual_seed(0)
    x = torch.randn(1024, 8, device=device)
    y = (x[:, 0] * x[:, 1] > 0).long()
    own_rows = slice(dist.get_rank(), None, dist.get_world_size())

    model = build_sharded_model(device)
    optimizer = torch.optim.AdamW(tel.param_groups(model, lr=0.02, weight_decay=0.01))
    scheduler = tel.GammaScheduler(model, final_gamma=0.25, total_steps=40, optimizer=optimizer)
    if folder.exists():
        resume(folder, model, optimizer, scheduler)

    for step in range(scheduler.last_step + 1, last_step + 1):
        logits, penalty = model(x[own_rows])
        loss = nn.functional.cross_entropy(logits, y[own_rows]) + PENALTY_WEIGHT * penalty
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        if dist.get_rank() == 0 and step % STEPS_PER_REPORT == 0:
            print(f"step {step}: loss {loss.item():.3f}, gamma {model.head.gamma:.3f}")

    dcp.save(training_state(model, optimizer, scheduler), checkpoint_id=folder)


def finish() -> None:
    """End the process without Python's usual shutdown.

    DTensor's caches keep Gloo's threads alive, and a thread that frees a tensor while Python shuts
    down aborts the process.
    """
    dist.barrier()
    dist.destroy_process_group()
    sys.stdout.flush()
    os._exit(0)


def main() -> None:
    """Train on GPUs if there are any, and else on CPUs."""
    if torch.cuda.is_available():
        device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}")
        dist.init_process_group("nccl")
    else:
        device = torch.device("cpu")
        dist.init_process_group("gloo")
    train(folder=Path(sys.argv[1]), last_step=int(sys.argv[2]), device=device)
    finish()


if __name__ == "__main__":
    main()
