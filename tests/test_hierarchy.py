"""Hierarchical leaves: their meaning, and their use with the rest of the package and of PyTorch."""

import copy
import io
import os

import pytest
import torch
import torch.distributed as dist
from cases import DEVICE
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tel_triton as tel
from tel_triton import interpret
from tel_triton.cpu import threads
from tel_triton.hierarchy.sums import path_sums

SCALES_KEY = "parametrizations.leaf_weight.0.scales"


def new_layer(depth=3, **options):
    return tel.TreeEnsemble(4, 2, num_trees=3, depth=depth, **options)


def values_of(layer):
    """The values of the splits and of the leaves."""
    return list(layer.parametrizations.leaf_weight.parameters())


def scales_of(layer):
    return layer.state_dict()[SCALES_KEY]


def random_layer(depth=3, decay=0.7, **options):
    """A hierarchical layer in which no node's value is zero."""
    layer = tel.hierarchical_leaves(new_layer(depth, **options), decay)
    for values in values_of(layer):
        nn.init.normal_(values)
    return layer


def plain_twin(layer):
    """An ordinary layer with the same weights."""
    twin = new_layer(layer.depth, dtype=layer.split_weight.dtype)
    for name, parameter in twin.named_parameters():
        parameter.detach().copy_(getattr(layer, name).detach())
    return twin


def expected_scales(depth, decay):
    powers = decay ** torch.arange(depth + 1, dtype=torch.float64)
    return powers / powers.norm()


def expected_leaves(split_values, leaf_values, decay):
    """Walk up from each leaf to the root, in float64."""
    nodes = torch.cat([split_values, leaf_values], dim=1).double()
    leaves = leaf_values.shape[1]
    node = torch.arange(leaves) + leaves - 1
    total = 0
    for scale in expected_scales(leaves.bit_length() - 1, decay).flip(0):
        total = total + scale * nodes[:, node]
        node = (node - 1) // 2
    return total


def gradients_of(model, x):
    return torch.autograd.grad(model(x).square().sum(), list(model.parameters()))


def train(model, x, steps=2):
    """Return the last loss. Its graph and its gradients stay, as they do in a script."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = (model(x) - 1).square().mean()
        loss.backward()
        optimizer.step()
    return loss


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(16, 4)


# The meaning.


@pytest.mark.parametrize("way", ["kernel", "three threads", "operators"])
@pytest.mark.parametrize(("depth", "decay"), [(1, 0.7), (2, 1), (6, 0.4)])
def test_a_leaf_is_the_scaled_sum_of_the_values_on_its_path(depth, decay, way, monkeypatch):
    layer = random_layer(depth, decay, dtype=torch.float64)
    if way == "three threads":
        monkeypatch.setattr(threads, "count", lambda *_: 3)
    if way == "operators":
        # Under a dispatch mode, a CPU takes the operators that a GPU does.
        with FlopCounterMode(display=False):
            leaves = layer.leaf_weight
    else:
        leaves = layer.leaf_weight
    assert ("KernelSums" in leaves.grad_fn.name()) == (way != "operators")

    values = values_of(layer)
    expected = expected_leaves(*values, decay)
    assert_close(leaves, expected, rtol=1e-12, atol=1e-12)
    strided_gradient = torch.randn(2, 2**depth, 3, dtype=torch.float64).permute(2, 1, 0)
    assert_close(
        torch.autograd.grad(leaves, values, strided_gradient),
        torch.autograd.grad(expected, values, strided_gradient),
    )


def test_the_default_decay_is_seven_tenths():
    assert_close(scales_of(tel.hierarchical_leaves(new_layer())), expected_scales(3, 0.7))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_applying_it_returns_the_layer_with_the_same_outputs(dtype, x):
    layer = new_layer(depth=8, dtype=dtype, device=DEVICE)
    nn.init.normal_(layer.leaf_weight)
    x = x.to(DEVICE, dtype)
    leaves = layer.leaf_weight.clone()
    y = layer(x)

    assert tel.hierarchical_leaves(layer) is layer
    assert parametrize.is_parametrized(layer, "leaf_weight")
    epsilon = torch.finfo(dtype).eps
    assert_close(layer.leaf_weight, leaves, rtol=epsilon, atol=0)
    assert_close(layer(x), y, rtol=0, atol=4 * epsilon)


def test_a_leaf_that_no_row_reaches_learns_from_its_relatives(x):
    layer = tel.hierarchical_leaves(new_layer(routing="hard"))
    before = layer.leaf_weight.detach()
    train(layer, x[:1])
    assert (layer.leaf_weight > before).all()


def test_removing_it_after_training_leaves_an_ordinary_layer(x):
    layer = random_layer()
    loss = train(layer, x)
    y = layer(x)
    parametrize.remove_parametrizations(layer, "leaf_weight")

    assert type(layer) is tel.TreeEnsemble
    assert isinstance(layer.leaf_weight, nn.Parameter)
    assert torch.equal(layer(x), y)
    new_layer().load_state_dict(layer.state_dict())
    torch.save(layer, io.BytesIO())
    assert train(layer, x) < loss


def test_frozen_leaves_stay_frozen():
    layer = new_layer()
    layer.leaf_weight.requires_grad_(False)
    assert not tel.hierarchical_leaves(layer).leaf_weight.requires_grad


def test_sparse_gradients_are_refused(x):
    layer = tel.hierarchical_leaves(new_layer(sparse_grad=True))
    with pytest.raises(ValueError, match="Use sparse_grad=False"):
        layer(x)


# Checkpoints, copies and casts.


@pytest.mark.parametrize("assign", [False, True])
def test_a_checkpoint_brings_its_own_scales(assign, x):
    saved = random_layer(decay=0.4)
    file = io.BytesIO()
    torch.save(saved.state_dict(), file)
    file.seek(0)

    loaded = tel.hierarchical_leaves(new_layer(device="meta" if assign else "cpu"), decay=0.9)
    loaded.load_state_dict(torch.load(file), assign=assign)
    assert torch.equal(loaded(x), saved(x))
    assert torch.equal(loaded.double().float()(x), saved(x))
    loaded.reset_parameters()
    assert torch.equal(scales_of(loaded), scales_of(saved))


def test_plain_and_hierarchical_checkpoints_do_not_load_as_each_other():
    with pytest.raises(RuntimeError, match="leaf_weight"):
        new_layer().load_state_dict(random_layer().state_dict())
    with pytest.raises(RuntimeError, match="leaf_weight"):
        random_layer().load_state_dict(new_layer().state_dict())


def test_a_deep_copy_is_equal_and_independent(x):
    layer = random_layer()
    y = layer(x)
    twin = copy.deepcopy(layer)
    assert torch.equal(twin(x), y)
    twin.load_state_dict(random_layer(decay=0.2).state_dict())
    assert torch.equal(layer(x), y)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_cast_keeps_the_scales_and_rounds_the_sums_once(dtype):
    layer = random_layer(depth=8).to(dtype)
    assert_close(scales_of(layer), expected_scales(8, 0.7), rtol=1e-14, atol=0)
    assert layer.leaf_weight.dtype == dtype
    expected = expected_leaves(*values_of(layer), 0.7)
    assert_close(layer.leaf_weight.double(), expected, rtol=torch.finfo(dtype).eps, atol=1e-6)


def test_under_autocast_the_sums_stay_in_float32(x):
    layer = random_layer()
    with torch.autocast("cpu"):
        assert layer.leaf_weight.dtype == torch.float32
        gradients = gradients_of(layer, x)
    assert all(gradient.any() for gradient in gradients)


# Initialisation.


@pytest.mark.parametrize("start", ["trained", "built on meta", "moved to meta", "erased"])
def test_resetting_draws_the_weights_of_a_plain_layer(start):
    with torch.device("meta" if start == "built on meta" else "cpu"):
        layer = random_layer(decay=0.5)
    if start == "moved to meta":
        layer.to("meta")
    if "meta" in start:
        assert layer.leaf_weight.is_meta
    if start != "trained":
        layer.to_empty(device="cpu")
    values = values_of(layer)

    torch.manual_seed(0)
    layer.reset_parameters()
    torch.manual_seed(0)
    assert_close(layer.leaf_weight, new_layer().leaf_weight, rtol=1e-6, atol=0)
    assert_close(scales_of(layer), expected_scales(3, 0.5))
    assert all(now is before for now, before in zip(values_of(layer), values, strict=True))


def test_init_from_data_leaves_it_alone(x):
    layer = random_layer()
    before = copy.deepcopy(layer)
    layer.init_from_data(x)
    assert not torch.equal(layer.split_weight, before.split_weight)
    assert_close(values_of(layer), values_of(before), rtol=0, atol=0)
    assert torch.equal(layer.leaf_weight, before.leaf_weight)


def test_transformers_loads_a_saved_head_and_initialises_a_new_one(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")

    class Model(transformers.PreTrainedModel):
        config_class = transformers.BertConfig

        def __init__(self, config, decay):
            super().__init__(config)
            self.body = nn.Linear(4, 4)
            if decay:
                self.head = tel.hierarchical_leaves(new_layer(depth=6), decay)
            self.post_init()

    saved = Model(transformers.BertConfig(), decay=0.4)
    train(saved.head, torch.randn(5, 4))
    saved.save_pretrained(tmp_path / "saved")
    loaded = Model.from_pretrained(tmp_path / "saved", decay=0.9)
    assert torch.equal(loaded.head.leaf_weight, saved.head.leaf_weight)

    def uninitialised_like(tensor, **options):
        return torch.full_like(tensor, 7, **options)

    Model(transformers.BertConfig(), decay=None).save_pretrained(tmp_path / "headless")
    monkeypatch.setattr(torch, "empty_like", uninitialised_like)
    head = Model.from_pretrained(tmp_path / "headless", decay=0.9).head
    assert_close(scales_of(head), expected_scales(6, 0.9))
    assert head.leaf_weight.std().item() == pytest.approx(0.01, rel=0.25)


# The rest of the package.


def test_the_values_are_in_the_leaves_group():
    layer = random_layer(gamma=0.5)
    for groups in (layer.param_groups(0.1), tel.param_groups(layer, 0.1)):
        splits, leaves = groups
        assert set(splits["params"]) == {layer.split_weight, layer.split_bias}
        assert set(leaves["params"]) == set(values_of(layer))
        assert [splits["lr"], leaves["lr"]] == [0.05, 0.1]


def test_the_sparsity_report_is_that_of_a_plain_layer(x):
    layer = random_layer()
    report = layer.sparsity_report(x)
    expected = plain_twin(layer).sparsity_report(x)
    assert report.hard_gap == expected.hard_gap > 0
    assert torch.equal(report.rows_per_leaf, expected.rows_per_leaf)


READINGS = {
    "export_text": interpret.export_text,
    "explain": lambda layer, x: str(interpret.explain(layer, x[0], x)),
    "feature_importances": lambda layer, x: interpret.feature_importances(layer, x).tolist(),
    "count_leaves": lambda layer, _: interpret.count_leaves(layer),
    "prune": lambda layer, x: interpret.prune(layer, x)(x).tolist(),
}


@pytest.mark.parametrize("tool", READINGS)
def test_the_reading_tools_see_a_plain_layer(tool, x):
    layer = random_layer()
    read = READINGS[tool]
    assert read(layer, x) == read(plain_twin(layer), x)


def test_a_tree_is_drawn_as_a_plain_one_is(x):
    figure = pytest.importorskip("matplotlib.figure")

    def labels(layer):
        axes = figure.Figure().subplots()
        interpret.plot_tree(layer, x, ax=axes)
        return [text.get_text() for text in axes.texts]

    layer = random_layer(depth=1)
    assert labels(layer) == labels(plain_twin(layer)) != []


# The rest of PyTorch.


def test_it_compiles_to_one_graph_that_sees_loaded_scales(x):
    torch.compiler.reset()
    layer = random_layer(device=DEVICE)
    x = x.to(DEVICE)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_close(gradients_of(compiled, x), gradients_of(layer, x))

    layer.load_state_dict(random_layer(decay=0.3).state_dict())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(compiled(x), layer(x))


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning", "ignore:`torch.jit")
def test_it_is_exported_and_traced(x):
    layer = random_layer()
    assert_close(torch.jit.trace(layer, x)(x), layer(x))
    assert_close(torch.export.export(layer, (x,)).module()(x), layer(x))


def test_derivatives_of_every_kind_are_right():
    inputs = [*values_of(random_layer(depth=2, dtype=torch.float64))]
    scales = expected_scales(2, 0.7)

    def cubes(split_values, leaf_values):
        return path_sums(split_values, leaf_values, scales) ** 3

    assert torch.autograd.gradcheck(cubes, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(cubes, inputs, check_batched_grad=True)


def test_a_penalty_on_the_inputs_gradient_trains_the_values(x):
    def penalty(layer):
        rows = x.double().requires_grad_()
        (gradient,) = torch.autograd.grad(layer(rows).square().sum(), rows, create_graph=True)
        return gradient.square().sum()

    layer = random_layer(dtype=torch.float64)
    twin = plain_twin(layer)
    values = values_of(layer)
    (grad_leaves,) = torch.autograd.grad(penalty(twin), twin.leaf_weight)
    expected = torch.autograd.grad(expected_leaves(*values, 0.7), values, grad_leaves)
    assert_close(torch.autograd.grad(penalty(layer), values), expected)


def test_gradients_for_each_row_add_up(x):
    layer = random_layer()

    def loss(parameters, row):
        return torch.func.functional_call(layer, parameters, row).square().sum()

    parameters = dict(layer.named_parameters())
    by_row = torch.vmap(torch.func.grad(loss), in_dims=(None, 0))(parameters, x)
    totals = [gradient.sum(0) for gradient in by_row.values()]
    assert_close(totals, gradients_of(layer, x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_pass_has_the_same_gradients(reentrant, x):
    layer = random_layer()
    checkpoint(layer, x.requires_grad_(), use_reentrant=reentrant).square().sum().backward()
    assert_close([parameter.grad for parameter in layer.parameters()], gradients_of(layer, x))


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if os.uname().sysname == "Linux" else "lo0")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("one_rank")
def test_under_ddp_it_may_be_called_twice_before_backward(x):
    layer = random_layer(dtype=torch.float64)
    x = x.double()
    expected = gradients_of(layer, x)
    model = nn.parallel.DistributedDataParallel(layer)
    (model(x[:8]).square().sum() + model(x[8:]).square().sum()).backward()
    assert_close([parameter.grad for parameter in layer.parameters()], expected)


@pytest.mark.usefixtures("one_rank")
def test_fsdp_must_come_second_and_then_trains_reports_and_resets(x):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (1,))
    with pytest.raises(ValueError, match="before FSDP"):
        tel.hierarchical_leaves(fully_shard(new_layer(), mesh=mesh))

    whole = nn.Sequential(random_layer())
    sharded = fully_shard(copy.deepcopy(whole), mesh=mesh)
    for model in (whole, sharded):
        train(model, x)
    assert_close(sharded[0].leaf_weight.full_tensor(), whole[0].leaf_weight)
    expected_gap = whole[0].sparsity_report(x).hard_gap
    assert sharded[0].sparsity_report(x).hard_gap == pytest.approx(expected_gap)

    for model in (whole, sharded):
        torch.manual_seed(0)
        model[0].reset_parameters()
    assert_close(sharded(x), whole(x))


# Bad arguments.


@pytest.mark.parametrize("decay", [0, -0.5, 1.5, float("nan"), float("inf")])
def test_a_decay_out_of_range_is_refused(decay):
    with pytest.raises(ValueError, match="decay must be above 0 and at most 1"):
        tel.hierarchical_leaves(new_layer(), decay)


@pytest.mark.parametrize("decay", ["0.7", None, True, torch.tensor(0.7)], ids=repr)
def test_a_decay_that_is_no_number_is_refused(decay):
    with pytest.raises(TypeError, match="decay must be a number"):
        tel.hierarchical_leaves(new_layer(), decay)


def test_another_module_is_refused():
    with pytest.raises(TypeError, match="must be a TreeEnsemble, got Sequential"):
        tel.hierarchical_leaves(nn.Sequential(new_layer()))


def test_leaves_that_are_already_computed_are_refused():
    pruned = prune.l1_unstructured(new_layer(), "leaf_weight", amount=0.5)
    for layer in (pruned, random_layer()):
        with pytest.raises(ValueError, match="Call it once, and before"):
            tel.hierarchical_leaves(layer)


@pytest.mark.parametrize(
    ("dtype", "decay", "leaf"),
    [(torch.float16, 0.2, 0), (torch.float16, 0.7, 10_000), (torch.float32, 1e-6, 1)],
)
def test_values_that_would_overflow_are_refused_and_the_layer_is_kept(dtype, decay, leaf):
    layer = new_layer(depth=8, dtype=dtype)
    nn.init.constant_(layer.leaf_weight, leaf)
    with pytest.raises(ValueError, match="Use a larger decay"):
        tel.hierarchical_leaves(layer, decay)
    assert type(layer) is tel.TreeEnsemble
    assert (layer.leaf_weight == leaf).all()


def test_values_of_another_depth_never_reach_a_kernel():
    with pytest.raises(ValueError, match="depth 3 need values for 7 splits and 8 leaves"):
        path_sums(*values_of(random_layer(depth=2)), expected_scales(3, 0.7).float())
