"""Turn a GPU run's archive into the committed results, their report and figures, and the tables of the docs.

Each results file of the archive replaces its namesake in kernels/results/GPU whole, so no file mixes two runs. The
README then shows that GPU. With no OUT, everything is drawn again from the results that are there.
"""

import argparse
import io
import json
import re
import shutil
import zipfile
from pathlib import Path

import archive
import comparison
import pages
import pandas as pd
import readme_figure
import rehearsal
import report

from tel_triton.bench import provenance, results, speed_figure

ROOT = Path(__file__).resolve().parents[1]
MAIN_JOB_FILES = [comparison.main_job_file(dtype) for dtype in comparison.DTYPES]
FILES = ["suite.csv", "rates.csv", *MAIN_JOB_FILES]
DPI = 200


def publish(out: Path, root: Path) -> str:
    """Copy the results of the archive in `out` to their GPU's folder under `root`, and return that folder's name."""
    device, files = read_archive(out / archive.NAME)
    if device == rehearsal.LABEL and root == ROOT:
        raise ValueError(
            "a rehearsal's times must not reach the committed results; name another folder with --into"
        )
    files = {name: table for name, table in files.items() if is_worth_publishing(name, table)}
    if not files.keys() - {"rates.csv"}:
        raise ValueError(
            f"{out / archive.NAME} has no times of the main job or of the targets; carry the run on first"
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
            print(f"Wrote {path}. Commit: {report.commits(table)}.")
        elif path.exists():
            print(f"Kept {path} from an earlier run. Commit: {report.commits(results.read(path))}.")
    return folder.name


def read_archive(path: Path) -> tuple[str, dict[str, pd.DataFrame]]:
    """The device, and the results files by name. They are read as text, so that copying changes no digit."""
    try:
        with zipfile.ZipFile(path) as packed:
            device = json.loads(packed.read("progress.json"))["device"]
            contents = {name: packed.read(name) for name in FILES if name in packed.namelist()}
    except (OSError, KeyError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is not the archive of a GPU run: {error}") from error
    files = {
        name: pd.read_csv(io.BytesIO(text), dtype=str, na_filter=False)
        for name, text in contents.items()
    }
    for name, table in files.items():
        if set(table.device) != {device}:
            raise ValueError(
                f"the run was on {device}, but its {name} is from {', '.join(table.device.unique())}"
            )
    return device, files


def is_worth_publishing(name: str, table: pd.DataFrame) -> bool:
    """A file that has no time of the layer for the docs would replace one that has."""
    if name == "rates.csv":
        return True
    measurements = results.read(io.StringIO(table.to_csv(index=False)))  # type: ignore[arg-type]
    comparisons = (
        comparison.of_suite(measurements)
        if name == "suite.csv"
        else [comparison.of_main_job(measurements)]
    )
    if any(each.modes for each in comparisons):
        return True
    print(f"Left out {name}, which has no time of the layer on the main job or the targets.")
    return False


def sources(table: pd.DataFrame) -> pd.Series:
    """Each line's hash of the code that ran. An archive from before there was one has none."""
    return table.get("source", pd.Series("", index=table.index))


def commit_labels(tables: list[pd.DataFrame]) -> dict[str, str]:
    """The commit of each source. The run's own label is not used, since its machine may have had another history."""
    labels = {}
    for source in pd.concat(map(sources, tables)).unique():
        if not source:
            labels[source] = "unknown (the run recorded no source hash)"
            continue
        commit = provenance.commit_with_source(source)
        if commit is None:
            labels[source] = f"none (no commit has the source {source})"
            print(
                f"No commit has the code that ran (source {source}). Commit that code, and publish again."
            )
        else:
            labels[source] = commit
    return labels


def folder_for(device: str, root: Path) -> Path:
    """h100 for "NVIDIA H100 80GB HBM3". If another model of GPU has that folder, the name keeps every word."""
    if device == rehearsal.LABEL:
        return root / pages.RESULTS / "rehearsal"
    words = re.findall(r"[a-z0-9]+", device.lower())
    model = [
        word for word in words if not re.fullmatch(r"nvidia|geforce|tesla|amd|\d+gb|hbm\w*", word)
    ]
    folder = root / pages.RESULTS / "-".join(model)
    for name in FILES:
        if (folder / name).exists() and results.read(folder / name).device[0] != device:
            return folder.with_name("-".join(words))
    return folder


def redraw(folder: Path) -> None:
    """The report and every figure of one GPU, from its results files."""
    # An earlier run may have had parts or dtypes that these results lack.
    for figure in folder.glob("*.png"):
        figure.unlink()
    if (folder / "suite.csv").exists():
        report.write(results.read(folder / "suite.csv"), folder)
    for name in MAIN_JOB_FILES:
        path = folder / name
        if path.exists():
            measurements = results.read(path)
            speed_figure.draw(measurements).savefig(path.with_name("speed.png"), dpi=DPI)
            speed_figure.draw_details(measurements).savefig(
                path.with_name("speed_details.png"), dpi=DPI
            )
    comparisons = comparison.read_all(folder)
    if comparisons:
        readme_figure.draw(pages.for_figure(comparisons)).savefig(folder / pages.FIGURE, dpi=DPI)
    print(f"Drew the report and figures in {folder}.")


def prepare(root: Path) -> None:
    """Give another folder than the repository its own copy of both pages, and check that they have their markers."""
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
