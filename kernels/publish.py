"""Turn a GPU run's archive into the committed results, their figures, and the docs' tables.

Each results file of the archive replaces its namesake in kernels/results/GPU whole, so no file
mixes two runs. The README then shows that GPU. With no OUT, everything is drawn again from the
results that are there. All this is done on a copy, so a failure leaves every file as it was.
"""

import argparse
import io
import json
import os
import re
import shutil
import zipfile
from pathlib import Path

import pandas as pd
from measuring import archive, progress, rehearsal, stages
from publishing import comparison, pages, readme_figure, suite_report

from paper_figures.__main__ import redraw as redraw_experiment
from tel_triton.bench import provenance, results, speed_summary
from tel_triton.bench.cli.errors import CommandError, blaming, reporting
from tel_triton.bench.cli.files import check_folder, drafting

ROOT = Path(__file__).resolve().parents[1]
MAIN_JOB_FILES = [comparison.main_job_file(dtype) for dtype in comparison.DTYPES]
TRANSFORMER_FILES = [f"{name}/transformer.csv" for name in stages.TRANSFORMER_FOLDERS.values()]
# The README and docs/benchmarks.md are written from these.
PAGE_FILES = ["suite.csv", *MAIN_JOB_FILES]
FILES = [*PAGE_FILES, "rates.csv", *TRANSFORMER_FILES]
# The words of a device's name that its folder's name leaves out: the maker and the memory.
NOT_THE_MODEL = re.compile(r"nvidia|geforce|tesla|amd|\d+gb|hbm\w*")


def publish(out: Path, root: Path, allows_rehearsal: bool) -> str:
    """Copy an archive's results to their GPU's folder, labelled with the commit that they measured.

    Args:
        out: The folder that has the archive.
        root: The folder that stands in for the repository's root.
        allows_rehearsal: Whether the archive may be a rehearsal's.

    Returns:
        The name of the GPU's folder.

    Raises:
        CommandError: The archive is unreadable, has nothing to show, or is a refused rehearsal.
    """
    device, files = read_archive(out / archive.NAME)
    if device == rehearsal.LABEL and not allows_rehearsal:
        raise CommandError(
            "a rehearsal's times must not reach the committed results; "
            "name another folder with --into"
        )
    files = {name: table for name, table in files.items() if is_worth_publishing(name, table)}
    folder = folder_for(device, root)
    has_times = any(name in files for name in PAGE_FILES)
    # The transformer's stage may run by itself, once the pages have this GPU's times.
    has_transformer = any(name in files for name in TRANSFORMER_FILES)
    if not (has_times or (has_transformer and comparison.read_all(folder))):
        raise CommandError(
            f"{out / archive.NAME} has no times of the main job or of the targets; "
            "carry the run on first"
        )

    labels = commit_labels(list(files.values()))
    for name in FILES:
        path = folder / name
        if name in files:
            table = files[name]
            table["commit"] = source_hashes(table).map(labels)
            path.parent.mkdir(parents=True, exist_ok=True)
            table.to_csv(path, index=False)
            print(f"Took {name} from the archive. Commit: {suite_report.commits(table)}.")
        elif path.exists():
            commits = suite_report.commits(results.read(path))
            print(f"Kept {name} from an earlier run. Commit: {commits}.")
    return folder.name


def read_archive(path: Path) -> tuple[str, dict[str, pd.DataFrame]]:
    """Return an archive's device, and its results files by name.

    The files are read as text, so that copying them changes no digit.
    """
    try:
        with zipfile.ZipFile(path) as packed:
            device = json.loads(packed.read(progress.FILE_NAME))["device"]
            names = [name for name in FILES if name in packed.namelist()]
            files = {name: results.read_as_text(zipfile.Path(packed, name)) for name in names}
    except (OSError, KeyError, json.JSONDecodeError, zipfile.BadZipFile) as error:
        raise CommandError(f"{path} is not the archive of a GPU run: {error}") from error
    for name, table in files.items():
        if set(table.device) != {device}:
            devices = ", ".join(table.device.unique())
            raise CommandError(f"{path}: the run was on {device}, but its {name} is from {devices}")
    return device, files


def is_worth_publishing(name: str, table: pd.DataFrame) -> bool:
    """Return whether a file has times for the docs. One without would replace one that has them."""
    if name not in PAGE_FILES:
        return True
    # The table is all text, so it is parsed again to get numbers.
    measurements = results.read(io.StringIO(table.to_csv(index=False)))
    if name == "suite.csv":
        comparisons = comparison.of_suite(measurements)
    else:
        comparisons = [comparison.of_main_job(measurements)]
    if any(each.modes for each in comparisons):
        return True
    print(f"Left out {name}, which has no time of the layer on the main job or the targets.")
    return False


def source_hashes(table: pd.DataFrame) -> pd.Series:
    """Return each line's hash of the code that ran. It is empty if an older archive has none."""
    return table.get("source_hash", pd.Series("", index=table.index))


def commit_labels(tables: list[pd.DataFrame]) -> dict[str, str]:
    """Return the commit of each source hash in the tables, or why there is none.

    The run's own labels are not used, since its machine may have had another Git history.
    """
    labels = {}
    for source in pd.concat(map(source_hashes, tables)).unique():
        if not source:
            labels[source] = "unknown (the run recorded no source hash)"
            continue
        commit = provenance.commit_with_source(source)
        if commit is None:
            labels[source] = f"none (no commit has the source {source})"
            print(
                f"No commit has the code that ran (source {source}). "
                "Commit that code, and publish again."
            )
        else:
            labels[source] = commit
    return labels


def folder_for(device: str, root: Path) -> Path:
    """Return the folder for a device's results, such as h100 for "NVIDIA H100 80GB HBM3".

    If another model of GPU already has that folder, the name keeps every word.
    """
    if device == rehearsal.LABEL:
        return root / pages.RESULTS / "rehearsal"
    words = re.findall(r"[a-z0-9]+", device.lower())
    model = [word for word in words if not NOT_THE_MODEL.fullmatch(word)]
    folder = root / pages.RESULTS / "-".join(model)
    for name in FILES:
        if (folder / name).exists() and results.read(folder / name).device[0] != device:
            return folder.with_name("-".join(words))
    return folder


def redraw(folder: Path) -> None:
    """Write the report and every figure in one GPU's folder, from its results files."""
    if (folder / "suite.csv").exists():
        suite_report.write(results.read(folder / "suite.csv"), folder)
    for name in MAIN_JOB_FILES:
        path = folder / name
        if path.exists():
            speed_summary.save_figures(results.read(path), path.parent)
    for name in TRANSFORMER_FILES:
        path = folder / name
        if path.exists():
            redraw_experiment("transformer", path.parent, path.parent)
    comparisons = comparison.read_all(folder)
    if comparisons:
        drawn = readme_figure.draw(pages.for_figure(comparisons))
        drawn.savefig(folder / pages.FIGURE, dpi=speed_summary.DPI)


def copy_inputs(root: Path, drafts: Path) -> None:
    """Check both pages and the GPUs' results under `root`, and copy them to `drafts`.

    A page that `root` lacks is taken from the repository.
    """
    for name in (pages.README, pages.BENCHMARKS):
        page = root / name if (root / name).exists() else ROOT / name
        pages.find_markers(page)
        _copy(page, drafts / name)
    for folder in pages.gpu_folders(root):
        for name in FILES:
            path = folder / name
            if path.exists():
                results.read(path)
                _copy(path, drafts / path.relative_to(root))
        with blaming(folder):
            comparison.read_all(folder)


def update(out: Path | None, drafts: Path, allows_rehearsal: bool) -> list[Path]:
    """Publish any archive in `out`, and draw. Return the folders that are drawn."""
    if out is None:
        gpu = pages.readme_gpu(drafts)
        folders = pages.gpu_folders(drafts)
    else:
        gpu = publish(out, drafts, allows_rehearsal)
        folders = [drafts / pages.RESULTS / gpu]
    for page, text in pages.updated(drafts, gpu).items():
        page.write_text(text, encoding="utf-8")
    for folder in folders:
        redraw(folder)
    return folders


def _copy(file: Path, to: Path) -> None:
    to.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(file, to)


@reporting("publish.py")
def main(argv: list[str] | None = None) -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "out", type=Path, nargs="?", metavar="OUT", help=f"the folder with the run's {archive.NAME}"
    )
    parser.add_argument(
        "--into",
        type=Path,
        default=ROOT,
        metavar="FOLDER",
        help="write here, not in the repository",
    )
    options = parser.parse_args(argv)
    root = Path(os.path.realpath(options.into))
    if root.is_relative_to(ROOT / pages.RESULTS):
        raise CommandError(
            f"--into must be outside {ROOT / pages.RESULTS}, which holds the committed results"
        )
    check_folder(root, [pages.README, pages.BENCHMARKS])
    origin = root / pages.RESULTS if options.out is None else options.out / archive.NAME

    with drafting(root) as drafts, blaming(origin, "publish"):
        copy_inputs(root, drafts)
        drawn = update(options.out, drafts, allows_rehearsal=root != ROOT)
        folders = [root / folder.relative_to(drafts) for folder in drawn]
        figures = {root / figure.relative_to(drafts) for figure in drafts.rglob("*.png")}

    for folder in folders:
        # An earlier run may have had parts or dtypes that these results lack.
        for figure in set(folder.glob("*.png")) - figures:
            figure.unlink()
        print(f"Wrote the results, report and figures in {folder}.")
    print(f"Wrote {root / pages.README} and {root / pages.BENCHMARKS}.")


if __name__ == "__main__":
    main()
