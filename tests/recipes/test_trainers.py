"""The recipes of docs/frameworks.md for Lightning and Hugging Face's `Trainer`, as printed.

test_docs.py runs them with their defaults. These tests add accumulation and clipping.
"""

import ast
import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from cases import ROOT
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close
from torch.utils.data import StackDataset

import tel_triton as tel

lightning = pytest.importorskip("lightning")
transformers = pytest.importorskip("transformers")

DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef)

# Far below the gradients' norm.
MAX_NORM = 1e-3


@pytest.fixture
def docs(tmp_path, monkeypatch):
    """The page's classes and functions, with 4 of Lightning's batches of random rows."""
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__}
    page = (ROOT / "docs/frameworks.md").read_text()
    for block in re.findall(r"^```python\n(.*?)^```", page, re.M | re.S):
        module = ast.parse(block)
        module.body = [node for node in module.body if isinstance(node, DEFINITIONS)]
        if "BertWithTrees" not in block:
            exec(compile(module, "frameworks.md", "exec"), namespace)
    namespace["x_train"] = torch.randn(512, 64)
    namespace["y_train"] = torch.randint(10, (512,))
    # On a GPU, two runs need not agree bit for bit.
    namespace["fit_with_lightning"] = partial(namespace["fit_with_lightning"], accelerator="cpu")
    namespace["make_trainer"] = partial(namespace["make_trainer"], use_cpu=True)
    return SimpleNamespace(**namespace)


def assert_same_state(model, expected):
    assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_lightning_resumes_with_accumulation(docs):
    unbroken = docs.fit_with_lightning(docs.LightningTrees(), accumulate_grad_batches=2)
    halfway = torch.load("lightning/epoch=0.ckpt")
    assert halfway["state_dict"]["trees.gamma_value"].item() == pytest.approx(0.1**0.5)

    resumed = docs.fit_with_lightning(
        docs.LightningTrees(), "lightning/epoch=0.ckpt", accumulate_grad_batches=2
    )
    assert resumed.trees.gamma == 0.1
    assert_same_state(resumed, unbroken)


def test_trainer_resumes_with_accumulation(docs):
    unbroken = docs.TrainerTrees()
    docs.make_trainer(unbroken, steps=12, gradient_accumulation_steps=2).train()

    resumed = docs.TrainerTrees()
    trainer = docs.make_trainer(resumed, steps=12, gradient_accumulation_steps=2)
    trainer.train(resume_from_checkpoint="trainer/checkpoint-10")
    assert resumed.trees.gamma == 0.1
    assert_same_state(resumed, unbroken)


def test_lightning_resumes_steering(docs):
    class Steered(docs.LightningTrees):
        def __init__(self):
            super().__init__()
            self.trees.target_leaves = 3

        def configure_optimizers(self):
            return torch.optim.Adam(tel.param_groups(self, lr=0.01))

    unbroken = docs.fit_with_lightning(Steered(), accumulate_grad_batches=2)
    resumed = docs.fit_with_lightning(
        Steered(), "lightning/epoch=0.ckpt", accumulate_grad_batches=2
    )
    assert unbroken.trees.gamma < 0.8
    assert_same_state(resumed, unbroken)


def test_trainer_resumes_steering(docs):
    def train(checkpoint=None):
        model = docs.TrainerTrees()
        model.trees.target_leaves = 3
        arguments = transformers.TrainingArguments(
            "trainer", max_steps=4, save_steps=2, gradient_accumulation_steps=2, use_cpu=True
        )
        rows = StackDataset(x=docs.x_train, labels=docs.y_train)
        transformers.Trainer(model, arguments, train_dataset=rows).train(checkpoint)
        return model

    unbroken = train()
    assert unbroken.trees.gamma < 0.8
    assert_same_state(train("trainer/checkpoint-2"), unbroken)


class Annealing(transformers.TrainerCallback):
    def __init__(self, scheduler):
        self.scheduler = scheduler

    def on_step_end(self, args, state, control, **_objects):
        self.scheduler.step(state.global_step)


@pytest.mark.parametrize("is_callback", [True, False])
def test_trainer_resumes_a_schedule_that_is_not_chained(docs, is_callback):
    def train(checkpoint=None):
        model = docs.TrainerTrees()
        arguments = transformers.TrainingArguments(
            "trainer", max_steps=4, save_steps=1, use_cpu=True
        )
        if is_callback:
            options = {"callbacks": [Annealing(tel.GammaScheduler(model, 0.1, 4))]}
        else:
            optimizer = torch.optim.Adam(tel.param_groups(model, 0.01))
            options = {"optimizers": (optimizer, tel.GammaScheduler(model, 0.1, 4, optimizer))}
        rows = StackDataset(x=docs.x_train, labels=docs.y_train)
        transformers.Trainer(model, arguments, train_dataset=rows, **options).train(checkpoint)
        return model

    unbroken = train()
    resumed = train("trainer/checkpoint-2")
    assert resumed.trees.gamma == 0.1
    assert_same_state(resumed, unbroken)


@pytest.fixture
def gradient_norms():
    """The norm of the gradients with which each step of any optimiser was taken."""
    norms = []

    def record(optimizer, _args, _kwargs):
        gradients = []
        for group in optimizer.param_groups:
            gradients += [parameter.grad for parameter in group["params"]]
        assert all(gradient.is_sparse for gradient in gradients)
        norm = torch.nn.utils.get_total_norm([gradient.to_dense() for gradient in gradients])
        norms.append(norm.item())

    handle = register_optimizer_step_post_hook(record)
    yield norms
    handle.remove()


needs_sparse_norms = pytest.mark.skipif(torch.__version__ < "2.14", reason="needs PyTorch 2.14")
with_and_without_the_override = pytest.mark.parametrize(
    "overrides", [True, pytest.param(False, marks=needs_sparse_norms)]
)


@with_and_without_the_override
def test_lightning_clips_sparse_gradients(docs, gradient_norms, overrides):
    model_class = docs.ClippedLightningTrees if overrides else docs.LightningTrees
    model = model_class(sparse_grad=True)
    docs.fit_with_lightning(model, gradient_clip_val=MAX_NORM, accumulate_grad_batches=2)
    assert gradient_norms == pytest.approx([MAX_NORM] * 4, rel=1e-3)


@with_and_without_the_override
@pytest.mark.parametrize("max_norm", [MAX_NORM, 0])
def test_trainer_clips_sparse_gradients(docs, gradient_norms, max_norm, overrides):
    model = docs.TrainerTrees(sparse_grad=True)
    trainer = docs.make_trainer(
        model, steps=3, max_grad_norm=max_norm, gradient_accumulation_steps=2
    )
    if overrides:
        docs.allow_sparse_gradients(trainer.accelerator)
    trainer.train()
    if max_norm:
        assert gradient_norms == pytest.approx([MAX_NORM] * 3, rel=1e-3)
    else:
        assert min(gradient_norms) > 10 * MAX_NORM
