"""The decorators that compile a kernel, and the cache that keeps it on disk.

Numba's own cache watches only the file that defines a kernel, although the code of everything that
the kernel calls is compiled into it. This cache watches all of `cpu/`, and all of the folder that
defines the kernel, with their subfolders. A kernel must use no function or constant of the package
from anywhere else, or an edit there would leave it stale.
"""

import hashlib
import logging
import pickle
import uuid
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache

from ..source_hash import hash_folder

# "contract" allows fused multiply-adds. The rest of fastmath would assume that there is no NaN.
FASTMATH_FLAGS = ("contract",)
CPU_FOLDER = Path(__file__).parent


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function with Numba at its first call, and cache the machine code on disk.

    Args:
        function: It runs without the GIL, checks no bounds, and cannot allocate an array.

    Returns:
        A Numba dispatcher, which Python and other kernels can call.
    """
    return _compile(function, FASTMATH_FLAGS, _folder_of(function))


def summing_kernel(function: Callable[..., Any]) -> Any:
    """As `kernel`, but the compiler may reorder a sum, so that it can use vectors."""
    return _compile(function, (*FASTMATH_FLAGS, "reassoc"), _folder_of(function))


def wrapping_kernel(function: Callable[..., Any], wrapped: Any) -> Any:
    """As `kernel`, for a function that has the kernel `wrapped` compiled into it.

    The cache watches the folder of `wrapped`, which may be outside `cpu/`.
    """
    return _compile(function, FASTMATH_FLAGS, _folder_of(wrapped.py_func))


def _compile(function: Callable[..., Any], flags: tuple[str, ...], folder: Path) -> Any:
    dispatcher = numba.njit(
        function,
        nogil=True,
        # This spares a check on each division.
        error_model="numpy",
        # Kernels allocate nothing, so they need no Numba runtime. Its atomic reference counts would
        # make threads contend for each array that they share.
        _nrt=False,
        fastmath=set(flags),
        no_cfunc_wrapper=True,
    )
    _ignore_literal_types(dispatcher)
    try:
        dispatcher._cache = _DiskCache(function, _stamp(folder))
    except RuntimeError:
        _warn_once(
            "has no folder to cache CPU kernels in, so each process compiles them. "
            "Name one in NUMBA_CACHE_DIR."
        )
    return dispatcher


def _ignore_literal_types(dispatcher: Any) -> None:
    """Or else a variable that starts as a constant would cost a compilation for that constant."""
    get_call_template = dispatcher.get_call_template

    def get_plain_call_template(types: Any, named_types: Any) -> Any:
        plain_types = tuple(numba.types.unliteral(each) for each in types)
        return get_call_template(plain_types, named_types)

    dispatcher.get_call_template = get_plain_call_template


def _folder_of(function: Callable[..., Any]) -> Path:
    """The folder to watch for this function. For anything under `cpu/`, it is `cpu/` itself."""
    folder = Path(function.__code__.co_filename).parent
    return CPU_FOLDER if folder.is_relative_to(CPU_FOLDER) else folder


@cache
def _stamp(folder: Path) -> bytes:
    """Identifies the code that a kernel in this folder is made from, as it was first imported."""
    folder_hash = hash_folder(folder).encode()
    if folder == CPU_FOLDER:
        return numba.__version__.encode() + b" " + folder_hash
    return _stamp(CPU_FOLDER) + b" " + folder_hash


@cache
def _warn_once(message: str) -> None:
    logging.getLogger("tel_triton").warning("tel_triton %s", message)


class _DiskCache(FunctionCache):
    """One file for each signature and kind of processor. A stale or damaged one is compiled again.

    A file holds the stamp and then the pickled kernel. It is compressed for the sake of zlib's
    checksum, since LLVM would run damaged machine code.
    """

    def __init__(self, function: Callable[..., Any], stamp: bytes) -> None:
        super().__init__(function)
        self._stamp = stamp

    def _path(self, signature: Any, codegen: Any) -> Path:
        description = repr((signature, codegen.magic_tuple()))
        key = hashlib.sha256(description.encode()).hexdigest()[:16]
        return Path(self.cache_path, f"{self._impl.filename_base}.{key}.nbc")

    def _load_overload(self, signature: Any, context: Any) -> Any:
        path = self._path(signature, context.codegen())
        with suppress(OSError, zlib.error):
            content = zlib.decompress(path.read_bytes())
            if content.startswith(self._stamp):
                pickled = content.removeprefix(self._stamp)
                return self._impl.rebuild(context, pickle.loads(pickled))
        _warn_once(
            "is compiling CPU kernels. "
            "Each takes some seconds at first use, and is then cached on disk."
        )
        return None

    def _save_overload(self, signature: Any, compiled: Any) -> None:
        path = self._path(signature, compiled.codegen)
        # Another process may be reading the old file, so the new one replaces it in one step.
        unfinished = path.with_suffix(f".{uuid.uuid4().hex}")
        with suppress(OSError):
            pickled = numba.core.serialize.dumps(self._impl.reduce(compiled))
            unfinished.write_bytes(zlib.compress(self._stamp + pickled, level=1))
            unfinished.replace(path)
