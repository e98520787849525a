"""Run the experiment `transformer` at a GPU's sizes, into OUT/transformer or transformer-deep.

This is `python -m experiments transformer`, with the two options that the GPU run needs of a job.
Finished runs are kept in that folder, so the same command carries on after an interruption.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from measuring import rehearsal, stages

from experiments.budgets import STANDARD
from experiments.builtin.language.blocks import Trees
from experiments.builtin.language.sizes import SIZES, SMOKE, Sizes
from experiments.builtin.language.transformer import compare
from experiments.builtin.language.trial import Length, trial
from experiments.run import Run
from experiments.text import standard_library
from tel_triton.bench.cli.errors import reporting

REHEARSAL_SIZES = SMOKE._replace(
    model=SMOKE.model._replace(context=4, batch_size=1, scored_batches=1),
    trees=Trees(num_trees=1, depth=2, target_leaves=2, backend="triton"),
    other_targets=(),
)
REHEARSAL_BUDGET = replace(STANDARD, seeds=1)


def compile_kernels(sizes: Sizes, is_rehearsal: bool) -> None:
    """Train the trees for one step and score them, which launches every kernel that they need."""
    device = rehearsal.pick_device(is_rehearsal)
    one_step = Length(1, "steps")
    trial(device, standard_library(), sizes.model, sizes.trees, sizes.middle_rate, one_step, seed=0)


def run_experiment(folder: Path, sizes: Sizes, is_rehearsal: bool) -> None:
    """Write transformer.csv to the folder, which also keeps the finished trials."""
    budget = REHEARSAL_BUDGET if is_rehearsal else STANDARD
    run = Run("transformer", budget, rehearsal.pick_device(is_rehearsal), folder)
    run.check_files()
    run.check_trials()
    labels = {"device": rehearsal.LABEL} if is_rehearsal else {}
    file = run.save(row | labels for row in compare(run, standard_library(), sizes))
    print(f"wrote {file}, reusing {run.reused_trials} finished trials")


@reporting("train_transformer.py")
def main(argv: list[str] | None = None) -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--sizes", choices=stages.TRANSFORMER_FOLDERS, default="gpu")
    parser.add_argument(
        "--only-compile", action="store_true", help="fill Triton's cache; time nothing"
    )
    parser.add_argument("--rehearse", action="store_true", help=rehearsal.HELP)
    options = parser.parse_args(argv)
    rehearsal.check_triton_runs(options.rehearse)
    sizes = REHEARSAL_SIZES if options.rehearse else SIZES[options.sizes]
    if options.only_compile:
        compile_kernels(sizes, options.rehearse)
    else:
        folder = options.out / stages.TRANSFORMER_FOLDERS[options.sizes]
        run_experiment(folder, sizes, options.rehearse)


if __name__ == "__main__":
    main()
