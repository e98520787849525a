"""ONNX, in onnxruntime."""

import warnings

import onnxruntime
import pytest
import torch
from cases import CURVES, assert_close, make

import tel_triton as tel
from tel_triton._ops import onnx_export
from tel_triton.problem import Problem


def in_onnx(layer, example):
    """The exported layer as a function, and the kinds of node in it."""
    model = torch.onnx.export(
        layer.eval(), (example,), dynamic_shapes=[{0: "batch"}], verbose=False
    ).model_proto
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    return lambda x: torch.from_numpy(*session.run(None, {"x": x.numpy()})), {
        node.op_type for node in model.graph.node
    }


@pytest.mark.parametrize(
    ("options", "leading", "is_listed"),
    [
        ({"routing": "logistic", "bias": False, "sum_trees": False}, (2,), False),
        ({"routing": tel.Routing(CURVES["entmax"]), "backend": "cpu"}, (), False),
        ({"sum_trees": False}, (2,), True),
        ({"routing": "hard", "bias": False}, (), True),
    ],
)
def test_any_batch_matches(options, leading, is_listed, monkeypatch):
    if is_listed:
        monkeypatch.setattr(onnx_export, "BYTES_PER_LEAF", 10**4)
    layer = tel.TreeEnsemble(3, 2, 2, 2, **options)
    layer.gamma = 0.4
    exported, nodes = in_onnx(layer, torch.randn(5, *leading, 3))
    assert ("NonZero" in nodes) == is_listed
    for rows in (1, 40):
        x = torch.randn(rows, *leading, 3)
        assert_close([exported(x)], [layer(x)], 1e-5)
    x[7, ..., 0] = torch.nan
    assert torch.equal(exported(x).isnan(), layer(x).isnan())


@pytest.mark.parametrize(
    ("routing", "depth", "expected"),
    [
        ("smooth_step", 8, None),
        ("hard", 15, None),
        ("smooth_step", 15, "needs about 1 kB for each row of a batch, times the leaves"),
        ("logistic", 15, "visits every node, and needs about 4 MB for each row"),
    ],
)
def test_a_layer_that_may_need_much_memory_says_so(routing, depth, expected):
    tensors = make(3, 8, 2, 4, depth)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        y = onnx_export.for_onnx(
            Problem(*tensors, 1.0, tel.Routing.named(routing), True, torch.float32)
        )
    assert [expected in str(each.message) for each in caught] == [True] * (expected is not None)
    assert_close([y], [tel.tree_ensemble(*tensors, routing=routing, backend="cpu")])
