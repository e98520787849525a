"""The optimiser group of a layer's splits, whose learning rate is scaled by gamma.

The output depends on the splits only through splits / gamma. So a step with the same effect is
gamma times as long. An adaptive optimiser's step is in proportion to its rate, which must therefore
scale as gamma. Plain SGD's step is also in proportion to the gradient, which scales as 1 / gamma,
so its rate must scale as gamma².
"""

from typing import Any

from torch import Tensor, nn

Group = dict[str, Any]

# Two more keys in a group of splits, which an optimiser's state_dict stores: the gamma that the
# rate was set for, and the power of gamma that the rate scales with.
GAMMA_KEY = "tel_gamma"
POWER_KEY = "tel_gamma_power"


def split_group(parameters: list[nn.Parameter], lr: float, gamma: float, adaptive: bool) -> Group:
    """An optimiser group for one layer's splits.

    Args:
        parameters: the parameters behind the splits.
        lr: their learning rate at gamma = 1.
        gamma: the layer's present gamma.
        adaptive: whether the optimiser's steps are independent of the gradient's size.
    """
    power = 1 if adaptive else 2
    return {
        "params": parameters,
        "lr": copy_rate(lr * gamma**power),
        GAMMA_KEY: gamma,
        POWER_KEY: power,
    }


def copy_rate(lr: float | Tensor) -> float | Tensor:
    """A learning rate that one group can own."""
    # Learning-rate schedulers change a tensor in place, so groups must not share one.
    if isinstance(lr, Tensor):
        return lr.clone()
    # `torch.load` refuses an optimiser's state that holds NumPy's numbers.
    return float(lr)
