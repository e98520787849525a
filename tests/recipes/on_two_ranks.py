"""Checks that each way of sharding a model gives what one process gives on all the rows.

test_several_devices.py runs this under torchrun, on two ranks. In FSDP's words, a *unit* is a
module that `fully_shard` was called on. The root is always one.
"""

import copy
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tel_triton as tel
from examples.sharded import finish, train

NUM_RANKS = 2

# The units that the layer may belong to, as paths in `Network`.
LAYER = "block.0"
BLOCK = "block"
ROOT = ""


class Network(nn.Module):
    def __init__(self, num_trees):
        super().__init__()
        self.body = nn.Linear(3, 4)
        self.block = nn.Sequential(tel.TreeEnsemble(4, 2, num_trees, depth=2, gamma=0.7))

    @property
    def layer(self):
        return self.block[0]

    def forward(self, x, with_penalty=False):
        """The layer's input, and a loss."""
        features = self.body(x)
        loss = self.block(features).square().mean()
        if with_penalty:
            loss = loss + self.layer.routing_entropy(features)
        return features, loss


# Losses that call the penalty at different moments.


def penalty_inside_forward(model, x):
    _, loss = model(x, with_penalty=True)
    return loss


def penalty_after_forward(model, x):
    features, loss = model(x)
    return loss + model.layer.routing_entropy(features)


def checkpointed_penalty(model, x):
    features, loss = model(x)
    return loss + checkpoint(model.layer.routing_entropy, features, use_reentrant=False)


def penalty_alone(model, x):
    with torch.no_grad():
        features, _ = model(x)
    return model.layer.routing_entropy(features)


def penalty_before_forward(model, x):
    penalty = penalty_alone(model, x)
    _, loss = model(x)
    return penalty + loss


def seeded_network(num_trees):
    torch.manual_seed(0)
    model = Network(num_trees)
    nn.init.normal_(model.layer.leaf_weight)
    return model


def plain_and_sharded(unit, num_trees=3, **options):
    """A plain model, and an equal one whose layer belongs to this unit."""
    plain = seeded_network(num_trees)
    sharded = seeded_network(num_trees)
    if unit != ROOT:
        fully_shard(sharded.get_submodule(unit), **options)
    fully_shard(sharded, **options)
    return plain, sharded


def assert_same_gradients(unit, loss_of, tolerance=1e-5, **options):
    plain, sharded = plain_and_sharded(unit, **options)
    x = torch.randn(16, 3)
    own_rows = x[dist.get_rank() :: NUM_RANKS]
    # The second pass checks that gradients accumulate.
    for _ in range(2):
        loss_of(plain, x).backward()
        loss_of(sharded, own_rows).backward()

    for name, parameter in plain.named_parameters():
        expected = parameter.grad
        if expected is not None and expected.any():
            gradient = sharded.get_parameter(name).grad.full_tensor()
            error = (gradient - expected).norm() / expected.norm()
            assert error < tolerance, (name, error)


def check_the_penalty(unit):
    for reshard in (True, False):
        losses = [penalty_inside_forward, penalty_after_forward, checkpointed_penalty]
        # FSDP reduces no gradient for a weight that was left gathered, and is used before its
        # unit's forward. The layer avoids that only if it is a unit itself.
        if reshard or unit == LAYER:
            losses += [penalty_before_forward, penalty_alone]
        for loss_of in losses:
            print(f"{unit=} {loss_of.__name__} {reshard=}", flush=True)
            assert_same_gradients(unit, loss_of, reshard_after_forward=reshard)


def check_the_report(unit):
    x = torch.randn(16, 3)

    def report_of(model):
        features, _ = model(x)
        return tuple(model.layer.sparsity_report(features))

    plain, sharded = plain_and_sharded(unit)
    assert_close(report_of(plain), report_of(sharded))


def check_other_layouts():
    mixed_precision = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    replicated = init_device_mesh("cpu", (NUM_RANKS, 1), mesh_dim_names=("replicate", "shard"))
    for unit in (LAYER, BLOCK):
        # With one tree, one rank holds none.
        assert_same_gradients(unit, penalty_after_forward, num_trees=1)
        assert_same_gradients(unit, penalty_after_forward, mesh=replicated)
        assert_same_gradients(unit, penalty_after_forward, tolerance=0.1, mp_policy=mixed_precision)


def assert_same_weights(sharded, plain):
    gathered = [parameter.full_tensor() for parameter in sharded.parameters()]
    assert_close(gathered, list(plain.parameters()))


def check_initialisation():
    def new_layer():
        return tel.TreeEnsemble(4, 2, num_trees=4, depth=2, gamma=0.3)

    with torch.device("meta"):
        sharded = fully_shard(new_layer())
    torch.manual_seed(0)
    sharded.to_empty(device="cpu").reset_parameters()
    torch.manual_seed(0)
    plain = new_layer()
    assert_same_weights(sharded, plain)
    assert sharded.gamma == 0.3

    x = torch.randn(50, 4)
    for layer in (sharded, plain):
        torch.manual_seed(0)
        layer.init_from_data(x)
    assert_same_weights(sharded, plain)


def gammas_of_ranks(layer):
    gammas = [None] * NUM_RANKS
    dist.all_gather_object(gammas, layer.gamma)
    return gammas


def check_steering_under_fsdp(unit, rows_of_rank_0=5, **options):
    plain, sharded = plain_and_sharded(unit, **options)
    plain.layer.target_leaves = 1.5
    sharded.layer.target_leaves = 1.5
    for reentrant in (None, False, True):
        x = torch.randn(16, 3, requires_grad=True)
        own_rows = x.tensor_split([rows_of_rank_0])[dist.get_rank()]
        plain(x)
        if reentrant is None:
            _, loss = sharded(own_rows)
        else:
            _, loss = checkpoint(sharded, own_rows, use_reentrant=reentrant)
        loss.backward()

    first, second = gammas_of_ranks(sharded.layer)
    assert first == second != 0.7
    assert_close(first, plain.layer.gamma, rtol=1e-5, atol=0)


def check_steering_under_ddp():
    model = seeded_network(num_trees=3)
    model.layer.target_leaves = 1.5
    alone = copy.deepcopy(model)
    wrapped = DistributedDataParallel(model)
    for _ in range(3):
        x = torch.randn(NUM_RANKS, 8, 3)
        _, loss = wrapped(x[dist.get_rank()])
        loss.backward()
        # A layer that is not wrapped would hang here if it communicated.
        if dist.get_rank() == 0:
            alone(x[0])

    wrapped.eval()(x[0])
    assert gammas_of_ranks(model.layer) == [gammas_of_ranks(alone.layer)[0]] * NUM_RANKS
    assert model.layer.gamma != 0.7


def check_steering():
    for unit in (LAYER, BLOCK, ROOT):
        check_steering_under_fsdp(unit)
    check_steering_under_fsdp(LAYER, rows_of_rank_0=0)
    replicated = init_device_mesh("cpu", (NUM_RANKS, 1), mesh_dim_names=("replicate", "shard"))
    check_steering_under_fsdp(BLOCK, mesh=replicated)
    check_steering_under_ddp()


def run_the_example(folder):
    """Train in one run and in two, and leave whole.pt and resumed.pt for the test to compare."""
    for name, last_step in (("whole", 40), ("resumed", 15), ("resumed", 40)):
        train(folder / name, last_step, torch.device("cpu"))
        if dist.get_rank() == 0:
            dcp_to_torch_save(folder / name, folder / f"{name}.pt")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for unit in (LAYER, BLOCK, ROOT):
        check_the_penalty(unit)
        check_the_report(unit)
    check_other_layouts()
    check_initialisation()
    check_steering()
    run_the_example(Path(sys.argv[1]))
    finish()
