"""Does a TEL head give a small CNN a lower loss than one hidden layer, or a smaller size?

Protocol: tune each head once for validation loss, and then train it from each seed on all the
training images. The heads are:

    dense: One hidden layer.
    tel: The layer, straight to the logits.
    tel_hidden: The layer as the hidden layer.
    tel_small, dense_small: Tuning for loss ignores size. So these get as many trees or units as
        leave the network an eighth of the size of the tuned dense one, and at least one.

Columns, with a line for each image set, head and seed, beside the chosen settings:
    loss, accuracy: On the test images.
    parameters: Of the whole network.
    validation_loss: Of the search's best round.
    tuning_rows, tuning_epochs, rounds, tuning_cpu_seconds: The size and cost of the search.
"""

from functools import partial

from experiments import data
from experiments.run import Results, Run

from .search import fit_and_score, head_space, tune_head

OTHER_HEADS = ("tel", "tel_hidden", "tel_small", "dense_small")
# A network with a small head is at least this many times smaller than the tuned dense one.
SHRINK_FACTOR = 8


def measure(run: Run) -> Results:
    """For each image set, run the dense head first, since it sets the small heads' limit."""
    for dataset in run.budget.image_sets:
        dense_rows = list(run.each(task, [dataset], ["dense"]))
        yield from dense_rows
        max_parameters = dense_rows[0]["parameters"] // SHRINK_FACTOR
        yield from run.each(task, [dataset], OTHER_HEADS, [max_parameters])


def task(run: Run, dataset: str, head: str, max_parameters: int = 0) -> Results:
    """Tune one head, and then train and test it from each seed."""
    budget = run.budget
    space = head_space(head, budget, max_parameters)
    tuned = tune_head(run, dataset, head, space, fit_and_score)

    training, test = data.images(dataset, budget.max_images)
    trial = partial(fit_and_score, run, training, test, budget.cnn_epochs, tuned.best["settings"])
    for seed in range(budget.seeds):
        row = run.once(trial, seed=seed, **tuned.labels)
        del row["score"]
        yield row | {"validation_loss": tuned.best["loss"]} | tuned.cost
