"""Make Triton's interpreter faster, since the kernels' tests are bound by it."""

import dataclasses

from triton.runtime import interpreter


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
