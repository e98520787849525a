"""The feed-forward blocks that are compared. Each class holds a block's sizes, and builds it."""

from dataclasses import asdict, dataclass

from torch import Tensor, nn

import tel_triton as tel


@dataclass(frozen=True)
class MLP:
    """Two linear maps with a GELU between them."""

    units: int

    def build(self, width: int) -> nn.Module:
        return nn.Sequential(nn.Linear(width, self.units), nn.GELU(), nn.Linear(self.units, width))


@dataclass(frozen=True)
class SwiGLU:
    """A gated MLP, which has the parameters of a plain one with 1.5 times the units."""

    units: int

    def build(self, width: int) -> nn.Module:
        return _SwiGLU(width, self.units)


@dataclass(frozen=True)
class Trees:
    """The layer, with these arguments."""

    num_trees: int
    depth: int
    target_leaves: float
    backend: str = "auto"

    def build(self, width: int) -> nn.Module:
        return tel.TreeEnsemble(width, width, **asdict(self))


Block = MLP | SwiGLU | Trees


class _SwiGLU(nn.Module):
    def __init__(self, width: int, units: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, units)
        self.up = nn.Linear(width, units)
        self.down = nn.Linear(units, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))
