"""One hash of source files, for every cache and results file that must know which code made it."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

SUFFIXES = (".py", ".json")


def hash_folder(folder: Path) -> str:
    """The hash of every source file in the folder and below it, as hexadecimal digits."""
    file_hashes = {}
    for path in folder.rglob("*"):
        if path.suffix in SUFFIXES and path.is_file():
            name = path.relative_to(folder).as_posix()
            file_hashes[name] = hash_contents(path.read_bytes())
    return combine(file_hashes)


def hash_contents(contents: bytes) -> str:
    """Git's own name for a file's contents, so that a commit's listing gives that commit's hash."""
    # Git may change the line endings when it checks out on Windows.
    contents = contents.replace(b"\r\n", b"\n")
    header = f"blob {len(contents)}\0".encode()
    return hashlib.sha1(header + contents, usedforsecurity=False).hexdigest()


def combine(file_hashes: Mapping[str, str]) -> str:
    """One hash from those of several files, by name."""
    listing = "".join(f"{file_hashes[name]} {name}\n" for name in sorted(file_hashes))
    return hashlib.sha256(listing.encode()).hexdigest()
