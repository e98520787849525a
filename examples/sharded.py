"""FSDP2 from the meta device: torchrun --standalone --nproc-per-node 2 examples/sharded.py FOLDER STEPS

It trains up to step STEPS and saves a sharded checkpoint in FOLDER. Run again, on any number of ranks, it resumes.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import tel_triton as tel


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Linear(8, 16)
        self.head = tel.TreeEnsemble(16, 2, num_trees=6, gamma=0.5)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        features = self.body(x)
        return self.head(features), self.head.routing_entropy(features)


def train(folder: Path, last_step: int, device: torch.device) -> None:
    torch.manual_seed(0)
    x = torch.randn(1024, 8, device=device)
    y = (x[:, 0] * x[:, 1] > 0).long()
    own = slice(dist.get_rank(), None, dist.get_world_size())

    with torch.device("meta"):
        model = Network()
    fully_shard(model.head)
    fully_shard(model)
    model.to_empty(device=device)
    model.head.reset_parameters()
    model.body.reset_parameters()

    optimizer = torch.optim.AdamW(tel.param_groups(model, 0.02, weight_decay=0.01))
    scheduler = tel.GammaScheduler(model, final_gamma=0.25, total_steps=40, optimizer=optimizer)

    def checkpoint() -> dict:
        model_state, optimizer_state = get_state_dict(model, optimizer)
        return {
            "model": model_state,
            "optimizer": optimizer_state,
            "scheduler": scheduler.state_dict(),
        }

    if folder.exists():
        dcp.load(state := checkpoint(), checkpoint_id=folder)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        scheduler.load_state_dict(state["scheduler"])

    for step in range(scheduler.last_step, last_step):
        logits, penalty = model(x[own])
        loss = nn.functional.cross_entropy(logits, y[own]) + 0.01 * penalty
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        if dist.get_rank() == 0 and step % 10 == 9:
            print(f"step {step + 1}: loss {loss.item():.3f}, gamma {model.head.gamma:.3f}")
    dcp.save(checkpoint(), checkpoint_id=folder)


def finish() -> None:
    """DTensor's caches keep Gloo's threads alive, and one that frees a tensor while Python shuts down aborts it."""
    dist.barrier()
    dist.destroy_process_group()
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    device = torch.device(
        f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
    )
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(Path(sys.argv[1]), int(sys.argv[2]), device)
    finish()
