"""A CUDA graph's replay runs no Python. Whatever relies on Python must still be right, or refuse the capture.

Most tests run twice: on a GPU, and on a simulated graph that replays PyTorch's operators on the CPU.
"""

from contextlib import contextmanager
from functools import partial

import pytest
import torch
from cases import assert_close
from torch import Tensor, nn
from torch.optim import lr_scheduler
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import tel_triton as tel
from tel_triton._layer import gamma_history

each_kind = pytest.mark.parametrize("reentrant", [False, True])


class SimulatedGraph(TorchDispatchMode):
    """Records operators with their very tensors, as a CUDA graph records kernels with their addresses."""

    is_capturing = False

    def __init__(self):
        super().__init__()
        self.calls = []
        self.overwritten = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise AssertionError("a tensor's value cannot be read during a capture")
        for declared, value in zip(operator._schema.arguments, arguments, strict=False):
            if declared.is_write:
                self.overwritten += [(tensor, tensor.clone()) for tensor in tree_leaves(value)]
        results = operator(*arguments, **(options or {}))
        if operator.namespace != "profiler" and not operator.is_view:
            # Autograd takes over a gradient only if nothing else refers to it, so the graph keeps aliases.
            kept = [
                result.detach() if isinstance(result, Tensor) else result
                for result in tree_leaves(results)
            ]
            self.calls.append((partial(operator, *arguments, **(options or {})), kept))
        return results

    @contextmanager
    def capture(self):
        SimulatedGraph.is_capturing = True
        try:
            with self:
                yield
        finally:
            SimulatedGraph.is_capturing = False
            for tensor, before in reversed(self.overwritten):  # a capture does no work
                tensor.data.copy_(before)

    @torch.no_grad()
    def replay(self):
        for call, kept in self.calls:
            for old, new in zip(kept, tree_leaves(call()), strict=True):
                if isinstance(old, Tensor):
                    old.data.copy_(new)


class SimulatedGraphs:
    device = "cpu"

    def capture(self, work):
        graph = SimulatedGraph()
        with graph.capture():
            result = work()
        return graph, result


class RealGraphs:
    device = "cuda"

    def __init__(self):
        self.stream = torch.cuda.Stream()

    def capture(self, work):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self.stream):
            result = work()
        return graph, result


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def graphs(request, monkeypatch):
    if request.param == "real":
        real = RealGraphs()
        torch.cuda.synchronize()
        # A node's backward runs on its forward's stream, so the warm-ups and the captures all share one.
        with torch.cuda.stream(real.stream):
            yield real
        torch.cuda.synchronize()
        return
    for module in ("groups", "history", "optimizer", "schedule"):
        monkeypatch.setattr(
            f"tel_triton.{module}.is_capturing",
            lambda _: SimulatedGraph.is_capturing,
            raising=False,
        )
    monkeypatch.setitem(
        torch.optim.Adam.__init__.__globals__,
        "_get_capturable_supported_devices",
        lambda **_: ["cpu"],
    )
    yield SimulatedGraphs()


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def make_layer(device):
    torch.manual_seed(0)
    layer = tel.TreeEnsemble(3, 2, 2, 2, gamma=2.0, device=device)
    nn.init.normal_(layer.leaf_weight)
    return layer


def make_batch(device):
    return torch.randn(5, 3, device=device, requires_grad=True)


def loss_of(layer, x):
    return layer(x).square().sum()


def gradient_at(gamma, x):
    layer = make_layer(x.device)
    layer.gamma = gamma
    x = x.detach().requires_grad_()
    loss_of(layer, x).backward()
    return x.grad


class Identity(torch.autograd.Function):
    """It takes a node's number even with gradients off, as a model's own autograd Functions do."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def checkpointed(layer, reentrant):
    """The checkpointed loss as a function of x, warmed up. A capture cannot read the generator's state."""
    options = {"use_reentrant": reentrant, "preserve_rng_state": False}
    forward = partial(checkpoint, lambda x: loss_of(layer, Identity.apply(x)), **options)
    forward(make_batch(layer.leaf_weight.device)).backward()
    return forward


# Activation checkpointing.


@each_kind
def test_a_backward_graph_recomputes_with_the_gamma_of_its_forward_graph(graphs, reentrant):
    layer = make_layer(graphs.device)
    forward = checkpointed(layer, reentrant)
    x = make_batch(graphs.device)
    forward_graph, loss = graphs.capture(partial(forward, x))
    layer.gamma = (
        5.0  # neither a change nor a call between the two captures may leave its mark on them
    )
    with torch.no_grad():
        layer(x)
    backward_graph, _ = graphs.capture(loss.backward)
    for gamma in (0.7, 1.3):
        layer.gamma = gamma
        forward_graph.replay()
        layer.gamma = 9.0
        backward_graph.replay()
        assert_close([x.grad], [gradient_at(gamma, x)])


@each_kind
def test_batches_in_flight_in_graphs_of_their_own_keep_their_gammas(graphs, reentrant):
    layer = make_layer(graphs.device)
    forward = checkpointed(layer, reentrant)
    gammas = (0.7, 1.3, 3.0)
    batches = [make_batch(graphs.device) for _ in gammas]
    forwards = [graphs.capture(partial(forward, x)) for x in batches]
    backwards = [graphs.capture(loss.backward) for _, loss in forwards]
    for gamma, (graph, _) in zip(gammas, forwards, strict=True):
        layer.gamma = gamma
        graph.replay()
    for graph, _ in backwards:
        graph.replay()
    assert_close([x.grad for x in batches], list(map(gradient_at, gammas, batches)))


@each_kind
def test_a_replay_that_sets_gamma_between_an_eager_forward_and_its_backward(graphs, reentrant):
    layer = make_layer(graphs.device)
    forward = checkpointed(layer, reentrant)
    halve, _ = graphs.capture(lambda: setattr(layer, "gamma", layer.gamma_value / 2))
    for gamma in (2.0, 1.0):
        x = make_batch(graphs.device)
        loss = forward(x)
        halve.replay()
        loss.backward()
        assert_close([x.grad], [gradient_at(gamma, x)])
    assert layer.gamma == 0.5


@each_kind
def test_a_pass_whose_gamma_is_forgotten_is_refused(graphs, reentrant, monkeypatch):
    monkeypatch.setattr(gamma_history, "MOST_CHANGES", 3)
    layer = make_layer(graphs.device)
    forward = checkpointed(layer, reentrant)
    graphs.capture(lambda: setattr(layer, "gamma", 1.0))
    losses = [forward(make_batch(graphs.device)) for _ in range(5)]
    losses[2].backward()
    for loss in losses[:2]:
        with pytest.raises(RuntimeError, match="at most 3 calls of the layer apart"):
            loss.backward()


# Optimisers and schedules.


class Training:
    def __init__(self, device, lr, weight_decay=0.0, follows_gamma=True):
        self.layer = make_layer(device)
        self.x = make_batch(device).detach()
        self.optimizer = tel.LazyAdam(tel.param_groups(self.layer, lr, weight_decay=weight_decay))
        self.gamma_scheduler = tel.GammaScheduler(
            self.layer, 0.5, 4, self.optimizer if follows_gamma else None
        )

    def step(self):
        self.optimizer.zero_grad()
        loss_of(self.layer, self.x).backward()
        self.optimizer.step()


def assert_refused(graphs, work, message):
    """The error is caught inside the capture, so that the capture still ends in good order."""

    def attempt():
        torch.zeros(1, device=graphs.device)  # PyTorch warns of an empty graph
        with pytest.raises(RuntimeError, match=message):
            work()

    graphs.capture(attempt)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("follows_gamma", "weight_decay"), [(True, 0.0), (False, 0.5)])
def test_replayed_training_follows_both_schedulers(graphs, follows_gamma, weight_decay, dtype):
    def train(is_graphed):
        lr = torch.tensor(0.05, dtype=dtype, device=graphs.device)
        training = Training(graphs.device, lr, weight_decay, follows_gamma)
        rate_scheduler = lr_scheduler.ExponentialLR(training.optimizer, 0.5)
        training.step()
        step = training.step
        if is_graphed:
            graph, _ = graphs.capture(training.step)
            step = graph.replay
        for _ in range(3):
            rate_scheduler.step()
            training.gamma_scheduler.step()
            step()
        return [parameter.detach().clone() for parameter in training.layer.parameters()]

    assert_close(train(is_graphed=True), train(is_graphed=False))


def test_a_captured_step_follows_a_gamma_that_was_given_as_a_tensor(graphs):
    def train(is_graphed):
        training = Training(graphs.device, torch.tensor(0.05, device=graphs.device))
        training.step()
        training.layer.gamma = torch.tensor(1.5, device=graphs.device)
        step = training.step
        if is_graphed:
            graph, _ = graphs.capture(training.step)
            step = graph.replay
        training.layer.gamma = torch.tensor(0.75, device=graphs.device)
        step()
        return [parameter.detach().clone() for parameter in training.layer.parameters()]

    assert_close(train(is_graphed=True), train(is_graphed=False))


def test_a_strided_weight_is_replayed_at_any_rate(graphs):
    def train(is_graphed):
        weight = nn.Parameter(torch.ones(2, 3, device=graphs.device).T)
        weight.grad = torch.eye(
            2, 3, device=graphs.device
        ).T  # its zeros stand for nodes that no row reaches
        lr = torch.tensor(0.1, device=graphs.device)
        optimizer = tel.LazyAdam([weight], lr, weight_decay=0.5)
        optimizer.step()
        step = optimizer.step
        if is_graphed:
            graph, _ = graphs.capture(optimizer.step)
            step = graph.replay
        for rate in (0.0, 0.3):
            lr.fill_(rate)
            step()
        return [weight.detach().clone()]

    assert_close(train(is_graphed=True), train(is_graphed=False))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("float rate", "a rate that no scheduler could change"),
        ("first step", "its first step"),
        ("sparse gradient", "sparse gradients"),
        ("earlier sparse gradient", "sparse gradients"),
        ("cycled betas", "cycle_momentum=False"),
        ("cast", "after loading, moving or casting"),
    ],
)
def test_lazy_adam_refuses_what_a_replay_would_get_wrong(graphs, fault, message):
    weight = nn.Parameter(torch.ones(4, 3, device=graphs.device))
    lr = 0.1 if fault == "float rate" else torch.tensor(0.1, device=graphs.device)
    optimizer = tel.LazyAdam([weight], lr)
    weight.grad = torch.ones_like(weight)
    if fault == "earlier sparse gradient":
        weight.grad = weight.grad.to_sparse(1)
    if fault != "first step":
        optimizer.step()
    if fault == "cast":
        weight.grad = None
        weight.data = weight.data.double()
    weight.grad = torch.ones_like(weight)
    if fault == "sparse gradient":
        weight.grad = weight.grad.to_sparse(1)
    if fault == "cycled betas":
        lr_scheduler.OneCycleLR(optimizer, 0.1, 10)
    assert_refused(graphs, optimizer.step, f"cannot capture LazyAdam with .*{message}")


@pytest.mark.parametrize("fault", [{"lr": 0.05}, {"weight_decay": 0.1}])
def test_a_rate_that_could_not_follow_gamma_is_refused_and_left_unscaled(graphs, fault):
    model = nn.ModuleList([make_layer(graphs.device), make_layer(graphs.device)])
    optimizer = torch.optim.Adam(
        tel.param_groups(model, torch.tensor(0.05, device=graphs.device)), fused=True
    )
    optimizer.param_groups[1].update(fault)
    tel.GammaScheduler(model, 0.5, 4, optimizer)
    rate = optimizer.param_groups[0]["lr"]
    assert_refused(graphs, optimizer.step, "the splits' rate can follow gamma only if")
    assert optimizer.param_groups[0]["lr"] is rate


def test_a_gamma_scheduler_refuses_to_step_in_a_capture(graphs):
    scheduler = tel.GammaScheduler(make_layer(graphs.device), 0.5, 4)
    assert_refused(graphs, scheduler.step, "outside the CUDA graph")
    assert scheduler.last_step == 0


# torch.compile, whose mode="reduce-overhead" makes graphs of its own.


def test_compiled_code_keeps_the_history_out_of_cuda_graphs():
    layer = make_layer("cpu")
    operators = []

    def note_operators(graph, _inputs):
        operators.extend(
            node.target for node in graph.graph.nodes if "tel_triton" in str(node.target)
        )
        return graph

    @torch.compile(backend=note_operators, fullgraph=True)
    def step(x, gamma):
        layer.gamma = gamma
        return layer(x)

    step(make_batch("cpu"), torch.tensor(0.5))
    overloads = [getattr(operator, "default", operator) for operator in operators]
    is_left_out = {
        overload.name(): torch.Tag.cudagraph_unsafe in overload.tags for overload in overloads
    }
    assert is_left_out == {
        "tel_triton::record_change": True,
        "tel_triton::gamma_in_force": True,
        "tel_triton::forward_with_memo": False,
    }


def test_the_gamma_to_keep_is_made_outside_cuda_graphs():
    makers = []

    def note_maker(graph, _inputs):
        (result,) = graph.graph.output_node().args[0]
        makers.append(str(result.target))
        return graph

    change = torch.compile(gamma_history.change_gamma, backend=note_maker, fullgraph=True)
    assert change(torch.ones((), dtype=torch.float64), torch.tensor(0.5)) == 0.5
    assert makers == ["tel_triton.record_change"]


@pytest.mark.gpu
def test_reduce_overhead_with_gamma_set_in_compiled_code():
    layer = make_layer("cuda")
    loss_of(
        layer, make_batch("cuda")
    ).backward()  # the first call checks the kernels, which a capture cannot do
    layer.zero_grad()

    @torch.compile(mode="reduce-overhead", fullgraph=True)
    def forward(x, gamma):
        layer.gamma = gamma
        return loss_of(layer, x)

    for gamma in (0.75, 1.25, 3.0, 1.5, 0.5):  # a warm-up, a capture, and then replays
        torch.compiler.cudagraph_mark_step_begin()
        x = make_batch("cuda")
        (gradient,) = torch.autograd.grad(forward(x, torch.tensor(gamma, device="cuda")), x)
        assert_close([gradient], [gradient_at(gamma, x)])
    # The next step of any compiled code takes back the pool, and with it every tensor that a graph returned.
    torch.compiler.cudagraph_mark_step_begin()
    torch.compile(lambda x: x.sin(), mode="reduce-overhead")(torch.ones(8, device="cuda"))
    assert layer.gamma == 0.5
    assert float(layer.given_gamma) == 0.5


@pytest.mark.gpu
def test_reduce_overhead_with_gamma_set_between_a_checkpointed_forward_and_its_backward():
    layer = make_layer("cuda")
    loss_of(
        layer, make_batch("cuda")
    ).backward()  # the first call checks the kernels, which a capture cannot do
    layer.zero_grad()

    @torch.compile(mode="reduce-overhead", fullgraph=True)
    def forward(x):
        return checkpoint(lambda x: loss_of(layer, x.clone()), x, use_reentrant=False)

    for gamma in (0.75, 1.25, 3.0, 1.5, 0.5):  # a warm-up, a capture, and then replays
        torch.compiler.cudagraph_mark_step_begin()
        x = make_batch("cuda")
        layer.gamma = gamma
        loss = forward(x)
        layer.gamma = 9.0
        (gradient,) = torch.autograd.grad(loss, x)
        assert_close([gradient], [gradient_at(gamma, x)])
