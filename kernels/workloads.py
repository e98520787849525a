"""The suite's workloads and their targets."""

from typing import NamedTuple

import torch

from tel_triton.bench.measure import Case


class Workload(NamedTuple):
    workload: str
    rows: int
    features: int
    outputs: int
    trees: int
    depth: int
    gamma: float
    target: float | None = None  # of "auto", forward and backward, as a multiple of the faster baseline's speed

    def case(self, device: torch.device, dtype: torch.dtype = torch.float32) -> Case:
        """x ~ N(0, 1) and splits ~ N(0, 1 / features). The bias is zero, but is added and has a gradient."""
        torch.manual_seed(0)
        leaves = 2**self.depth
        tensors = [
            torch.randn(self.rows, self.features, device=device),
            torch.randn(self.trees, leaves - 1, self.features, device=device) / self.features**0.5,
            torch.randn(self.trees, leaves, self.outputs, device=device),
            torch.zeros(self.trees, leaves - 1, device=device),
        ]
        return Case([tensor.to(dtype) for tensor in tensors], self.gamma)

    def tiny(self) -> "Workload":
        """Small enough for the interpreter."""
        return self._replace(rows=2, features=3, outputs=2, trees=1, depth=1 + self.depth // 10)


GPU = [
    Workload("deep", 8192, 64, 8, 32, 10, 0.1, 25),
    Workload("many trees", 8192, 64, 8, 256, 6, 1, 3),
    Workload("small", 256, 32, 4, 10, 4, 1, 1.5),  # judged with Python's time; the others by CUDA graph
    Workload("all soft", 8192, 64, 8, 32, 8, 100, 3),
    Workload("network head", 4096, 1024, 100, 32, 6, 1, 1.2),
    Workload("very deep", 4096, 64, 8, 16, 14, 0.1, 150),
    Workload("out of dense reach", 4096, 32, 8, 4, 20, 0.1),  # must run in 2 GB
]
CPU = [
    Workload(f"depth {depth}, gamma {gamma}", 256, 32, 4, 10, depth, gamma, target)
    for depth, gamma, target in [(4, 1, 2), (8, 100, 1), (10, 1, 10), (10, 0.1, 30), (12, 0.1, 60)]
]


def sparsity_map(base: Workload) -> list[Workload]:
    grid = [(depth, gamma) for depth in (4, 6, 8, 10, 12) for gamma in (0.03, 0.3, 1, 2, 3, 10)]
    return [base._replace(workload="map", depth=depth, gamma=gamma, target=None) for depth, gamma in grid]


def tenfold(base: Workload) -> list[Workload]:
    sizes = {
        "1": base,
        "10 B": base._replace(rows=10 * base.rows),
        "10 T": base._replace(trees=10 * base.trees),
        "10 p": base._replace(features=10 * base.features),
    }
    return [each._replace(workload=f"{base.workload}: {name}", target=None) for name, each in sizes.items()]
