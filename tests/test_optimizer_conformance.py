"""`LazyAdam` does what `torch.optim`'s optimisers do, in any layout, dtype and checkpoint."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from cases import DEVICE, assert_close
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.optim import SGD, Adam, AdamW, SparseAdam

import tel_triton as tel
from tests.layer.helpers import through_a_file

OPTIONS = {"lr": 0.05, "betas": (0.8, 0.99), "weight_decay": 0.3}
SHAPE = (4, 3, 2, 5)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
each_gradient_kind = pytest.mark.parametrize("is_sparse", [False, True], ids=["dense", "sparse"])


class Run:
    """One parameter, in a group with these options, and its optimiser."""

    def __init__(self, optimizer_class, start, **group):
        self.weight = nn.Parameter(start.detach().clone())
        self.optimizer = optimizer_class([{"params": [self.weight], **group}], **OPTIONS)

    def step(self, gradients, is_sparse=False):
        for gradient in gradients:
            self.weight.grad = gradient.to_sparse(1) if is_sparse else gradient
            self.optimizer.step()
        return self.weight.detach()


def random(*batch, dtype=torch.float32):
    return torch.randn(*batch, *SHAPE, dtype=dtype, device=DEVICE)


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


# Layouts and dtypes.


@each_gradient_kind
@pytest.mark.parametrize("strided", ["weight", "gradient", "state"])
def test_layouts_need_not_agree(strided, is_sparse):
    def laid_out(name, tensor):
        return channels_last(tensor) if name == strided else tensor

    gradients = random(4)
    adamw = Run(AdamW, laid_out("state", random()))
    halfway = adamw.step(gradients[:2]).contiguous()
    lazy = Run(tel.LazyAdam, laid_out("weight", halfway))
    lazy.optimizer.load_state_dict(through_a_file(adamw.optimizer.state_dict()))

    result = lazy.step([laid_out("gradient", gradient) for gradient in gradients[2:]], is_sparse)
    assert_close([result], [adamw.step(gradients[2:])], 1e-6)


@each_gradient_kind
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("scale", [1e-6, 1e-4, 1e4])
def test_half_precision_takes_adamws_steps_at_any_scale_and_resumes(scale, dtype, is_sparse):
    start = torch.zeros(SHAPE, dtype=dtype, device=DEVICE)
    gradients = (scale * random(6)).to(dtype)
    # Only the moments move the weights in such a step.
    gradients[3, ..., 0] = 0

    first = Run(tel.LazyAdam, start)
    resumed = Run(tel.LazyAdam, first.step(gradients[:3], is_sparse))
    resumed.optimizer.load_state_dict(through_a_file(first.optimizer.state_dict()))
    result = resumed.step(gradients[3:], is_sparse)

    assert torch.equal(result, first.step(gradients[3:], is_sparse))
    expected = Run(AdamW, start.double()).step(gradients.double())
    assert_close([result], [expected], 2 * torch.finfo(dtype).eps)


@each_gradient_kind
def test_a_model_that_is_cast_to_float16_keeps_its_moments(is_sparse):
    gradients = (1e-4 * random(4)).half()
    start = torch.zeros(SHAPE, device=DEVICE)
    lazy = Run(tel.LazyAdam, start)
    lazy.step(gradients[:2].float(), is_sparse)
    lazy.weight.grad = None
    lazy.weight.data = lazy.weight.data.half()
    result = lazy.step(gradients[2:], is_sparse)
    assert_close([result], [Run(AdamW, start).step(gradients.float())], 2e-3)


@each_gradient_kind
def test_a_gradient_may_have_another_dtype(is_sparse):
    start = random()
    gradients = random(3, dtype=torch.bfloat16)
    lazy = Run(tel.LazyAdam, start)
    lazy.weight.grad_dtype = torch.bfloat16
    result = lazy.step(gradients, is_sparse)
    assert_close([result], [Run(AdamW, start).step(gradients.float())], 1e-6)


@each_gradient_kind
def test_complex_parameters(is_sparse):
    start = channels_last(random(dtype=torch.complex64))
    gradients = random(3, dtype=torch.complex64).conj()
    result = Run(tel.LazyAdam, start).step(gradients, is_sparse)
    torch.testing.assert_close(result, Run(AdamW, start).step(gradients.resolve_conj()))


def test_a_gradient_with_coarser_rows_than_an_earlier_one_updates_only_its_own():
    start = random()
    gradients = random(2)
    gradients[1, 0] = 0
    lazy = Run(tel.LazyAdam, start)
    result = lazy.step([gradients[0].to_sparse(2), gradients[1].to_sparse(1)])
    assert_close([result[0]], [Run(AdamW, start).step(gradients[:1])[0]], 1e-6)
    assert_close([result[1:]], [Run(AdamW, start).step(gradients)[1:]], 1e-6)


def test_a_dense_step_makes_an_earlier_forward_stale():
    lazy = Run(tel.LazyAdam, random())
    loss = lazy.weight.square().sum()
    lazy.step(random(1))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


# Options.


@each_gradient_kind
def test_maximize(is_sparse):
    start = random()
    gradients = random(3)
    result = Run(tel.LazyAdam, start, maximize=True).step(gradients, is_sparse)
    assert_close([result], [Run(AdamW, start, maximize=True).step(gradients)], 1e-6)


@each_gradient_kind
def test_tensors_for_the_rate_and_betas_are_read_in_each_step(is_sparse):
    start = random()
    gradients = random(3)

    def train(optimizer_class, is_sparse):
        weight = nn.Parameter(start.clone())
        lr = torch.tensor([0.1])
        betas = (torch.tensor(0.9), torch.tensor(0.99))
        optimizer = optimizer_class([weight], lr, betas, weight_decay=0.1)
        for gradient in gradients:
            weight.grad = gradient.to_sparse(1) if is_sparse else gradient
            optimizer.step()
            for number in (lr, *betas):
                number.mul_(0.8)
        return weight

    assert_close([train(tel.LazyAdam, is_sparse)], [train(AdamW, is_sparse=False)], 1e-6)


@pytest.mark.parametrize(
    ("name", "value"),
    [("amsgrad", True), ("differentiable", True), ("decoupled_weight_decay", False)],
)
def test_an_option_that_is_not_followed_is_refused(name, value):
    with pytest.raises(ValueError, match=f"does not take {name}={value}"):
        Run(tel.LazyAdam, random(), **{name: value})

    lazy = Run(tel.LazyAdam, random())
    lazy.optimizer.param_groups[0][name] = value
    with pytest.raises(ValueError, match=f"does not take {name}={value}"):
        lazy.step(random(1))


@pytest.mark.parametrize(
    ("name", "value"), [("lr", -1), ("lr", torch.ones(2)), ("betas", (0.9, 1)), ("eps", -1)]
)
def test_a_bad_group_is_named_and_not_added(name, value):
    optimizer = Run(tel.LazyAdam, random()).optimizer
    with pytest.raises(ValueError, match=f"^{name} must"):
        optimizer.add_param_group({"params": [nn.Parameter(random())], name: value})
    assert len(optimizer.param_groups) == 1


@each_gradient_kind
def test_a_group_that_is_added_later_trains_and_can_be_stored(is_sparse):
    lazy = Run(tel.LazyAdam, random())
    lazy.step(random(2))
    start = random()
    lazy.weight = nn.Parameter(start.clone())
    lazy.optimizer.add_param_group({"params": lazy.weight, "lr": np.float64(0.2)})

    gradients = random(3)
    expected = Run(AdamW, start, lr=0.2).step(gradients)
    assert_close([lazy.step(gradients, is_sparse)], [expected], 1e-6)
    file = io.BytesIO()
    torch.save(lazy.optimizer.state_dict(), file)
    file.seek(0)
    assert torch.load(file, weights_only=True)["param_groups"][1]["lr"] == 0.2


def test_a_sparse_parameter_is_refused():
    with pytest.raises(TypeError, match="needs dense parameters"):
        Run(tel.LazyAdam, random().to_sparse(1)).step(random(1), is_sparse=True)


# Saving and loading.


@pytest.mark.parametrize(
    ("saver", "loader"), [(AdamW, tel.LazyAdam), (Adam, tel.LazyAdam), (tel.LazyAdam, AdamW)]
)
def test_states_pass_between_optimisers_as_they_pass_to_adamw(saver, loader):
    gradients = random(4)
    first = Run(saver, random(), maximize=True)
    halfway = first.step(gradients[:2])
    state = first.optimizer.state_dict()

    resumed = Run(loader, halfway)
    resumed.optimizer.load_state_dict(through_a_file(state))
    if saver is Adam:
        first = Run(AdamW, halfway)
        first.optimizer.load_state_dict(state)
    assert_close([resumed.step(gradients[2:])], [first.step(gradients[2:])], 1e-6)


def test_adamw_takes_over_from_sparse_gradients_given_one_count():
    gradients = random(4)
    lazy = Run(tel.LazyAdam, random())
    adamw = Run(AdamW, lazy.step(gradients[:2], is_sparse=True))
    adamw.optimizer.load_state_dict(through_a_file(lazy.optimizer.state_dict()))
    for state in adamw.optimizer.state.values():
        state["step"] = state["step"].max()
    assert_close([adamw.step(gradients[2:])], [lazy.step(gradients[2:])], 1e-6)


def test_a_count_may_be_loaded_as_a_python_number():
    gradients = random(4)
    adamw = Run(AdamW, random())
    lazy = Run(tel.LazyAdam, adamw.step(gradients[:2]))
    state = through_a_file(adamw.optimizer.state_dict())
    state["state"][0]["step"] = 2
    lazy.optimizer.load_state_dict(state)
    assert_close([lazy.step(gradients[2:])], [adamw.step(gradients[2:])], 1e-6)


@pytest.mark.parametrize(
    ("optimizer_class", "options", "message"),
    [(AdamW, {"amsgrad": True}, "amsgrad"), (SGD, {}, "betas"), (SparseAdam, {}, "weight_decay")],
)
def test_a_state_that_cannot_be_followed_is_not_loaded(optimizer_class, options, message):
    lazy = Run(tel.LazyAdam, random())
    other = optimizer_class([lazy.weight], **options)
    with pytest.raises(ValueError, match=message):
        lazy.optimizer.load_state_dict(other.state_dict())
    assert lazy.optimizer.param_groups[0]["lr"] == OPTIONS["lr"]


def test_a_dense_state_of_another_shape_is_refused():
    other = Run(tel.LazyAdam, random().flatten())
    other.step(random(1).flatten(1))
    lazy = Run(tel.LazyAdam, random())
    lazy.optimizer.load_state_dict(other.optimizer.state_dict())
    with pytest.raises(ValueError, match=r"state has shape \[120\]"):
        lazy.step(random(1))


@each_gradient_kind
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda run: pickle.loads(pickle.dumps(run))])
def test_a_copy_of_the_optimiser_or_of_its_state_goes_on_alike(duplicate, is_sparse):
    gradients = (1e-4 * random(4)).half()
    first = Run(tel.LazyAdam, random(dtype=torch.float16), maximize=True)
    first.step(gradients[:2], is_sparse)
    state = duplicate(first.optimizer.state_dict())

    copied = Run(tel.LazyAdam, first.weight)
    copied.weight, copied.optimizer = duplicate((first.weight, first.optimizer))
    loaded = Run(tel.LazyAdam, first.weight)
    loaded.optimizer.load_state_dict(state)

    expected = first.step(gradients[2:], is_sparse)
    for run in (copied, loaded):
        assert torch.equal(run.step(gradients[2:], is_sparse), expected)
        assert type(run.optimizer.state[run.weight]["step"]) is torch.Tensor


def test_hooks_may_rearrange_the_state_and_see_it_whole():
    first = Run(tel.LazyAdam, random(dtype=torch.float16))
    first.step((1e-4 * random(2)).half(), is_sparse=True)
    first.optimizer.register_state_dict_post_hook(lambda _, state: {"wrapped": state})

    seen = []
    resumed = Run(tel.LazyAdam, first.weight)
    resumed.optimizer.register_load_state_dict_pre_hook(lambda _, state: state["wrapped"])
    resumed.optimizer.register_load_state_dict_post_hook(
        lambda optimizer: seen.append(dict(optimizer.state[resumed.weight]))
    )
    resumed.optimizer.load_state_dict(first.optimizer.state_dict())
    torch.testing.assert_close(seen, [first.optimizer.state[first.weight]], rtol=0, atol=0)


class Training:
    """An embedding and a tree with sparse gradients, and a dense layer between them."""

    def __init__(self, seed, dtype=torch.float32):
        torch.manual_seed(seed)
        self.model = nn.Sequential(
            nn.Embedding(30, 4, sparse=True),
            nn.Linear(4, 4),
            tel.TreeEnsemble(4, 2, num_trees=2, depth=5, sparse_grad=True, backend="reference"),
        ).to(dtype)
        self.optimizer = tel.LazyAdam(tel.param_groups(self.model, 0.02, weight_decay=0.1))

    def run(self, steps):
        for step in steps:
            tokens = torch.arange(step, step + 5)
            (self.model(tokens) - 1).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return list(self.model.parameters())

    def checkpoint(self, options=None):
        model, optimizer = get_state_dict(self.model, self.optimizer, options=options)
        return {"model": model, "optimizer": optimizer}

    def load(self, folder, options=None):
        checkpoint = self.checkpoint(options)
        dcp.load(checkpoint, checkpoint_id=folder)
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=checkpoint["model"],
            optim_state_dict=checkpoint["optimizer"],
            options=options,
        )


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, StateDictOptions()),
        (torch.float16, StateDictOptions()),
        (torch.float32, StateDictOptions(flatten_optimizer_state_dict=True)),
        (torch.float32, StateDictOptions(full_state_dict=True, cpu_offload=True)),
    ],
    ids=["default", "float16", "flattened", "full"],
)
def test_a_distributed_checkpoint_resumes_in_a_new_optimiser(tmp_path, dtype, options):
    first = Training(seed=0, dtype=dtype)
    first.run(range(3))
    dcp.save(first.checkpoint(options), checkpoint_id=tmp_path)

    resumed = Training(seed=1, dtype=dtype)
    resumed.load(tmp_path, options)
    assert_close(resumed.run(range(3, 6)), first.run(range(3, 6)), 0)


def test_an_asynchronous_checkpoint_resumes_in_a_new_optimiser_and_in_its_own(tmp_path):
    first = Training(seed=0)
    first.run(range(3))
    saving = dcp.async_save(first.checkpoint(), checkpoint_id=tmp_path)
    expected = copy.deepcopy(first.run(range(3, 6)))
    saving.result()

    for training in (Training(seed=1), first):
        training.load(tmp_path)
        assert_close(training.run(range(3, 6)), expected, 0)
