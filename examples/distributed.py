"""Data-parallel training: torchrun --standalone --nproc-per-node 2 examples/distributed.py layer.pt"""

import os
import sys

import torch
import torch.distributed as dist

import tel_triton as tel

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
torch.manual_seed(0)
x = torch.randn(1024, 8, device=device)
y = (x[:, 0] * x[:, 1] > 0).long()

layer = tel.TreeEnsemble(8, 2).to(device)
optimizer = torch.optim.SGD(tel.param_groups(layer, 1.0, adaptive=False), momentum=0.9)
scheduler = tel.GammaScheduler(layer, final_gamma=0.5, total_steps=50, optimizer=optimizer)

dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
model = torch.nn.parallel.DistributedDataParallel(layer)
own = slice(dist.get_rank(), None, dist.get_world_size())
for _ in range(50):
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(x[own]), y[own])
    loss.backward()
    optimizer.step()
    scheduler.step()

if dist.get_rank() == 0:
    print(f"loss {loss.item():.3f}")
    torch.save(layer.state_dict(), sys.argv[1])
# Gloo's threads can abort Python's exit, and end only when nothing holds the group. The model holds it, and so
# would modules that the optimiser imports, had it been made after the group.
del model
dist.destroy_process_group()
