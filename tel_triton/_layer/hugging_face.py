"""What the layer must know about Transformers' loader and Accelerate's offloading.

Neither package is imported.
"""

from torch import Tensor, nn

# `from_pretrained` sets this attribute on each tensor that it loads. It then visits each module,
# reads the same attribute there, calls the model's `_init_weights` if it is false, and sets it.
INITIALISED = "_is_hf_initialized"


def is_loaded(tensor: Tensor) -> bool:
    """Whether `from_pretrained` took this tensor from a checkpoint."""
    return getattr(tensor, INITIALISED, False)


def is_initialising() -> bool:
    """Whether Transformers is initialising a model, with an `nn.init` that skips what it loaded."""
    return nn.init.normal_.__module__.startswith("transformers.")


def offloaded_buffer(module: nn.Module, name: str) -> Tensor | None:
    """The copy of a buffer that Accelerate puts into the module before each call, if it does."""
    outer_hook = getattr(module, "_hf_hook", None)
    for hook in getattr(outer_hook, "hooks", [outer_hook]):
        if getattr(hook, "offload", False) and getattr(hook, "offload_buffers", False):
            return hook.weights_map[name]  # type: ignore[union-attr]
    return None
