"""The suite's workloads and their targets."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from tel_triton.bench.methods import Case
from tel_triton.bench.results import Row
from tel_triton.checks import MAX_DEPTH, check_count, check_gamma
from tel_triton.problem import Shape

# It is the same on every GPU workload, since at full precision accuracy comes before speed.
FLOAT32_TARGET = 2
MAP_DEPTHS = (4, 6, 8, 10, 12)
MAP_GAMMAS = (0.03, 0.3, 1, 2, 3, 10)


class Workload(NamedTuple):
    """A shape to measure with random weights, and what the layer should achieve on it.

    Attributes:
        name: What --workload and the results call it.
        rows: B.
        features: p.
        outputs: k.
        trees: T.
        depth: The depth of each tree.
        gamma: Logits have a standard deviation of about 1, so 0.1 is sparse and 100 is dense.
        bias: The standard deviation of the splits' biases. With 1, rows crowd into a few
            branches, as they do in trained trees.
        targets: By precision, the target for the speed-up over compiled dense PyTorch, forward
            and backward.
        mlp_target: The target for the speed-up over an MLP with as many parameters, in any
            precision.
        most_mb: A target for memory: the inputs and the peak together.
    """

    name: str
    rows: int
    features: int
    outputs: int
    trees: int
    depth: int
    gamma: float
    bias: float = 0.0
    targets: Mapping[str, float] = {}
    mlp_target: float | None = None
    most_mb: float | None = None

    @property
    def shape(self) -> Shape:
        """The five sizes."""
        return Shape(self.rows, self.features, self.outputs, self.trees, self.depth)

    def least_bytes(self, dtype: str) -> int:
        """Return the memory of the inputs, weights and outputs, with their gradients."""
        numbers = (self.rows + self.trees * 2**self.depth) * (self.features + self.outputs)
        itemsize = 2 if dtype in ("bfloat16", "float16") else 4
        return 2 * itemsize * numbers

    def case(self, device: torch.device, dtype: torch.dtype = torch.float32) -> Case:
        """Draw the tensors, with x ~ N(0, 1) and split weights ~ N(0, 1 / features).

        A bias of zeros is still added, and has a gradient.
        """
        torch.manual_seed(0)
        leaves = 2**self.depth
        splits = leaves - 1
        tensors = [
            torch.randn(self.rows, self.features, device=device),
            torch.randn(self.trees, splits, self.features, device=device) / self.features**0.5,
            torch.randn(self.trees, leaves, self.outputs, device=device),
            torch.randn(self.trees, splits, device=device) * self.bias,
        ]
        return Case([tensor.to(dtype) for tensor in tensors], self.gamma)

    def columns(self, precision: str) -> Row:
        """Return the columns that describe this workload in suite.csv."""
        return {
            "workload": self.name,
            **self.shape._asdict(),
            "gamma": self.gamma,
            "bias": self.bias,
            "most_mb": self.most_mb,
            "dtype": precision,
            "target": self.targets.get(precision),
            "mlp_target": self.mlp_target,
        }

    def without_targets(self) -> "Workload":
        """Return the same shape, for uses in which it is not judged."""
        return self._replace(targets={}, mlp_target=None, most_mb=None)

    def shortened(self) -> "Workload":
        """Cut the rows and trees, so that many checks can share a GPU. The kernels are the same."""
        return self._replace(rows=min(self.rows, 1024), trees=min(self.trees, 2))

    def tiny(self) -> "Workload":
        """Shrink it for a rehearsal. All get one shape, so that each kernel is compiled once."""
        return self._replace(rows=4, features=3, outputs=2, trees=1, depth=2)


def _targets(tf32: float, bfloat16: float) -> dict[str, float]:
    return {"bfloat16": bfloat16, "tf32": tf32, "float32": FLOAT32_TARGET}


def _cpu_workload(depth: int, gamma: float, target: float) -> Workload:
    return Workload(
        f"depth {depth}, gamma {gamma}",
        rows=256,
        features=32,
        outputs=4,
        trees=10,
        depth=depth,
        gamma=gamma,
        targets={"float32": target},
    )


# The targets are for an H100. "small" is judged by eager calls, and the others by CUDA graphs.
GPU = [
    # name, rows, features, outputs, trees, depth, gamma
    Workload("deep", 8192, 64, 8, 32, 10, 0.1, targets=_targets(tf32=70, bfloat16=40)),
    Workload("middle", 8192, 64, 8, 32, 10, 0.91, targets=_targets(tf32=25, bfloat16=20)),
    Workload("many-trees", 8192, 64, 8, 256, 6, 1, targets=_targets(tf32=7, bfloat16=7)),
    Workload("all-soft", 8192, 64, 8, 32, 8, 100, targets=_targets(tf32=7, bfloat16=6)),
    Workload("head", 4096, 1024, 100, 32, 6, 1, targets=_targets(tf32=1.2, bfloat16=1.7)),
    Workload("uneven", 8192, 100, 10, 32, 9, 1.2, bias=1, targets=_targets(tf32=12, bfloat16=8)),
    Workload("very-deep", 4096, 64, 8, 16, 14, 0.1, targets=_targets(tf32=300, bfloat16=110)),
    Workload("transformer", 16384, 1024, 1024, 1, 12, 0.1, targets=_targets(tf32=15, bfloat16=10)),
    Workload("soft-14", 4096, 64, 8, 16, 14, 0.6, targets=_targets(tf32=50, bfloat16=25)),
    Workload("soft-16", 4096, 32, 8, 4, 16, 0.52),
    Workload("ffn", 8192, 256, 256, 8, 8, 0.95, mlp_target=0.5),
    Workload("ffn-deep", 8192, 768, 768, 2, 12, 0.585, mlp_target=1.5),
    Workload("small", 256, 32, 4, 10, 4, 1, targets=_targets(tf32=2, bfloat16=2)),
    Workload("depth-20", 4096, 32, 8, 4, 20, 0.1, most_mb=2000),
]
CPU = [
    _cpu_workload(depth=4, gamma=1, target=2),
    _cpu_workload(depth=8, gamma=100, target=1),
    _cpu_workload(depth=10, gamma=1, target=10),
    _cpu_workload(depth=10, gamma=0.1, target=30),
    _cpu_workload(depth=12, gamma=0.1, target=60),
]


def find(text: str, table: list[Workload]) -> Workload:
    """Return the table's workload of that name, or a new one from "B,p,k,T,depth,gamma".

    Raises:
        ValueError: The text is neither, or its numbers are out of range.
    """
    by_name = {workload.name: workload for workload in table}
    if text in by_name:
        return by_name[text]

    numbers = text.split(",")
    if len(numbers) != 6:
        raise ValueError(f"it must be B,p,k,T,depth,gamma or one of {list(by_name)}, got {text!r}")
    rows, features, outputs, trees, depth = map(int, numbers[:5])
    gamma = float(numbers[5])
    check_count("each of B, p, k and T", min(rows, features, outputs, trees))
    check_count("depth", depth, MAX_DEPTH)
    check_gamma(gamma, torch.device("cpu"))
    return Workload(text, rows, features, outputs, trees, depth, gamma)


def sparsity_map(base: Workload) -> list[Workload]:
    """Return the *map*: the base's sizes at each depth and gamma of a grid, with no targets."""
    base = base.without_targets()._replace(name="map")
    return [base._replace(depth=depth, gamma=gamma) for depth in MAP_DEPTHS for gamma in MAP_GAMMAS]


def tenfold(base: Workload) -> list[Workload]:
    """Return the base, and the base with ten times its rows, trees or features, with no targets."""
    base = base.without_targets()
    return [
        base._replace(name=f"{base.name}: 1"),
        base._replace(name=f"{base.name}: 10 B", rows=10 * base.rows),
        base._replace(name=f"{base.name}: 10 T", trees=10 * base.trees),
        base._replace(name=f"{base.name}: 10 p", features=10 * base.features),
    ]
