"""The layer in programs that are traced and stored: torch.export, torch.jit.trace and make_fx."""

import io

import pytest
import torch
from cases import DEVICE, assert_close, make, small_layer, with_gradients
from torch.fx.experimental.proxy_tensor import make_fx

import tel_triton as tel


def saved_and_loaded(program, save, load):
    file = io.BytesIO()
    save(program, file)
    file.seek(0)
    return load(file)


@pytest.mark.parametrize("strict", [False, True])
def test_export_takes_any_batch(strict, no_reference):
    layer = small_layer(gamma=0.7)
    example = torch.randn(2, 3, device=DEVICE)
    any_batch = {0: torch.export.Dim("batch")}
    program = torch.export.export(layer, (example,), dynamic_shapes=[any_batch], strict=strict)
    exported = saved_and_loaded(program, torch.export.save, torch.export.load).module()
    for rows in (1, 7):
        x = torch.randn(rows, 3, device=DEVICE)
        assert torch.equal(exported(x), layer(x))


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_jit_trace_takes_any_batch_and_checks_shapes(no_reference):
    layer = small_layer(gamma=0.7)
    program = torch.jit.trace(layer, torch.randn(2, 3, device=DEVICE))
    traced = saved_and_loaded(program, torch.jit.save, torch.jit.load)
    x = torch.randn(7, 3, device=DEVICE)
    assert_close(with_gradients(traced, traced, x), with_gradients(layer, layer, x), 1e-6)

    with pytest.raises(RuntimeError, match=r"x must have shape \[..., 3\]"):
        traced(x[:, :2])
    traced.leaf_weight = traced.leaf_weight[:, :2]
    with pytest.raises(RuntimeError, match="leaf_weight must have shape"):
        traced(x)


def test_make_fx_records_the_operator():
    x, *weights = make(4, 3, 2, 2, 2)
    traced = make_fx(lambda x, *weights: tel.tree_ensemble(x, *weights))(x, *weights)
    assert torch.equal(traced(-x, *weights), tel.tree_ensemble(-x, *weights))
