"""Launch every kernel on small, ragged shapes. This is the program for compute-sanitizer to run."""

import argparse
from typing import Any, NamedTuple
from unittest import mock

import torch
from measuring.workloads import Workload

import tel_triton as tel
from tel_triton.bench.cli.errors import reporting
from tel_triton.bench.environment import default_device


class SmallCase(NamedTuple):
    """A workload that is named for the code that it reaches, and the options to run it with."""

    workload: Workload
    backend: str = "triton"
    sum_trees: bool = True
    sparse_grad: bool = False


CASES = [
    # name, rows, features, outputs, trees, depth, gamma
    SmallCase(Workload("sparse", 19, 5, 3, 3, 2, 1), "triton_sparse"),
    SmallCase(Workload("sparse, full track", 3, 5, 3, 1, 8, 100), "triton_sparse", sum_trees=False),
    SmallCase(Workload("row-sparse", 19, 5, 3, 3, 6, 1), "triton_sparse", sparse_grad=True),
    SmallCase(Workload("dense, per tree", 19, 5, 3, 3, 2, 1), "triton_dense", sum_trees=False),
    SmallCase(Workload("row lists", 70, 5, 3, 1, 7, 1)),
    SmallCase(Workload("row lists, with rows in registers", 70, 37, 3, 1, 7, 1)),
    SmallCase(Workload("narrow rows, probed", 70, 5, 33, 1, 10, 0.1)),
    SmallCase(Workload("matrix products, probed", 5, 130, 65, 1, 7, 0.1)),
    SmallCase(Workload("matrix products, probed and found dense", 5, 130, 65, 1, 7, 100)),
    SmallCase(Workload("wide rows on row lists", 70, 130, 33, 1, 8, 2)),
    SmallCase(Workload("three tiers, probed, with flags", 5, 5, 3, 1, 13, 0.1)),
]
# Only large layers have compact lists, so this case runs with the limits below.
COMPACT_CASE = SmallCase(Workload("compact lists", 70, 5, 3, 1, 8, 2))
COMPACT_LIMITS: dict[str, Any] = {"TWO_TIER_DEPTH": 6, "MAX_TREE_BYTES": 0}


def run(case: SmallCase) -> None:
    """Run a case forward and backward, with atomics and then deterministically."""
    workload, backend, sum_trees, sparse_grad = case
    tensors = [tensor.requires_grad_() for tensor in workload.case(default_device()).tensors]
    for is_deterministic in (False, True):
        torch.use_deterministic_algorithms(is_deterministic, warn_only=True)
        y = tel.tree_ensemble(
            *tensors,
            gamma=workload.gamma,
            sum_trees=sum_trees,
            backend=backend,
            sparse_grad=sparse_grad,
        )
        for gradient in torch.autograd.grad(y.sum(), tensors):
            assert gradient.to_dense().isfinite().all()
    print(workload.name, "ran", flush=True)


def run_training_step() -> None:
    """Launch the kernels that steer gamma and, on a GPU, those of `LazyAdam`."""
    device = default_device()
    layer = tel.TreeEnsemble(
        5, 3, 3, 6, target_leaves=4, backend="triton_sparse", sparse_grad=True, device=device
    )
    optimizer = tel.LazyAdam(layer.parameters())
    layer(torch.randn(19, 5, device=device)).sum().backward()
    optimizer.step()
    assert layer.gamma != 1
    print("training step ran", flush=True)


@reporting("small_cases.py", also=(ValueError,))
def main(argv: list[str] | None = None) -> None:
    """Run every case."""
    argparse.ArgumentParser(description=__doc__).parse_args(argv)
    for case in CASES:
        run(case)
    with mock.patch.multiple("tel_triton.kernels.choice", **COMPACT_LIMITS):
        run(COMPACT_CASE)
    run_training_step()


if __name__ == "__main__":
    main()
