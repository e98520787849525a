"""The package under `torch.fx.symbolic_trace`.

That tracer runs a model on proxies, which have no shape, dtype or device to choose a backend by. So
each call of a layer or of a public function becomes one node, which makes the call when it is run.

The functions look for proxies themselves, since `torch.fx.wrap` misses a caller who has imported a
function by name.
"""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from torch.fx import Proxy

from ..routing import Routing
from .torch_internals import MODULE_CALL, record_method_in_fx


def find_proxy(arguments: Iterable[Any]) -> Proxy | None:
    """The first of these arguments that is a proxy, if any is."""
    for argument in arguments:
        if isinstance(argument, Proxy):
            return argument
    return None


def record_call(proxy: Proxy, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Add a call of a public function to the graph of this proxy, and return the result's proxy."""
    # A graph holds only plain values, and a routing's name describes it completely.
    if isinstance(kwargs.get("routing"), Routing):
        kwargs["routing"] = kwargs["routing"].name
    return proxy.tracer.create_proxy("call_function", function, args, kwargs)


def keep_whole(module_type: type[nn.Module], *methods: str) -> None:
    """Make a graph hold these modules themselves, as it holds those of `torch.nn`.

    Their settings can then still be changed, and their hooks run once in each call of the graph.

    Args:
        module_type: The modules' class. Its subclasses are kept whole too.
        *methods: The methods to record, beside a call of the module.
    """
    for method in (MODULE_CALL, *methods):
        record_method_in_fx(module_type, method)
