"""The decorators that compile a kernel, and the cache that keeps it on disk.

Numba's own cache watches only the file that defines a kernel, though the code of all that it calls is compiled in.
This one watches every file in this folder, so kernels must use nothing from outside it.
"""

import hashlib
import logging
import pickle
import uuid
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache

from ..source_hash import hash_folder

FLAGS = ("contract",)  # not all of fastmath, which assumes that there is no NaN
STAMP = f"{numba.__version__} {hash_folder(Path(__file__).parent)}".encode()


@cache
def _say_once(message: str) -> None:
    logging.getLogger("tel_triton").warning("tel_triton %s", message)


class _Cache(FunctionCache):
    """One file for each signature and kind of processor. A stale or damaged one is compiled again."""

    def _file(self, signature: Any, codegen: Any) -> Path:
        key = hashlib.sha256(repr((signature, codegen.magic_tuple())).encode()).hexdigest()[:16]
        return Path(self.cache_path, f"{self._impl.filename_base}.{key}.nbc")

    def _load_overload(self, signature: Any, context: Any) -> Any:
        with suppress(
            OSError, zlib.error
        ):  # zlib is here for its checksum: LLVM would run damaged machine code
            content = zlib.decompress(self._file(signature, context.codegen()).read_bytes())
            if content.startswith(STAMP):
                return self._impl.rebuild(context, pickle.loads(content[len(STAMP) :]))
        _say_once(
            "is compiling CPU kernels. Each takes some seconds at first use, and is then cached on disk."
        )
        return None

    def _save_overload(self, signature: Any, compiled: Any) -> None:
        file = self._file(signature, compiled.codegen)
        unfinished = file.with_suffix(
            f".{uuid.uuid4().hex}"
        )  # another process may be reading the old file
        with suppress(OSError):
            unfinished.write_bytes(
                zlib.compress(STAMP + numba.core.serialize.dumps(self._impl.reduce(compiled)), 1)
            )
            unfinished.replace(file)


def _compile(function: Callable[..., Any], flags: tuple[str, ...]) -> Any:
    # Kernels allocate nothing, so they do without Numba's runtime, whose atomic reference counts would make
    # threads fight over each array that they share. The "numpy" error model spares a check on each division.
    dispatcher = numba.njit(
        function,
        nogil=True,
        error_model="numpy",
        _nrt=False,
        fastmath=set(flags),
        no_cfunc_wrapper=True,
    )
    # Called with a variable that starts as a constant, a kernel would be compiled for that constant too.
    call_template = dispatcher.get_call_template
    dispatcher.get_call_template = lambda types, named: call_template(
        tuple(map(numba.types.unliteral, types)), named
    )
    try:
        dispatcher._cache = _Cache(function)
    except RuntimeError:
        _say_once(
            "has no folder to cache CPU kernels in, so each process compiles them. Name one in NUMBA_CACHE_DIR."
        )
    return dispatcher


kernel = partial(_compile, flags=FLAGS)
summing_kernel = partial(
    _compile, flags=(*FLAGS, "reassoc")
)  # may reorder a sum, so that it vectorises
