"""The parts of README.md and docs/benchmarks.md that are written from the GPUs' results, between two markers."""

import re
from pathlib import Path

import comparison
import numpy as np
import pandas as pd
from comparison import Comparison, sizes_in_words, speed_up_in_words, trees_in_words

from tel_triton.bench.results import Row, markdown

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

# The README's table has these cases, and also whichever gains least, so that it cannot show only the best.
README_WORKLOADS = ("head", "all-soft", "middle", "deep", "very-deep")
README_DEPTHS = (6, 10, 12)  # past 12, the baseline does not fit in 80 GB

MODE_HEADINGS = {
    "graph": "CUDA graph:<br>speed-up, and ms",
    "eager": "Eager call:<br>speed-up, and ms",
}
MODE_PHRASES = {"graph": "in a CUDA graph", "eager": "in eager calls"}
# What a reader must know about an older commit's times, by commit and dtype. A note goes when its results do.
NOTES = {
    ("6f762ff", "float32"): (
        "That run's float32 had 18-bit sums. Today's default has float32's full precision, which is more work for\n"
        "the tensor cores, and no GPU has timed it."
    )
}


def gpu_folders(root: Path) -> list[Path]:
    return sorted(folder for folder in (root / RESULTS).glob("*/") if folder.name != "cpu")


def readme_gpu(root: Path) -> str:
    """The name of the folder that the README shows, which its marker records."""
    return Path(find_markers(root / README)["folder"]).name


def find_markers(page: Path) -> re.Match[str]:
    match = GENERATED.search(page.read_text(encoding="utf-8"))
    if match is None:
        raise ValueError(f"{page} has lost the two comments between which its results go")
    return match


def updated(root: Path, gpu: str) -> dict[Path, str]:
    """The text that both pages should have, if the README shows the results in the folder named `gpu`."""
    readme = _with_section(root / README, f"{RESULTS}/{gpu}", _readme_section(root / RESULTS / gpu))
    sections = [_benchmarks_section(folder) for folder in gpu_folders(root)]
    benchmarks = _with_section(root / BENCHMARKS, RESULTS, "\n".join(filter(None, sections)))
    return {root / README: readme, root / BENCHMARKS: benchmarks}


def for_figure(comparisons: list[Comparison]) -> Comparison:
    """In the first dtype that has times, the main job if it has run, and else the suite."""
    return min(
        comparisons, key=lambda each: (comparison.DTYPES.index(each.dtype), not each.is_main_job)
    )


def _with_section(page: Path, folder: str, section: str) -> str:
    match = find_markers(page)
    before = match.string[: match.start()]
    after = match.string[match.end() :]
    opening = f"<!-- kernels/publish.py writes this from {folder} -->\n"
    closing = "<!-- end of what kernels/publish.py writes -->\n"
    return f"{before}{opening}\n{section}\n{closing}{after}"


def _readme_section(folder: Path) -> str:
    comparisons = comparison.read_all(folder)
    if not comparisons:
        raise ValueError(f"{folder} has no times for the README")
    drawn = for_figure(comparisons)
    # The README names one commit, so what an earlier run left in the folder appears only in docs/benchmarks.md.
    same_run = [each for each in comparisons if each.commits == drawn.commits]
    # The suite's shapes differ more than the main job's, so they make the better table.
    suite = [each for each in same_run if not each.is_main_job]
    tabulated = next((each for each in suite if each.dtype == drawn.dtype), drawn)

    subject = "against tree depth" if drawn.is_main_job else f"on {len(drawn.cases)} shapes"
    alternative = (
        f"Time of tel-triton and of dense PyTorch {subject}: {drawn.device}, {drawn.dtype}"
    )
    figure = f"![{alternative}]({RESULTS}/{folder.name}/{FIGURE})\n"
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
    return [
        NOTES[commit, shown.dtype] for commit in shown.commits if (commit, shown.dtype) in NOTES
    ]


def _benchmarks_section(folder: Path) -> str:
    paragraphs = []
    for shown in comparison.read_all(folder):
        link = f"../{RESULTS}/{folder.name}"
        file = comparison.main_job_file(shown.dtype) if shown.is_main_job else "suite.csv"
        caption = [
            f"Each pair is tel-triton / {shown.baseline}. Commit timed: {', '.join(shown.commits)}.",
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
            paragraphs.append(
                f"![Time against depth and gamma]({link}/{Path(file).with_suffix('.png').as_posix()})\n"
            )
    return "\n".join(paragraphs)


def _table(shown: Comparison, cases: pd.DataFrame, has_names: bool) -> str:
    lines = []
    for _, case in cases.iterrows():
        line: Row = {"Shape": f"{trees_in_words(case)}<br>{sizes_in_words(case)}"}
        line["Leaves reached"] = _number(case.leaves, missing="")
        for mode in shown.modes:
            line[MODE_HEADINGS[mode]] = _times(case, mode)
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
