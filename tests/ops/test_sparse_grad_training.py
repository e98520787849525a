"""Row-sparse gradients together with PyTorch's other tools, against a layer with dense ones."""

import pytest
import torch
from cases import assert_close
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tel_triton as tel


def seeded_layer(**options):
    """A layer that has the same weights in every call."""
    torch.manual_seed(0)
    layer = tel.TreeEnsemble(4, 2, 3, 8, **options)
    nn.init.normal_(layer.leaf_weight)
    return layer


def dense_gradients(layer):
    return [parameter.grad.to_dense() for parameter in layer.parameters()]


# Ways to leave gradients on a layer's parameters.


def accumulated(layer, x):
    for rows in x.chunk(3):
        layer(rows).square().sum().backward()


def used_several_times(layer, x):
    hidden = torch.cat([layer(x), layer(-x)], 1)
    loss = layer(hidden).square().sum() + layer.routing_entropy(x)
    loss.backward()


def under_autocast(layer, x):
    with torch.autocast("cpu"):
        layer(x.bfloat16().view(3, -1, 4)).sum().backward()


def checkpointed(layer, x):
    contexts = create_selective_checkpoint_contexts([torch.ops.aten.new_zeros.default])
    y = checkpoint(layer, x, use_reentrant=False, context_fn=lambda: contexts)
    y.square().sum().backward()
    y = checkpoint(layer, x.requires_grad_(), use_reentrant=True)
    y.square().sum().backward()


def compiled(layer, x):
    def loss(x):
        return layer(x.tanh()).square().sum() + layer.routing_entropy(x)

    torch.compiler.reset()
    torch.compile(loss, backend="aot_eager")(x).backward()


def clipped(layer, x):
    accumulated(layer, x)
    gradients = [parameter.grad for parameter in layer.parameters()]
    if layer.sparse_grad:
        gradients = [gradient.coalesce().values() for gradient in gradients]
    nn.utils.clip_grads_with_norm_(layer.parameters(), 1.0, nn.utils.get_total_norm(gradients))


@pytest.mark.parametrize(
    "program", [accumulated, used_several_times, under_autocast, checkpointed, compiled, clipped]
)
def test_in_a_training_loop(program):
    sparse = seeded_layer(sparse_grad=True)
    dense = seeded_layer()
    x = torch.randn(12, 4)
    program(sparse, x.clone())
    program(dense, x.clone())
    assert all(parameter.grad.is_sparse for parameter in sparse.parameters())
    assert_close(dense_gradients(sparse), dense_gradients(dense), 1e-5)


@pytest.mark.parametrize(
    ("sparse_optimizer", "dense_optimizer", "options"),
    [
        (torch.optim.SGD, torch.optim.SGD, {}),
        # These two add eps at different points, so they agree only if it is negligible.
        (torch.optim.SparseAdam, torch.optim.Adam, {"eps": 1e-100}),
    ],
    ids=["SGD", "Adam"],
)
def test_pytorchs_optimisers_take_them(sparse_optimizer, dense_optimizer, options):
    sparse = seeded_layer(sparse_grad=True, dtype=torch.float64)
    dense = seeded_layer(dtype=torch.float64)
    x = torch.randn(12, 4, dtype=torch.float64)
    for layer, optimizer in [(sparse, sparse_optimizer), (dense, dense_optimizer)]:
        accumulated(layer, x)
        optimizer(tel.param_groups(layer, 0.1), **options).step()
    assert_close(sparse.parameters(), dense.parameters(), 1e-9)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_second_derivatives_transforms_and_exports_are_right(backend):
    x = torch.randn(12, 4, requires_grad=True)

    def results(layer):
        (grad_x,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
        grad_x.square().sum().backward()

        def loss(parameters):
            return torch.func.functional_call(layer, parameters, x).sum()

        by_func = torch.func.grad(loss)(dict(layer.named_parameters()))
        exported = torch.export.export(layer, (x,)).module()
        return [*dense_gradients(layer), *by_func.values(), exported(x)]

    sparse = seeded_layer(sparse_grad=True, backend=backend)
    dense = seeded_layer(backend=backend)
    assert_close(results(sparse), results(dense), 1e-5)


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        pytest.param(
            nn.parallel.DistributedDataParallel,
            "DistributedDataParallel takes sparse gradients only from embeddings",
            id="DDP",
        ),
        pytest.param(
            lambda layer: fully_shard(nn.Sequential(layer), mesh=init_device_mesh("cpu", (1,))),
            "FSDP reduces only dense",
            id="FSDP",
        ),
        pytest.param(
            lambda layer: prune.identity(layer, "split_weight"),
            "split_weight is computed in each step",
            id="pruned",
        ),
        pytest.param(
            lambda layer: torch.compile(layer, fullgraph=True, backend="eager"),
            "drop fullgraph=True or sparse_grad",
            id="fullgraph",
        ),
    ],
)
def test_a_wrapper_that_cannot_take_them_predicts_but_refuses_to_train(wrap, message, one_rank):
    model = wrap(seeded_layer(sparse_grad=True))
    dense = seeded_layer()
    x = torch.randn(5, 4)
    with torch.no_grad():
        assert torch.equal(model(x), dense(x))
    with pytest.raises(Exception, match=message):
        model(x)
