"""How each encoded feature, which is an input of the layer, is computed from a table's column."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from math import inf
from typing import Any, Literal

import numpy as np
from numpy import ndarray


@dataclass(frozen=True)
class Term:
    """One encoded feature: (a function of one column - center) / scale.

    Pickled estimators hold this class, so its name, fields and kinds are a stored format.

    | kind     | The function                                                          |
    |----------|-----------------------------------------------------------------------|
    | number   | the value, clipped to [low, high]. With both ends finite it is a ramp |
    | jump     | 1 if the value is above `low`, else 0                                 |
    | category | 1 if the value is the code `low`, else 0                              |
    | effect   | a target encoding: `effects[value]`                                   |
    | missing  | 1 if the value is missing, else 0                                     |

    Where the value is missing, the first four kinds give `center`, so the feature is 0 and the
    column's "missing" feature alone routes the row. "category" and "effect" also give `center`
    for an unknown category, whose code is negative.

    Attributes:
        column: the index of the column.
        kind: which function to apply.
        low, high: the function's bounds, threshold or code.
        category: what a rule prints: the category, or the name of a target encoding's mean.
        center, scale: the standardisation.
        effects: [categories], a target encoding's mean target for each code.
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
        # Pickles of version 0.1.0 call a jump a step.
        kind = "jump" if state["kind"] == "step" else state["kind"]
        vars(self).update(state, kind=kind)

    def unscaled(self, values: ndarray) -> ndarray:
        """Applies the function, without centring or scaling.

        Args:
            values: [rows], the column's numbers or codes, with NaN for missing values.

        Returns:
            [rows], with NaN where `center` has to stand in.
        """
        match self.kind:
            case "number":
                return values.clip(self.low, self.high)
            case "jump":
                return np.where(np.isnan(values), np.nan, values > self.low)
            case "category":
                return np.where(values >= 0, values == self.low, np.nan)
            case "effect":
                # Missing and unknown values get the index -1, which finds the appended NaN.
                codes = np.where(values >= 0, values, -1).astype(int)
                return np.append(self.effects, np.nan)[codes]
            case "missing":
                return np.isnan(values).astype(float)
