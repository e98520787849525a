"""What each of a layer's inputs means in terms of a table's columns."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from math import inf
from typing import Any, Literal

import numpy as np
from numpy import ndarray


@dataclass(frozen=True)
class Term:
    """One input of the layer: (a function of one column - center) / scale. The function is, by kind:

    number     the value, clipped to [low, high]
    jump       1 if the value is above `low`
    category   1 if the value is `category`, whose code in the table is `low`
    effect     `effects` at the value's code: a mean of the target, which `category` names
    missing    1 if there is no value

    Where the value is missing, the others are `center`, which leaves the routing to the last.
    So are a category and an effect where the value is none of the known ones, which have the codes from 0.
    """

    column: int
    kind: Literal["number", "jump", "category", "effect", "missing"] = "number"
    low: float = -inf
    high: float = inf
    category: Hashable = None
    center: float = 0.0
    scale: float = 1.0
    effects: Any = field(default=None, compare=False, repr=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles of version 0.1.0 call a jump a step."""
        vars(self).update(state, kind="jump" if state["kind"] == "step" else state["kind"])

    def of(self, values: ndarray) -> ndarray:
        """The function, before centring and scaling. NaN where `center` has to stand in."""
        match self.kind:
            case "number":
                return values.clip(self.low, self.high)
            case "jump":
                return np.where(np.isnan(values), np.nan, values > self.low)
            case "category":
                return np.where(values >= 0, values == self.low, np.nan)
            case "effect":
                return np.append(self.effects, np.nan)[
                    np.where(values >= 0, values, -1).astype(int)
                ]
            case "missing":
                return np.isnan(values).astype(float)
