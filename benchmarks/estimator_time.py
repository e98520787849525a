"""The untuned classifier's time to fit: python -m benchmarks.estimator_time"""

from collections.abc import Iterator
from time import perf_counter

from tel_triton.datasets import PMLB_CLASSIFICATION
from tel_triton.sklearn import TELClassifier

from .tables import Result, record, split


def measure() -> Iterator[Result]:
    x, _, y, _ = split(PMLB_CLASSIFICATION[0], seed=0)
    TELClassifier(max_steps=20).fit(x, y)  # a process's first fit also loads or compiles the kernels
    for dataset in PMLB_CLASSIFICATION:
        x, _, y, _ = split(dataset, seed=0)
        start = perf_counter()
        model = TELClassifier().fit(x, y)
        yield {"dataset": dataset, "rows": len(x), "steps": model.n_iter_, "seconds": perf_counter() - start}


if __name__ == "__main__":
    print(record("estimator_time", measure()).seconds.describe().round(2))
