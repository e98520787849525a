"""However large a job is, its grids, offsets and memory stay within their limits."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tel_triton import dispatch
from tel_triton.problem import WORKSPACE_BYTES, Shape

pytest.importorskip("triton")

from tel_triton.bench import offline
from tel_triton.kernels.choice import choose
from tel_triton.kernels.runtime.job import Job


class PeakBytes(TorchDispatchMode):
    """Measures the most memory in new tensors. Unless it `frees` them, that is their total."""

    def __init__(self, frees=True):
        super().__init__()
        self.storages = weakref.WeakSet() if frees else set()
        self.peak = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if torch.is_tensor(result) and not function.is_view:
            self.storages.add(result.untyped_storage())
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.storages))
        return result


@pytest.mark.parametrize("backend", ["triton", "triton_sparse"])
@pytest.mark.parametrize(
    "shape",
    [
        # Rows reach up to 17 billion leaves.
        (65_536, 64, 8, 256, 10),
        # More trees, and then more tiles of rows, than a grid's second axis takes.
        (16, 4, 1000, 70_000, 1),
        (2**23 + 16, 256, 2, 1, 8),
        # Wide rows or outputs.
        (4096, 1024, 100, 320, 6),
        (1000, 8, 20_000, 64, 8),
        (3000, 22_000, 3, 3, 7),
        (30_000, 1000, 100, 8, 11),
        # The dense algorithm saves a large tape, and the sparse one is launched too.
        (1024, 1024, 100, 80, 8),
        (1024, 256, 10, 80, 10),
        (16_384, 1024, 10, 10, 8),
        (10_000, 256, 100, 50, 10),
        (8192, 64, 8, 64, 10),
        (8192, 128, 64, 48, 10),
        # The last chunk is ragged, and has fewer tiles to a program.
        (4232, 1248, 12, 8, 8),
        (479, 1438, 3, 270, 8),
        # Many rows.
        (60_000, 128, 32, 3, 12),
        (100_000, 100, 30, 1, 10),
        # Deep trees.
        (4096, 32, 8, 4, 18),
        (2001, 33, 5, 7, 14),
        (256, 100, 20, 10, 14),
        (307, 8, 47, 1, 18),
        (8192, 64, 8, 16, 16),
        # Compact lists, with narrow and wide parts of y, and with the largest trees.
        (4096, 64, 8, 16, 14),
        (4096, 64, 64, 8, 14),
        (30_000, 16, 1, 8, 13),
        (4096, 200, 100, 2, 14),
        (4096, 64, 32, 2, 16),
        (4096, 64, 8, 4, 16),
        # The most that one chunk holds with no side fused.
        (6000, 256, 256, 8, 8),
        (4096, 300, 300, 10, 8),
    ],
)
def test_grids_and_workspace_are_bounded(shape, backend, either_mode, dry_step, dry_launches):
    with PeakBytes() as memory:
        y, gradients = dry_step(shape, backend)
    for launch in dry_launches:
        (programs,) = launch.grid
        assert 0 < programs < 2**31
    inputs_and_gradients = 2 * sum(gradient.nbytes for gradient in gradients)
    assert memory.peak - y.nbytes - inputs_and_gradients <= WORKSPACE_BYTES


def test_many_large_trees_have_32_bit_offsets_and_save_their_tape(dry_step, dry_launches):
    dry_step((8192, 4096, 8, 130, 12), "triton_sparse")
    dry_step((8192, 64, 8, 16, 16))
    backwards = [
        launch.arguments for launch in dry_launches if launch.name == "sparse_backward_kernel"
    ]
    for arguments in backwards:
        tree_elements = arguments["FEATURES"] << arguments["DEPTH"]
        assert arguments["group_trees"] * tree_elements < 2**31
    assert backwards[-1]["has_tape"]


def test_a_chunk_that_is_mostly_row_lists_leaves_room_for_long_rounds(
    deterministic, dry_step, dry_launches
):
    dry_step((60_000, 16, 4, 50, 11), dtype=torch.bfloat16)
    assert len(dry_launches) < 2000


@pytest.mark.parametrize(
    "shape",
    [
        (8192, 64, 8, 32, 10),
        (8192, 64, 8, 64, 10),
        (8192, 128, 32, 32, 10),
        (30_000, 128, 32, 4, 10),
        (4096, 32, 4, 10, 12),
        (4096, 301, 7, 17, 9),
        (4096, 64, 8, 8, 13),
        (4096, 64, 8, 16, 14),
        (4096, 32, 8, 4, 16),
        (8192, 64, 8, 256, 6),
    ],
)
def test_a_replay_has_room_for_all_its_scratch_at_once(shape, dry_launches):
    problem = offline.meta_problem(Shape(*shape), torch.float32)
    algorithms, tape_bytes = choose(Job.of(problem), "triton")
    assert algorithms.sparse and algorithms.dense
    assert algorithms.is_replayable

    with PeakBytes(frees=False) as forward:
        y, saved = dispatch.forward(problem, "triton", keep=True)
    assert forward.peak - y.nbytes <= WORKSPACE_BYTES

    problem = problem._replace(gamma=saved[0])
    with PeakBytes(frees=False) as backward:
        gradients = dispatch.backward(problem, "triton", saved, y, [True] * 4)
    gradient_bytes = sum(gradient.nbytes for gradient in gradients)
    assert backward.peak + tape_bytes - gradient_bytes <= WORKSPACE_BYTES
