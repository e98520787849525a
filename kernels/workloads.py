"""The suite's workloads and their targets."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from tel_triton.bench.measure import Case
from tel_triton.checks import MAX_DEPTH, check_count, check_gamma

FLOAT32_TARGET = (
    2  # the same on every workload, since at full precision accuracy comes before speed
)


class Workload(NamedTuple):
    workload: str
    rows: int
    features: int
    outputs: int
    trees: int
    depth: int
    gamma: float
    bias: float = (
        0.0  # its standard deviation: with 1, rows crowd into a few branches, as in trained trees
    )
    targets: Mapping[
        str, float
    ] = {}  # by dtype: the speed-up over compiled dense PyTorch, forward and backward
    most_mb: float | None = None  # a target too: for the inputs and the peak together

    def case(self, device: torch.device, dtype: torch.dtype = torch.float32) -> Case:
        """x ~ N(0, 1) and splits ~ N(0, 1 / features). A bias of zeros is still added, and has a gradient."""
        torch.manual_seed(0)
        leaves = 2**self.depth
        tensors = [
            torch.randn(self.rows, self.features, device=device),
            torch.randn(self.trees, leaves - 1, self.features, device=device) / self.features**0.5,
            torch.randn(self.trees, leaves, self.outputs, device=device),
            torch.randn(self.trees, leaves - 1, device=device) * self.bias,
        ]
        return Case([tensor.to(dtype) for tensor in tensors], self.gamma)

    def shortened(self) -> "Workload":
        """Few enough rows and trees for many float64 checks to share a GPU. The kernels compile the same."""
        return self._replace(rows=min(self.rows, 1024), trees=min(self.trees, 2))

    def tiny(self) -> "Workload":
        """For a rehearsal. One shape, so that each kernel is compiled once."""
        return self._replace(rows=4, features=3, outputs=2, trees=1, depth=2)


def _targets(tf32: float, bfloat16: float) -> dict[str, float]:
    return {"bfloat16": bfloat16, "tf32": tf32, "float32": FLOAT32_TARGET}


GPU = [  # the targets are for an H100
    Workload("deep", 8192, 64, 8, 32, 10, 0.1, targets=_targets(50, 30)),
    Workload("middle", 8192, 64, 8, 32, 10, 0.91, targets=_targets(30, 18)),
    Workload("many-trees", 8192, 64, 8, 256, 6, 1, targets=_targets(7, 5)),
    Workload("all-soft", 8192, 64, 8, 32, 8, 100, targets=_targets(7, 5)),
    Workload("head", 4096, 1024, 100, 32, 6, 1, targets=_targets(2.5, 1.1)),
    Workload("uneven", 8192, 100, 10, 32, 9, 1.2, bias=1, targets=_targets(10, 6)),
    Workload("very-deep", 4096, 64, 8, 16, 14, 0.1, targets=_targets(300, 110)),
    Workload("transformer", 16384, 1024, 1024, 1, 12, 0.1, targets=_targets(30, 7)),
    Workload(
        "small", 256, 32, 4, 10, 4, 1, targets=_targets(2, 2)
    ),  # judged with Python's time, the others by graph
    Workload("depth-20", 4096, 32, 8, 4, 20, 0.1, most_mb=2000),
]
CPU = [
    Workload(
        f"depth {depth}, gamma {gamma}", 256, 32, 4, 10, depth, gamma, targets={"float32": target}
    )
    for depth, gamma, target in [(4, 1, 2), (8, 100, 1), (10, 1, 10), (10, 0.1, 30), (12, 0.1, 60)]
]


def find(text: str, table: list[Workload]) -> Workload:
    """The table's workload of that name, or a new one from "B,p,k,T,depth,gamma"."""
    if text in (named := {each.workload: each for each in table}):
        return named[text]
    if len(numbers := text.split(",")) != 6:
        raise ValueError(f"it must be B,p,k,T,depth,gamma or one of {list(named)}, got {text!r}")
    (rows, features, outputs, trees, depth), gamma = map(int, numbers[:5]), float(numbers[5])
    check_count("each of B, p, k and T", min(rows, features, outputs, trees))
    check_count("depth", depth, MAX_DEPTH)
    check_gamma(gamma, torch.device("cpu"))
    return Workload(text, rows, features, outputs, trees, depth, gamma)


def sparsity_map(base: Workload) -> list[Workload]:
    grid = [(depth, gamma) for depth in (4, 6, 8, 10, 12) for gamma in (0.03, 0.3, 1, 2, 3, 10)]
    return [
        Workload("map", base.rows, base.features, base.outputs, base.trees, *cell, base.bias)
        for cell in grid
    ]


def tenfold(base: Workload) -> list[Workload]:
    base = base._replace(targets={}, most_mb=None)
    sizes = {
        "1": base,
        "10 B": base._replace(rows=10 * base.rows),
        "10 T": base._replace(trees=10 * base.trees),
        "10 p": base._replace(features=10 * base.features),
    }
    return [each._replace(workload=f"{base.workload}: {name}") for name, each in sizes.items()]
