"""Which source made a measurement, in a form that needs no Git history on the machine that measured.

Results record a hash of the package's source. Any real clone can later find the commit with that source.
"""

import hashlib
import subprocess
from collections.abc import Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = "tel_triton"
SOURCE_SUFFIXES = (".py", ".json")
HASH_DIGITS = 12


def source_hash() -> str:
    """A hash of the names and contents of the running package's .py and .json files."""
    blob_ids = {}
    for path in (ROOT / PACKAGE).rglob("*"):
        if path.suffix in SOURCE_SUFFIXES and path.is_file():
            name = path.relative_to(ROOT).as_posix()
            blob_ids[name] = _blob_id(path)
    return _combine(blob_ids)


def commit_with_source(source_hash: str) -> str | None:
    """The newest commit in HEAD's history whose package has this hash, or None if there is none or no history."""
    for commit in git_lines("rev-list", "HEAD"):
        if source_hash_at(commit) == source_hash:
            return commit[:HASH_DIGITS]
    return None


def source_hash_at(commit: str) -> str:
    """What `source_hash` gives in a clean checkout of that commit."""
    blob_ids = {}
    for line in git_lines("ls-tree", "-r", commit, "--", PACKAGE):
        entry, name = line.split("\t")
        if name.endswith(SOURCE_SUFFIXES):
            blob_ids[name] = entry.split()[-1]
    return _combine(blob_ids)


def git_lines(*arguments: str) -> list[str]:
    """The output of a Git command in this checkout. It is empty if the command fails, or if there is no checkout."""
    # An installed copy may lie inside somebody else's repository, which Git would otherwise find.
    if not (ROOT / ".git").exists():
        return []
    command = ["git", "-c", "core.quotePath=false", *arguments]
    try:
        output = subprocess.check_output(command, cwd=ROOT, encoding="utf-8", stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return []
    return output.splitlines()


def _blob_id(path: Path) -> str:
    """Git's own name for the file's contents, so that a commit's hash can be had from its listing alone."""
    contents = path.read_bytes()
    contents = contents.replace(b"\r\n", b"\n")  # Git may change the line endings when it checks out on Windows
    header = f"blob {len(contents)}\0".encode()
    return hashlib.sha1(header + contents, usedforsecurity=False).hexdigest()


def _combine(blob_ids: Mapping[str, str]) -> str:
    listing = "".join(f"{blob_ids[name]} {name}\n" for name in sorted(blob_ids))
    return hashlib.sha256(listing.encode()).hexdigest()[:HASH_DIGITS]
