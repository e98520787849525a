"""What a benchmark times: a method's step on a case.

A *case* is one set of inputs and weights.

A *method* is one way to compute the layer's output, or one of its size. Its name is one of:
    a backend ("auto", "triton_dense", ...)   the layer, with smooth-step routing, on that backend
    "logistic"                                the layer, with logistic routing
    "sparse_grad"                             the layer, with row-sparse gradients and LazyAdam
    "dense_compiled", "dense_eager"           `baseline.dense`, with and without torch.compile
    "mlp"                                     `baseline.mlp`, with as many parameters as the layer

A *step* is the work that is timed: one of `STEPS`, or `EIGHT_CALLS`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..functional import tree_ensemble
from ..optimizer import LazyAdam
from . import baseline
from .timing import Call

# The faster comes first, so that it is the one that runs if memory holds only one.
DENSE_BASELINES = ("dense_compiled", "dense_eager")
# It is not compiled, since its matrix products leave a compiler next to nothing to fuse.
MLP = "mlp"
BASELINES = (*DENSE_BASELINES, MLP)
# Methods that are the layer with other options. They run on the case's backend.
VARIANTS = ("logistic", "sparse_grad")
STEPS = ("forward", "forward_backward", "training_step")
# Forward and backward of eight layers under one `backward()`, as in a model. They share the cost of
# starting autograd, which on a GPU can be most of a single eager call's time.
EIGHT_CALLS = "eight_calls"
LAYERS = 8
PRECISIONS = ("float32", "tf32", "bfloat16", "float16")

# A baseline's memory for each row and leaf. Eager dense PyTorch was measured at 8 to 9 numbers, and
# the MLP at 3.
DENSE_NUMBERS_PER_LEAF = 12
MLP_NUMBERS_PER_LEAF = 4
# The most memory that a baseline may take on a CPU. On a GPU it may take two thirds.
BASELINE_CPU_BYTES = 4 * 10**9


class Case(NamedTuple):
    """The inputs and weights on which methods are compared.

    Attributes:
        tensors: x, split_weight, leaf_weight and split_bias, as `tree_ensemble` takes them.
        gamma: The width of the smooth step's band.
        backend: The backend of the methods in `VARIANTS`.
    """

    tensors: Sequence[Tensor]
    gamma: float
    backend: str = "auto"

    @property
    def x(self) -> Tensor:
        """The inputs, [rows, features]. They have the case's device and dtype."""
        return self.tensors[0]

    @property
    def row_leaf_pairs(self) -> int:
        """Rows times the leaves of all the trees, to which dense evaluation is proportional."""
        x, _, leaf_weight, _ = self.tensors
        trees, leaves, _ = leaf_weight.shape
        return len(x) * trees * leaves


@contextmanager
def precision(name: str) -> Iterator[torch.dtype]:
    """Within the block, allow TF32 in matrix products if `name` is "tf32", and else forbid it.

    Args:
        name: One of `PRECISIONS`.

    Yields:
        The dtype of tensors in that precision.
    """
    is_tf32 = name == "tf32"
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if is_tf32 else "highest")
    try:
        yield torch.float32 if is_tf32 else getattr(torch, name)
    finally:
        torch.set_float32_matmul_precision(before)


class Method:
    """One method, set up to run on one case.

    Args:
        case: The inputs and weights.
        name: A backend, or one of `VARIANTS` or `BASELINES`.

    Attributes:
        function: It maps `tensors` to the output, [rows, outputs].
        tensors: x, and the weights in this method's layout. Each requires a gradient.
        grad_y: The output's gradient, [rows, outputs], which is the same for every method.

    Raises:
        MemoryError: The method is a baseline, and the case is too large for it.
    """

    def __init__(self, case: Case, name: str) -> None:
        self.case = case
        self.name = name
        self.is_dense_baseline = name in DENSE_BASELINES
        self.has_sparse_grad = name == "sparse_grad"
        self.routing = "logistic" if name == "logistic" else "smooth_step"

        tensors = [tensor.detach() for tensor in case.tensors]
        x, _, leaf_weight, _ = tensors
        gamma = torch.tensor(float(case.gamma), device=x.device)
        if self.is_dense_baseline:
            _check_baseline_fits(case, DENSE_NUMBERS_PER_LEAF)
            self.function = self._dense_function(gamma)
            tensors = baseline.arrange(*tensors)
        elif name == MLP:
            _check_baseline_fits(case, MLP_NUMBERS_PER_LEAF)
            self.function = baseline.mlp
            tensors = [x, *baseline.draw_mlp_weights(x, leaf_weight)]
        else:
            self.function = self._layer_function(gamma)
        self.tensors = [tensor.requires_grad_() for tensor in tensors]

        outputs = leaf_weight.shape[2]
        generator = torch.Generator().manual_seed(0)
        self.grad_y = torch.randn(len(x), outputs, generator=generator).to(x)

    def call(self, step: str) -> Call:
        """Return a function of no arguments that runs `step`."""
        if step == EIGHT_CALLS:
            return self._new_eight_calls()
        if step == "training_step":
            return self._new_training_step()
        return getattr(self, step)

    def forward(self) -> Tensor:
        """Compute the output, without recording anything for a backward pass."""
        with torch.no_grad():
            return self.function(*self.tensors)

    def forward_backward(self) -> Sequence[Tensor]:
        """Compute the output, and return the gradients of all four tensors."""
        return torch.autograd.grad(self.function(*self.tensors), self.tensors, self.grad_y)

    def _new_eight_calls(self) -> Call:
        # The layers share the tensors' memory but not their gradients, which would need adding up.
        layers = [[each.detach().requires_grad_() for each in self.tensors] for _ in range(LAYERS)]
        every_tensor = [tensor for tensors in layers for tensor in tensors]

        def eight_calls() -> Sequence[Tensor]:
            outputs = [self.function(*tensors) for tensors in layers]
            return torch.autograd.grad(outputs, every_tensor, [self.grad_y] * LAYERS)

        return eight_calls

    def _new_training_step(self) -> Call:
        """A squared-error loss, its backward pass and Adam's update, on a copy of the tensors."""
        copies = [tensor.detach().clone().requires_grad_() for tensor in self.tensors]
        # x has a gradient, as it does inside a network, but the optimiser does not update it.
        x = copies[0]
        weights = copies[1:]

        # Adam does the same work at any learning rate, and at 0 the routing stays the case's.
        optimizer: torch.optim.Optimizer
        if self.has_sparse_grad:
            optimizer = LazyAdam(weights, lr=0)
        else:
            optimizer = torch.optim.Adam(weights, lr=0, fused=True, capturable=x.is_cuda)

        def training_step() -> None:
            torch.nn.functional.mse_loss(self.function(x, *weights), self.grad_y).backward()
            optimizer.step()
            # The gradients are freed last, so that the next step's peak memory includes them.
            optimizer.zero_grad()
            x.grad = None

        return training_step

    def _layer_function(self, gamma: Tensor) -> Callable[..., Tensor]:
        return partial(
            tree_ensemble,
            gamma=gamma,
            routing=self.routing,
            backend=self.case.backend if self.name in VARIANTS else self.name,
            sparse_grad=self.has_sparse_grad,
        )

    def _dense_function(self, gamma: Tensor) -> Callable[..., Tensor]:
        if self.name == "dense_eager":
            return partial(baseline.dense, gamma=gamma)
        x, _, leaf_weight, _ = self.case.tensors
        return partial(_compiled_baseline(x.shape, leaf_weight.shape, x.dtype), gamma=gamma)


def _check_baseline_fits(case: Case, numbers_per_leaf: int) -> None:
    if case.x.is_cuda:
        _, total_bytes = torch.cuda.mem_get_info(case.x.device)
        allowed_bytes = total_bytes // 3 * 2
    else:
        allowed_bytes = BASELINE_CPU_BYTES
    if numbers_per_leaf * case.x.itemsize * case.row_leaf_pairs > allowed_bytes:
        raise MemoryError


@lru_cache(maxsize=1)
def _compiled_baseline(
    x_shape: torch.Size, leaf_shape: torch.Size, dtype: torch.dtype
) -> Callable[..., Tensor]:
    """The arguments are only the cache's key: the baseline is compiled anew when they change."""
    # PyTorch compiles a function only eight times, so it must forget the earlier shapes.
    torch.compiler.reset()
    return torch.compile(baseline.dense, dynamic=False, fullgraph=True)
