"""Patches that speed up Triton's interpreter, where the kernels' tests spend their time."""

import dataclasses
import functools

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def skip_idle_work():
    """Stop the interpreter from doing work that changes no result."""
    _patch_the_language_once_per_launch()
    _skip_overflow_checks()
    _reduce_xor_in_numpy()
    _remember_numpy_dtypes()


def _patch_the_language_once_per_launch():
    """The interpreter patches all of `triton.language` on every call of a helper function.

    Once for each module in each launch is enough.
    """
    function_class = interpreter.InterpretedFunction
    original_call = function_class.__call__
    original_run = function_class.run
    patched_modules = set()

    def call_helper(self, *args, **kwargs):
        if self.fn.__module__ in patched_modules:
            return self.rewrite()(*args, **kwargs)
        patched_modules.add(self.fn.__module__)
        return original_call(self, *args, **kwargs)

    def launch(self, *args, **kwargs):
        patched_modules.clear()
        return original_run(self, *args, **kwargs)

    function_class.__call__ = call_helper
    function_class.run = launch


def _skip_overflow_checks():
    """It repeats each int32 operation in int64, for an assertion that only debug mode makes."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _reduce_xor_in_numpy():
    """It has no fast way for `tl.xor_sum`, and interprets the reduction one element at a time."""
    original_reduce = interpreter.ReduceOps.generic_reduce

    def reduce(self, tensors):
        if self.combine_fn is not tl.standard._xor_combine:
            return original_reduce(self, tensors)
        (tensor,) = tensors
        result = np.bitwise_xor.reduce(tensor.handle.data, self.axis, keepdims=self.keep_dims)
        return self.to_tensor(result, tensor.dtype)

    interpreter.ReduceOps.generic_reduce = reduce


def _remember_numpy_dtypes():
    """It builds its table of dtypes again for every value that it computes."""
    look_up = interpreter._get_np_dtype
    look_up_once = functools.cache(look_up)

    def numpy_dtype(dtype):
        # Pointer types cannot be hashed, but they need no table.
        element = dtype.scalar
        return look_up(element) if element.is_ptr() else look_up_once(element)

    interpreter._get_np_dtype = numpy_dtype
