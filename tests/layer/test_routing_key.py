"""A state_dict records the layer's routing, and a layer with another routing refuses it."""

import pytest
import torch
from cases import CURVES
from sklearn.tree import DecisionTreeClassifier

import tel_triton as tel
from tests.layer.helpers import nested_layer, through_a_file

ROUTINGS = {
    "smooth_step": "smooth_step",
    "logistic": "logistic",
    "hard": "hard",
    "linear": tel.Routing(lambda u: u),
    "quintic": tel.Routing(CURVES["quintic"]),
}


@pytest.mark.parametrize("options", [{}, {"strict": False}, {"assign": True}], ids=str)
@pytest.mark.parametrize("loading", ROUTINGS)
@pytest.mark.parametrize("saved", ROUTINGS)
def test_a_checkpoint_loads_only_into_its_own_routing_or_to_be_hardened(saved, loading, options):
    source = nested_layer(routing=ROUTINGS[saved], gamma=0.3)
    target = nested_layer(routing=ROUTINGS[loading])
    state = through_a_file(source.state_dict())
    x = torch.randn(20, 3)
    output_before = target(x)

    if saved == loading or (saved, loading) == ("smooth_step", "hard"):
        report = target.load_state_dict(state, **options)
        assert report.missing_keys == []
        assert report.unexpected_keys == []
        source[1].routing = target[1].routing
        assert torch.equal(target(x), source(x))
    else:
        with pytest.raises(RuntimeError, match="Load it into a layer with the same routing"):
            target.load_state_dict(state, **options)
        assert torch.equal(target(x), output_before)


@pytest.mark.parametrize(
    ("saved", "loading"), [("logistic", "smooth_step"), ("smooth_step", "quintic")]
)
def test_the_routing_survives_a_cast_and_the_loss_of_metadata(saved, loading):
    state = nested_layer(routing=ROUTINGS[saved]).state_dict()
    plain_dict = {key: value.half() for key, value in state.items()}
    with pytest.raises(RuntimeError, match=f"the checkpoint is of a layer with routing='{saved}'"):
        nested_layer(routing=ROUTINGS[loading]).load_state_dict(plain_dict)


def test_a_checkpoint_has_the_routing_that_was_last_set():
    x = torch.randn(40, 3)
    tree = DecisionTreeClassifier(max_depth=2).fit(x, x.sum(1) > 0)
    layer = tel.TreeEnsemble.from_sklearn(tree)
    default = tel.TreeEnsemble(3, 2, num_trees=1, depth=2)
    message = "routing='hard', but this one has routing='smooth_step'"
    with pytest.raises(RuntimeError, match=message):
        default.load_state_dict(layer.state_dict())

    layer.routing = "smooth_step"
    assert set(layer.state_dict()) == {"split_weight", "split_bias", "leaf_weight", "gamma_value"}

    with pytest.raises(ValueError, match="routing must be one of"):
        layer.routing = "soft"
    assert layer.routing == "smooth_step"


def test_a_checkpoint_without_the_layer_is_not_refused():
    report = nested_layer(routing=ROUTINGS["quintic"]).load_state_dict({}, strict=False)
    assert "1.leaf_weight" in report.missing_keys
