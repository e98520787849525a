"""The programs in examples/, and other ways of sharding, on two CPU ranks."""

import os

import torch
from cases import assert_close, python

from examples.sharded import Network


def torchrun(module, argument, num_processes):
    """Run a module on CPU ranks that talk only over the loopback interface."""
    loopback = "lo" if os.uname().sysname == "Linux" else "lo0"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": loopback}
    options = [
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={num_processes}",
    ]
    python("-m", "torch.distributed.run", *options, "-m", module, argument, env=environment)


def test_two_processes_train_as_one_does(tmp_path):
    def trained_state(num_processes):
        path = tmp_path / f"{num_processes}.pt"
        torchrun("examples.distributed", path, num_processes)
        return torch.load(path)

    on_one = trained_state(1)
    assert on_one["gamma_value"] == 0.5
    # The leaves start with a standard deviation of 0.01.
    assert on_one["leaf_weight"].std() > 0.05
    assert_close(trained_state(2).values(), on_one.values())


def test_a_sharded_model_trains_as_a_whole_one_does_and_resumes(tmp_path):
    # One launch runs every check in on_two_ranks.py, since starting the ranks takes longer.
    torchrun("tests.recipes.on_two_ranks", tmp_path, num_processes=2)
    whole = torch.load(tmp_path / "whole.pt")["model"]
    resumed = torch.load(tmp_path / "resumed.pt")["model"]
    torch.testing.assert_close(resumed, whole)

    model = Network()
    model.load_state_dict(resumed)
    assert model.head.gamma == 0.25
    x = torch.randn(500, 8)
    has_same_signs = x[:, 0] * x[:, 1] > 0
    logits, _ = model(x)
    assert (logits.argmax(1) == has_same_signs).float().mean() > 0.85
