"""The parts of README.md and docs/benchmarks.md that are generated from the GPUs' results.

In each page, that part lies between two HTML comments, its *markers*. Where a function takes
`root`, that is the repository's root, or the folder that stands in for it.
"""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from tel_triton.bench.cli.errors import CommandError, blaming
from tel_triton.bench.methods import EIGHT_CALLS
from tel_triton.bench.results import Row, markdown

from . import comparison
from .comparison import Comparison, sizes_in_words, speed_up_in_words, trees_in_words

README = "README.md"
BENCHMARKS = "docs/benchmarks.md"
RESULTS = "kernels/results"
FIGURE = "readme.png"
GENERATED = re.compile(
    r"<!-- kernels/publish.py writes this from (?P<folder>\S+) -->\n"
    r".*?"
    r"<!-- end of what kernels/publish.py writes -->\n",
    re.DOTALL,
)

# The README's table has these cases. It also has whichever gains least, so that it cannot show
# only the best.
README_WORKLOADS = ("head", "all-soft", "middle", "deep", "very-deep")
# Past depth 12, the baseline does not fit in 80 GB.
README_DEPTHS = (6, 10, 12)

MODE_HEADINGS = {
    "graph": "CUDA graph:<br>speed-up, and ms",
    "eager": "Eager call:<br>speed-up, and ms",
    EIGHT_CALLS: "Each of 8 eager calls:<br>speed-up, and ms",
}
MODE_PHRASES = {"graph": "in a CUDA graph", "eager": "in eager calls"}
# What a reader must know about an older commit's times, by commit and dtype. Remove a note when
# its results are replaced.
NOTES = {
    ("6f762ff", "float32"): (
        "These float32 figures are for sums that keep 18 of float32's 24 bits. "
        "The default is full float32 precision, which is slower\n"
        "and has not been timed."
    )
}


def gpu_folders(root: Path) -> list[Path]:
    """Return each GPU's folder of committed results."""
    return sorted(folder for folder in (root / RESULTS).glob("*/") if folder.name != "cpu")


def readme_gpu(root: Path) -> str:
    """Return the name of the GPU's folder that the README shows, which its first marker records."""
    return Path(find_markers(root / README)["folder"]).name


def find_markers(page: Path) -> re.Match[str]:
    """Return the match of the page's generated part, markers included, or raise CommandError."""
    with blaming(page, "read"):
        match = GENERATED.search(page.read_text(encoding="utf-8"))
    if match is None:
        raise CommandError(f"{page} has lost the two comments between which its results go")
    return match


def updated(root: Path, gpu: str) -> dict[Path, str]:
    """Return each page's new text by its path, with the README showing the folder named `gpu`."""
    readme = _with_section(root / README, f"{RESULTS}/{gpu}", _readme_section(root / RESULTS / gpu))
    sections = [_benchmarks_section(folder) for folder in gpu_folders(root)]
    benchmarks = _with_section(root / BENCHMARKS, RESULTS, "\n".join(filter(None, sections)))
    return {root / README: readme, root / BENCHMARKS: benchmarks}


def for_figure(comparisons: list[Comparison]) -> Comparison:
    """Choose what the README's figure shows.

    That is the first dtype that has times. In it, the main job is preferred to the suite.
    """
    dtype = min((each.dtype for each in comparisons), key=comparison.DTYPES.index)
    in_dtype = [each for each in comparisons if each.dtype == dtype]
    main_jobs = [each for each in in_dtype if each.is_main_job]
    return main_jobs[0] if main_jobs else in_dtype[0]


def _with_section(page: Path, folder: str, section: str) -> str:
    """The page's text with `section` between its markers, which name `folder` as the source."""
    match = find_markers(page)
    before = match.string[: match.start()]
    after = match.string[match.end() :]
    opening = f"<!-- kernels/publish.py writes this from {folder} -->\n"
    closing = "<!-- end of what kernels/publish.py writes -->\n"
    return f"{before}{opening}\n{section}\n{closing}{after}"


def _readme_section(folder: Path) -> str:
    """The figure, a table of a few cases, and a caption."""
    comparisons = comparison.read_all(folder)
    if not comparisons:
        raise CommandError(f"{RESULTS}/{folder.name} has no times for the README")
    drawn = for_figure(comparisons)
    # The README names one commit, so what an earlier run left in the folder appears only in
    # docs/benchmarks.md.
    same_run = [each for each in comparisons if each.commits == drawn.commits]
    # The suite's shapes differ more than the main job's, so they make the better table.
    suite = [each for each in same_run if not each.is_main_job]
    tabulated = next((each for each in suite if each.dtype == drawn.dtype), drawn)

    subject = "against tree depth" if drawn.is_main_job else f"on {len(drawn.cases)} shapes"
    alt_text = f"Time of tel-triton and of dense PyTorch {subject}: {drawn.device}, {drawn.dtype}"
    figure = f"![{alt_text}]({RESULTS}/{folder.name}/{FIGURE})\n"
    table = _table(tabulated, _readme_cases(tabulated), has_names=False)
    caption = [
        f"Forward and backward in {tabulated.dtype}, with {tabulated.weights}.",
        f"Each pair is tel-triton / {tabulated.baseline}.",
        f"Device: {tabulated.device}. Commit timed: {', '.join(tabulated.commits)}.",
    ]
    for other in suite:
        if other.dtype != tabulated.dtype:
            caption += _speed_up_range(other)
            caption += _notes(other)
    caption += _notes(tabulated)
    return "\n".join([figure, table, *caption, ""])


def _readme_cases(shown: Comparison) -> pd.DataFrame:
    cases = shown.cases
    if shown.is_main_job:
        is_chosen = (cases.sweep == "depth") & cases.depth.isin(README_DEPTHS)
        is_chosen |= (cases.sweep == "gamma") & (cases.gamma == cases.gamma.max())
    else:
        is_chosen = cases.workload.isin(README_WORKLOADS)
    speed_ups = cases[f"{shown.modes[0]}_speed_up"]
    is_chosen |= speed_ups == speed_ups.min()
    if not is_chosen.any():
        return cases
    return cases[is_chosen]


def _speed_up_range(shown: Comparison) -> list[str]:
    """A sentence with the least and the greatest speed-up in each mode, if there are any."""
    ranges = []
    for mode in shown.modes:
        speed_ups = shown.cases[f"{mode}_speed_up"].dropna()
        if len(speed_ups):
            least = speed_up_in_words(speed_ups.min())
            most = speed_up_in_words(speed_ups.max())
            ranges.append(f"{least} to {most} {MODE_PHRASES[mode]}")
    if not ranges:
        return []
    return [f"In {shown.dtype}, over all the shapes, the speed-up was {' and '.join(ranges)}."]


def _notes(shown: Comparison) -> list[str]:
    keys = [(commit, shown.dtype) for commit in shown.commits]
    return [NOTES[key] for key in keys if key in NOTES]


def _benchmarks_section(folder: Path) -> str:
    """A heading, a caption and a whole table for each of one GPU's comparisons."""
    link = f"../{RESULTS}/{folder.name}"
    paragraphs = []
    for shown in comparison.read_all(folder):
        commits = ", ".join(shown.commits)
        file = comparison.main_job_file(shown.dtype) if shown.is_main_job else "suite.csv"
        caption = [
            f"Each pair is tel-triton / {shown.baseline}. Commit timed: {commits}.",
            f"{shown.versions}. From [{file}]({link}/{file}).",
        ]
        if not shown.is_main_job:
            caption.append(
                f"[The suite's report]({link}/report.md) has each goal as met or missed."
            )
        caption += _notes(shown)
        paragraphs.append(f"### {shown.device}: {shown.dtype}, {shown.weights}\n")
        paragraphs.append("\n".join(caption) + "\n")
        paragraphs.append(_table(shown, shown.cases, has_names=not shown.is_main_job))
        if shown.is_main_job:
            figure = Path(file).with_suffix(".png").as_posix()
            paragraphs.append(f"![Time against depth and gamma]({link}/{figure})\n")
    return "\n".join(paragraphs)


def _table(shown: Comparison, cases: pd.DataFrame, has_names: bool) -> str:
    mlp_columns = [f"{mode}_mlp_speed_up" for mode in shown.modes]
    has_mlp = cases[mlp_columns].notna().any(axis=None)
    has_eight_calls = cases[f"{EIGHT_CALLS}_ms"].notna().any()
    modes = [*shown.modes, EIGHT_CALLS] if has_eight_calls else shown.modes
    lines = []
    for _, case in cases.iterrows():
        line: Row = {"Shape": f"{trees_in_words(case)}<br>{sizes_in_words(case)}"}
        line["Leaves reached"] = _number(case.leaves, missing="")
        for mode in modes:
            line[MODE_HEADINGS[mode]] = _times(case, mode)
        if has_mlp:
            heading = f"Speed-up over an MLP:<br>{', '.join(shown.modes)}"
            line[heading] = ", ".join(map(speed_up_in_words, case[mlp_columns].dropna()))
        line["Peak memory, MB"] = _pair(case, "peak_mb", "dense_peak_mb")
        if has_names:
            line["Workload"] = f"`{case.workload}`"
        if len(shown.commits) > 1:
            line["Commit"] = case.commit
        lines.append(line)
    return markdown(pd.DataFrame(lines))


def _times(case: pd.Series, mode: str) -> str:
    times = _pair(case, f"{mode}_ms", f"{mode}_dense_ms")
    speed_up = speed_up_in_words(case[f"{mode}_speed_up"])
    if not speed_up:
        return times
    return f"**{speed_up}**<br>{times}"


def _pair(case: pd.Series, layer_column: str, dense_column: str) -> str:
    layer = _number(case[layer_column], missing=case.status)
    dense = _number(case[dense_column], missing=case.dense_status)
    return f"{layer} / {dense}"


def _number(value: float, missing: str) -> str:
    """Three significant digits, or more where that many come before the point."""
    if np.isnan(value):
        return missing
    if round(value, 1) >= 100:
        return f"{value:,.0f}"
    return f"{value:#.3g}"
