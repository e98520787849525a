"""The layer under activation checkpointing and a gradient scaler."""

import pytest
import torch
from cases import DEVICE, KERNELS, assert_close, device_of, small_layer, with_gradients
from torch.utils.checkpoint import checkpoint


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("backend", KERNELS)
def test_activation_checkpointing(backend, reentrant):
    layer = small_layer(backend)
    layer.gamma = 2.0
    x = torch.randn(5, 3, device=device_of(backend), requires_grad=True)
    expected_gradients = with_gradients(layer, layer, x)[1:]

    y = checkpoint(layer, x, use_reentrant=reentrant)
    # The recomputation in backward must not see this gamma, and the next step must.
    layer.gamma = 0.5
    y.square().sum().backward()
    assert_close([tensor.grad for tensor in (x, *layer.parameters())], expected_gradients, 1e-6)
    assert not torch.allclose(layer(x), y)


def test_a_gradient_scaler_skips_a_step_with_a_nan_row():
    layer = small_layer()
    x = torch.randn(5, 3, device=DEVICE)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=4)

    def step_changes_the_splits(extra_row):
        before = layer.split_weight.clone()
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.float16):
            loss = layer(torch.cat([x, extra_row])).float().sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return not torch.equal(layer.split_weight, before)

    assert not step_changes_the_splits(torch.full_like(x[:1], torch.nan))
    assert step_changes_the_splits(x[:1])
