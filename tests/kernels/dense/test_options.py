"""The launch options that are there for speed: they are taken, and the results stay right."""

import pytest
import torch
from cases import assert_close, exact, make, run, use_settings

pytest.importorskip("triton")

from tel_triton.kernels.runtime import device, replay

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.emulated,
    # In the interpreter, NumPy warns of NaN.
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


@pytest.fixture
def fastest_choices(monkeypatch):
    """The interpreter has no compiler to ask, and would take each launch's leanest options."""
    if device.INTERPRETED:
        monkeypatch.setattr(replay, "choose", lambda call: call.choices.options[0])


def assert_accurate_under_tf32(tensors):
    tolerance = max(3e-5, torch.finfo(tensors[0].dtype).eps)
    assert_close(run(tensors, "triton_dense", gamma=3), exact(tensors, gamma=3), tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_only_the_last_tier_keeps_x_in_registers(
    dtype, tf32, fastest_choices, monkeypatch, arguments_of
):
    use_settings(monkeypatch, block_programs=0)
    assert_accurate_under_tf32(make(260, 40, 2, 1, 7, dtype=dtype))

    last_tier, top_tier = arguments_of("dense_backward_kernel")
    assert last_tier["X_IN_REGISTERS"] is True
    assert top_tier["X_IN_REGISTERS"] is False


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_two_pieces_of_32_columns_are_stacked_for_wgmma(dtype, tf32, arguments_of):
    assert_accurate_under_tf32(make(70, 27, 21, 1, 7, dtype=dtype))

    last_tier = arguments_of("dense_backward_kernel")[0]
    width = 64 if device.current_gpu().has_wgmma else 32
    assert last_tier["GRAD_SPLIT_WIDTH"] == width
    assert last_tier["GRAD_LEAF_WIDTH"] == width


@pytest.mark.parametrize(("outputs", "width"), [(1, 8), (8, 8), (9, 16)])
def test_two_pieces_of_up_to_8_outputs_are_stacked(outputs, width, tf32, arguments_of):
    x, split_weight, leaf_weight, split_bias = make(70, 5, outputs, 1, 7)
    # Only the differences between leaves have a gradient, so an offset shows up a lost piece.
    tensors = [x, split_weight, leaf_weight + 100, split_bias]
    assert_close(run(tensors, "triton_dense", gamma=3), exact(tensors, gamma=3), 3e-3)

    last_tier = arguments_of("dense_backward_kernel")[0]
    assert last_tier["LEAF_PACKING"].width == width
