"""Make Triton's interpreter faster, since the sparse walk's tests are bound by it, and its products truer."""

import dataclasses

import numpy as np
from triton.runtime import interpreter


def round_products_as_tensor_cores_do():
    """It multiplies in float32 whatever the precision asked for, where TF32 drops each operand's last 13 bits."""
    builder, dot = interpreter.InterpreterBuilder, interpreter.InterpreterBuilder.create_dot

    def truncated(tile):
        return interpreter.TensorHandle((tile.data.view(np.int32) & -0x2000).view(np.float32), tile.dtype)

    builder.create_dot = lambda self, a, b, *rest: dot(self, truncated(a), truncated(b), *rest)


def skip_idle_work():
    # It patches the whole language again on every call of a helper; once for each module and launch will do.
    patched_modules, function = set(), interpreter.InterpretedFunction
    call, run = function.__call__, function.run

    def call_helper(self, *args, **kwargs):
        if self.fn.__module__ in patched_modules:
            return self.rewrite()(*args, **kwargs)
        patched_modules.add(self.fn.__module__)
        return call(self, *args, **kwargs)

    def launch(self, *args, **kwargs):
        patched_modules.clear()
        return run(self, *args, **kwargs)

    function.__call__, function.run = call_helper, launch
    # It repeats each int32 operation in int64 for an overflow assertion that only debug mode looks at.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
