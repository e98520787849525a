"""Turn a GPU run's archive into the committed results, their figures, and the docs' tables.

Each results file of the archive replaces its namesake in kernels/results/GPU whole, so no file
mixes two runs. The README then shows that GPU. With no OUT, everything is drawn again from the
results that are there.
"""

import argparse
import io
import json
import re
import shutil
import zipfile
from pathlib import Path

import pandas as pd
from measuring import archive, progress, rehearsal
from publishing import comparison, pages, readme_figure, suite_report

from tel_triton.bench import provenance, results, speed_summary

ROOT = Path(__file__).resolve().parents[1]
MAIN_JOB_FILES = [comparison.main_job_file(dtype) for dtype in comparison.DTYPES]
FILES = ["suite.csv", "rates.csv", *MAIN_JOB_FILES]
# The words of a device's name that its folder's name leaves out: the maker and the memory.
NOT_THE_MODEL = re.compile(r"nvidia|geforce|tesla|amd|\d+gb|hbm\w*")


def publish(out: Path, root: Path) -> str:
    """Copy an archive's results to their GPU's folder, labelled with the commit that they measured.

    Args:
        out: The folder that has the archive.
        root: The repository's root, or the folder that stands in for it.

    Returns:
        The name of the GPU's folder.

    Raises:
        ValueError: The archive is unreadable, has nothing to show, or is a rehearsal's and `root`
            is the repository. Nothing has been written then.
    """
    device, files = read_archive(out / archive.NAME)
    if device == rehearsal.LABEL and root == ROOT:
        raise ValueError(
            "a rehearsal's times must not reach the committed results; "
            "name another folder with --into"
        )
    files = {name: table for name, table in files.items() if is_worth_publishing(name, table)}
    if all(name == "rates.csv" for name in files):
        raise ValueError(
            f"{out / archive.NAME} has no times of the main job or of the targets; "
            "carry the run on first"
        )

    folder = folder_for(device, root)
    labels = commit_labels(list(files.values()))
    for name in FILES:
        path = folder / name
        if name in files:
            table = files[name]
            table["commit"] = sources(table).map(labels)
            path.parent.mkdir(parents=True, exist_ok=True)
            table.to_csv(path, index=False)
            print(f"Wrote {path}. Commit: {suite_report.commits(table)}.")
        elif path.exists():
            commits = suite_report.commits(results.read(path))
            print(f"Kept {path} from an earlier run. Commit: {commits}.")
    return folder.name


def read_archive(path: Path) -> tuple[str, dict[str, pd.DataFrame]]:
    """Return an archive's device, and its results files by name.

    The files are read as text, so that copying them changes no digit.
    """
    try:
        with zipfile.ZipFile(path) as packed:
            device = json.loads(packed.read(progress.FILE_NAME))["device"]
            contents = {name: packed.read(name) for name in FILES if name in packed.namelist()}
    except (OSError, KeyError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is not the archive of a GPU run: {error}") from error
    files = {
        name: pd.read_csv(io.BytesIO(text), dtype=str, na_filter=False)
        for name, text in contents.items()
    }
    for name, table in files.items():
        if set(table.device) != {device}:
            devices = ", ".join(table.device.unique())
            raise ValueError(f"the run was on {device}, but its {name} is from {devices}")
    return device, files


def is_worth_publishing(name: str, table: pd.DataFrame) -> bool:
    """Return whether a file has times for the docs. One without would replace one that has them."""
    if name == "rates.csv":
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


def sources(table: pd.DataFrame) -> pd.Series:
    """Return each line's hash of the code that ran. It is empty if an older archive has none."""
    return table.get("source", pd.Series("", index=table.index))


def commit_labels(tables: list[pd.DataFrame]) -> dict[str, str]:
    """Return the commit of each source hash in the tables, or why there is none.

    The run's own labels are not used, since its machine may have had another Git history.
    """
    labels = {}
    for source in pd.concat(map(sources, tables)).unique():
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
    # An earlier run may have had parts or dtypes that these results lack.
    for figure in folder.glob("*.png"):
        figure.unlink()
    if (folder / "suite.csv").exists():
        suite_report.write(results.read(folder / "suite.csv"), folder)
    for name in MAIN_JOB_FILES:
        path = folder / name
        if path.exists():
            speed_summary.save_figures(results.read(path), path.parent)
    comparisons = comparison.read_all(folder)
    if comparisons:
        drawn = readme_figure.draw(pages.for_figure(comparisons))
        drawn.savefig(folder / pages.FIGURE, dpi=speed_summary.DPI)
    print(f"Drew the report and figures in {folder}.")


def prepare(root: Path) -> None:
    """Copy both pages to `root` if it lacks them, and check that they have their markers."""
    if root != ROOT and root.is_relative_to(ROOT / pages.RESULTS):
        raise ValueError(
            f"--into must be outside {ROOT / pages.RESULTS}, which holds the committed results"
        )
    for name in (pages.README, pages.BENCHMARKS):
        page = root / name
        if not page.exists():
            page.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, page)
        pages.find_markers(page)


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
    root = options.into.resolve()
    try:
        prepare(root)
        if options.out is None:
            gpu = pages.readme_gpu(root)
            folders = pages.gpu_folders(root)
        else:
            gpu = publish(options.out, root)
            folders = [root / pages.RESULTS / gpu]
        texts = pages.updated(root, gpu)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    for folder in folders:
        redraw(folder)
    for page, text in texts.items():
        page.write_text(text, encoding="utf-8")
        print(f"Wrote {page}.")


if __name__ == "__main__":
    main()
