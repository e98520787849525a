"""Write OUT/report.md, with each target as met or missed, and its plots.

The results come from suite.csv, which may be in OUT or in the GPU run's archive there.
"""

import argparse
from pathlib import Path

from measuring import archive
from publishing import suite_report


def main(argv: list[str] | None = None) -> None:
    """Run the command, which also prints the report."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    out = parser.parse_args(argv).out
    try:
        suite = archive.read(out, "suite.csv")
    except FileNotFoundError as error:
        parser.error(str(error))
    print(suite_report.write(suite, out))


if __name__ == "__main__":
    main()
