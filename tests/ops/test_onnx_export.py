"""The layer exported to ONNX, and run by onnxruntime."""

import warnings

import onnxruntime
import pytest
import torch
from cases import CURVES, assert_close, make

import tel_triton as tel
from tel_triton._ops import onnx_export
from tel_triton.problem import Problem


def export(layer, example):
    """The layer as an ONNX model that takes any batch size."""
    program = torch.onnx.export(
        layer.eval(), (example,), dynamic_shapes=[{0: "batch"}], verbose=False
    )
    return program.model_proto


def as_function(model):
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )

    def function(x):
        (y,) = session.run(None, {"x": x.numpy()})
        return torch.from_numpy(y)

    return function


@pytest.mark.parametrize(
    ("options", "middle_dims", "lists_nodes"),
    [
        ({"routing": "logistic", "bias": False, "sum_trees": False}, (2,), False),
        ({"routing": tel.Routing(CURVES["entmax"]), "backend": "cpu"}, (), False),
        ({"sum_trees": False}, (2,), True),
        ({"routing": "hard", "bias": False}, (), True),
    ],
)
def test_any_batch_matches(options, middle_dims, lists_nodes, monkeypatch):
    if lists_nodes:
        # Make visiting every node look too costly even for this small layer.
        monkeypatch.setattr(onnx_export, "BYTES_PER_LEAF", 10**4)
    layer = tel.TreeEnsemble(3, 2, 2, 2, **options)
    layer.gamma = 0.4
    model = export(layer, torch.randn(5, *middle_dims, 3))
    operator_types = {node.op_type for node in model.graph.node}
    assert ("NonZero" in operator_types) == lists_nodes

    exported = as_function(model)
    for rows in (1, 40):
        x = torch.randn(rows, *middle_dims, 3)
        assert_close([exported(x)], [layer(x)], 1e-5)
    x[7, ..., 0] = torch.nan
    assert torch.equal(exported(x).isnan(), layer(x).isnan())


@pytest.mark.parametrize(
    ("routing", "depth", "expected_warning"),
    [
        ("smooth_step", 8, None),
        ("hard", 15, None),
        ("smooth_step", 15, "needs about 1 kB for each row of a batch, times the leaves"),
        ("logistic", 15, "visits every node, and needs about 4 MB for each row"),
    ],
)
def test_a_layer_that_may_need_much_memory_warns(routing, depth, expected_warning):
    tensors = make(3, 8, 2, 4, depth)
    problem = Problem(*tensors, 1.0, tel.Routing.named(routing), True, torch.float32)
    with warnings.catch_warnings(record=True, action="always") as caught:
        y = onnx_export.tree_ensemble(problem)
    if expected_warning is None:
        assert caught == []
    else:
        (warning,) = caught
        assert expected_warning in str(warning.message)
    assert_close([y], [tel.tree_ensemble(*tensors, routing=routing, backend="cpu")])
