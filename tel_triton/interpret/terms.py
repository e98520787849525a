"""What each of a layer's inputs means in terms of a table's columns."""

from collections.abc import Hashable
from dataclasses import dataclass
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
    missing    1 if there is no value

    Where the value is missing, the first three are `center`, which leaves the routing to the fourth.
    So is a category where the value is none of the known ones, which have the codes from 0.
    """

    column: int
    kind: Literal["number", "jump", "category", "missing"] = "number"
    low: float = -inf
    high: float = inf
    category: Hashable = None
    center: float = 0.0
    scale: float = 1.0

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
            case "missing":
                return np.isnan(values).astype(float)
