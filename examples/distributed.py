"""Data-parallel training with DistributedDataParallel, on GPUs if there are any and else on CPUs.

    torchrun --standalone --nproc-per-node 2 examples/distributed.py layer.pt

It learns whether two features have the same sign, and saves the layer's state_dict in layer.pt.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

import tel_triton as tel

STEPS = 50

if torch.cuda.is_available():
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}")
    backend = "nccl"
else:
    device = torch.device("cpu")
    backend = "gloo"

# Every rank makes the same rows and the same layer.
torch.manual_seed(0)
x = torch.randn(1024, 8, device=device)
y = (x[:, 0] * x[:, 1] > 0).long()
layer = tel.TreeEnsemble(8, 2).to(device)

# The optimiser is made before the process group. Made after it, the optimiser would import modules
# that keep a reference to the group, which must be freed at the end.
optimizer = torch.optim.SGD(tel.param_groups(layer, lr=1.0, adaptive=False), momentum=0.9)
scheduler = tel.GammaScheduler(layer, final_gamma=0.5, total_steps=STEPS, optimizer=optimizer)

dist.init_process_group(backend)
model = nn.parallel.DistributedDataParallel(layer)
own_rows = slice(dist.get_rank(), None, dist.get_world_size())
for _ in range(STEPS):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x[own_rows]), y[own_rows])
    loss.backward()
    optimizer.step()
    scheduler.step()

if dist.get_rank() == 0:
    print(f"loss {loss.item():.3f}")
    torch.save(layer.state_dict(), sys.argv[1])

# Gloo's threads can abort Python as it exits. They end only when nothing refers to the process
# group, and the wrapped model does.
del model
dist.destroy_process_group()
