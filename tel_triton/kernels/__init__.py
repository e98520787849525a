"""The Triton kernels, each beside its launcher."""

import zlib
from pathlib import Path

_FOLDER = Path(__file__).parent
_FILES = [*sorted(_FOLDER.rglob("*.py")), _FOLDER / "tuned.json"]
STAMP = 1 + zlib.crc32(
    b"".join(map(Path.read_bytes, _FILES))
)  # of what may change a tape's size; never 0
