"""Launch every kernel on small, ragged shapes: the program to run under compute-sanitizer."""

import torch
from workloads import Workload

import tel_triton as tel

CASES = [
    (Workload("the walk", 19, 5, 3, 3, 2, 1), "triton_sparse", True),
    (Workload("a tape that fills", 3, 5, 3, 1, 8, 100), "triton_sparse", False),
    (Workload("blocks, per tree", 19, 5, 3, 3, 2, 1), "triton_dense", False),
    (Workload("lists", 70, 5, 3, 1, 7, 1), "triton", True),
    (Workload("lists, with rows in registers", 70, 37, 3, 1, 7, 1), "triton", True),
    (Workload("narrow rows, probed", 70, 5, 33, 1, 10, 0.1), "triton", True),
    (Workload("products, probed", 5, 130, 65, 1, 7, 0.1), "triton", True),
    (Workload("the same, going dense", 5, 130, 65, 1, 7, 100), "triton", True),
    (Workload("wide rows on lists", 70, 130, 33, 1, 8, 2), "triton", True),
    (Workload("three tiers, probed, with flags", 5, 5, 3, 1, 13, 0.1), "triton", True),
]

if __name__ == "__main__":
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for workload, backend, sum_trees in CASES:
        tensors = [tensor.requires_grad_() for tensor in workload.case(device).tensors]
        for is_deterministic in (False, True):
            torch.use_deterministic_algorithms(is_deterministic, warn_only=True)
            y = tel.tree_ensemble(
                *tensors, gamma=workload.gamma, sum_trees=sum_trees, backend=backend
            )
            assert all(
                gradient.isfinite().all() for gradient in torch.autograd.grad(y.sum(), tensors)
            )
        print(workload.workload, "ran", flush=True)
