"""Run by test_several_devices.py under torchrun: each way of sharding gives what one process gives on all the rows."""

import sys
from itertools import product
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tel_triton as tel
from examples.sharded import finish, train


class Network(nn.Module):
    def __init__(self, trees):
        super().__init__()
        self.body = nn.Linear(3, 4)
        self.block = nn.Sequential(tel.TreeEnsemble(4, 2, trees, 2, gamma=0.7))

    def forward(self, x, penalise=False):
        features = self.body(x)
        return features, self.block(features).square().mean() + (
            penalise and self.block[0].routing_entropy(features)
        )


def inside(model, x):
    return model(x, True)[1]


def outside(model, x):
    features, loss = model(x)
    return loss + model.block[0].routing_entropy(features)


def alone(model, x):
    with torch.no_grad():
        features, _ = model(x)
    return model.block[0].routing_entropy(features)


def first(model, x):
    with torch.no_grad():
        features, _ = model(x)
    return model.block[0].routing_entropy(features) + model(x)[1]


def checkpointed(model, x):
    features, loss = model(x)
    return loss + checkpoint(model.block[0].routing_entropy, features, use_reentrant=False)


def pair(unit, trees=3, **options):
    """A plain model, and the same with the root and this part of it sharded."""
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(Network(trees))
        nn.init.normal_(models[-1].block[0].leaf_weight)
    for name in dict.fromkeys([unit, ""]):
        fully_shard(models[1].get_submodule(name), **options)
    return models


def compare(models, loss, tolerance=1e-5):
    plain, sharded = models
    x = torch.randn(16, 3)
    for _ in range(2):  # gradients accumulate
        loss(plain, x).backward()
        loss(sharded, x[dist.get_rank() :: 2]).backward()
    for (name, expected), got in zip(plain.named_parameters(), sharded.parameters(), strict=True):
        if expected.grad is not None and expected.grad.any():
            error = (got.grad.full_tensor() - expected.grad).norm() / expected.grad.norm()
            assert error < tolerance, (name, error)


def check_other_layouts():
    mixed = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    replicated = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    for unit in ("block.0", "block"):
        compare(pair(unit, trees=1), outside)  # one rank holds nothing
        compare(pair(unit, mesh=replicated), outside)
        compare(pair(unit, mp_policy=mixed), outside, 0.1)


def check_the_report(unit):
    x, (plain, sharded) = torch.randn(16, 3), pair(unit)
    reports = [model.block[0].sparsity_report(model(x)[0]) for model in (plain, sharded)]
    assert_close(*map(tuple, reports))


def check_initialisation():
    with torch.device("meta"):
        layer = fully_shard(tel.TreeEnsemble(4, 2, 4, 2, gamma=0.3))
    torch.manual_seed(0)
    layer.to_empty(device="cpu").reset_parameters()
    torch.manual_seed(0)
    expected = tel.TreeEnsemble(4, 2, 4, 2, gamma=0.3)
    assert_close(
        [parameter.full_tensor() for parameter in layer.parameters()], list(expected.parameters())
    )
    assert layer.gamma == 0.3
    x = torch.randn(50, 4)
    for each in (layer, expected):
        torch.manual_seed(0)
        each.init_from_data(x)
    assert_close(
        [parameter.full_tensor() for parameter in layer.parameters()], list(expected.parameters())
    )


def run_the_recipe(folder):
    for name, last_step in (("whole", 40), ("resumed", 15), ("resumed", 40)):
        train(folder / name, last_step, torch.device("cpu"))
        if dist.get_rank() == 0:
            dcp_to_torch_save(folder / name, folder / f"{name}.pt")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for unit in ("block.0", "block", ""):
        for loss, reshard in product([inside, outside, checkpointed, first, alone], [True, False]):
            # FSDP reduces no gradient of any weight that is used before a unit's forward and was left gathered.
            if reshard or unit == "block.0" or loss not in (first, alone):
                print(unit, loss.__name__, reshard, flush=True)
                compare(pair(unit, reshard_after_forward=reshard), loss)
        check_the_report(unit)
    check_other_layouts()
    check_initialisation()
    run_the_recipe(Path(sys.argv[1]))
    finish()
