"""Training on two CPU ranks."""

import os

import torch
from cases import assert_close, python

from examples.sharded import Network


def torchrun(processes, module, *arguments):
    interface = "lo" if os.uname().sysname == "Linux" else "lo0"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": interface}
    launcher = (
        "torch.distributed.run",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    )
    python(
        "-m", *launcher, f"--nproc-per-node={processes}", "-m", module, *arguments, env=environment
    )


def test_two_processes_train_as_one_does(tmp_path):
    states = []
    for processes in (1, 2):
        torchrun(processes, "examples.distributed", path := tmp_path / f"{processes}.pt")
        states.append(torch.load(path))
    assert states[0]["gamma_value"] == 0.5
    assert states[0]["leaf_weight"].std() > 0.05  # it starts at 0.01
    assert_close(states[1].values(), states[0].values())


def test_a_sharded_model_trains_as_a_whole_one_does_and_resumes(tmp_path):
    """One launch serves every check, since starting the ranks takes longer than they do."""
    torchrun(2, "tests.recipes.on_two_ranks", tmp_path)
    whole, resumed = (torch.load(tmp_path / f"{name}.pt")["model"] for name in ("whole", "resumed"))
    torch.testing.assert_close(resumed, whole)
    model, x = Network(), torch.randn(500, 8)
    model.load_state_dict(resumed)
    assert model.head.gamma == 0.25
    assert (model(x)[0].argmax(1) == (x[:, 0] * x[:, 1] > 0)).float().mean() > 0.85
