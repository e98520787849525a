"""Patches that speed up Triton's interpreter, where the kernels' tests spend their time."""

import dataclasses

from triton.runtime import interpreter


def skip_idle_work():
    """Stop the interpreter from doing two things that change no result."""
    _patch_the_language_once_per_launch()
    _skip_overflow_checks()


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
