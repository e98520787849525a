"""Which source code made a measurement.

The machine that measures may have no Git history, so results record a hash of the package's
source. Any real clone can later find the commit that has that source.
"""

import subprocess
from pathlib import Path

from ..source_hash import SUFFIXES, combine, hash_folder

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = "tel_triton"
HASH_DIGITS = 12


def source_hash() -> str:
    """Return a hash of the names and contents of the running package's .py and .json files."""
    return hash_folder(ROOT / PACKAGE)[:HASH_DIGITS]


def commit_with_source(source_hash: str) -> str | None:
    """Return the newest commit in HEAD's history whose package has this hash, if there is one."""
    for commit in git_lines("rev-list", "HEAD"):
        if source_hash_at(commit) == source_hash:
            return commit[:HASH_DIGITS]
    return None


def source_hash_at(commit: str) -> str:
    """Return what `source_hash` gives in a clean checkout of that commit."""
    blob_ids = {}
    for line in git_lines("ls-tree", "-r", commit, "--", PACKAGE):
        # A line is "MODE TYPE ID<tab>PATH".
        entry, name = line.split("\t")
        if name.endswith(SUFFIXES):
            blob_ids[name.removeprefix(f"{PACKAGE}/")] = entry.split()[-1]
    return combine(blob_ids)[:HASH_DIGITS]


def git_lines(*arguments: str) -> list[str]:
    """Run Git in this checkout, and return its output: nothing if it fails or there is none."""
    # An installed copy may lie inside somebody else's repository, which Git would otherwise find.
    if not (ROOT / ".git").exists():
        return []
    command = ["git", "-c", "core.quotePath=false", *arguments]
    try:
        output = subprocess.check_output(
            command, cwd=ROOT, encoding="utf-8", stderr=subprocess.DEVNULL
        )
    except (OSError, subprocess.CalledProcessError):
        return []
    return output.splitlines()
