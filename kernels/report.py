"""Write OUT/report.md, with each target as met or missed, and its plots.

The results come from suite.csv, which may be in OUT or in the GPU run's archive there.
"""

import argparse
from pathlib import Path

from measuring import archive
from publishing import suite_report

from tel_triton.bench import results
from tel_triton.bench.cli import files
from tel_triton.bench.cli.errors import blaming, reporting


@reporting("report.py")
def main(argv: list[str] | None = None) -> None:
    """Run the command, which also prints the report."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    out = parser.parse_args(argv).out
    file = archive.find(out, "suite.csv")
    suite = results.read(file)
    with files.drafting(out) as drafts, blaming(str(file), "draw"):
        report = suite_report.write(suite, drafts)
    print(report)


if __name__ == "__main__":
    main()
