"""What several tests of the layer and of its training share."""

import io

import pytest
import torch
from torch import nn

import tel_triton as tel

each_checkpoint_kind = pytest.mark.parametrize("reentrant", [False, True])


def through_a_file(state):
    """Save and load, under the default `weights_only=True`."""
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file)


def train_classifier(layer, optimizer, x, y, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(layer(x), y).backward()
        optimizer.step()


def accuracy(layer, x, y):
    return (layer(x).argmax(1) == y).float().mean()


def nested_layer(**options):
    """A model whose layer is `model[1]`, so that its keys in a state_dict have a prefix."""
    return nn.Sequential(nn.Identity(), tel.TreeEnsemble(3, 2, num_trees=2, depth=2, **options))


def network(gamma=1.0):
    """A seeded float64 model whose layer is `model[1]`, after a linear one."""
    torch.manual_seed(0)
    linear = nn.Linear(3, 4)
    layer = tel.TreeEnsemble(4, 2, num_trees=2, depth=2, gamma=gamma, dtype=torch.float64)
    return nn.Sequential(linear, layer).double()


def gamma_sensitive_layer(device, backend="auto"):
    """A seeded layer with leaves large enough for a wrong gamma to show in its gradients."""
    torch.manual_seed(0)
    layer = tel.TreeEnsemble(3, 2, num_trees=2, depth=2, gamma=2.0, backend=backend, device=device)
    nn.init.normal_(layer.leaf_weight)
    return layer


def make_batch(device):
    return torch.randn(5, 3, device=device, requires_grad=True)


def loss_of(layer, x):
    return layer(x).square().sum()


def gradient_at(gamma, x):
    """The gradient of `loss_of` in x, for a `gamma_sensitive_layer` with this gamma."""
    layer = gamma_sensitive_layer(x.device)
    layer.gamma = gamma
    x = x.detach().requires_grad_()
    loss_of(layer, x).backward()
    return x.grad


def steered_layer(device, **options):
    """A seeded layer whose rows reach far more than its target, so that each call moves gamma."""
    torch.manual_seed(0)
    layer = tel.TreeEnsemble(3, 3, num_trees=2, depth=3, gamma=2.0, device=device, **options)
    nn.init.normal_(layer.leaf_weight)
    layer.target_leaves = 2
    return layer
