"""Data-parallel training: torchrun --standalone --nproc-per-node 2 examples/distributed.py layer.pt"""

import os
import sys

import torch
import torch.distributed as dist

import tel_triton as tel

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
rank, processes = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
x = torch.randn(1024, 8)
y = (x[:, 0] * x[:, 1] > 0).long()
x, y = x[rank::processes].to(device), y[rank::processes].to(device)

layer = tel.TreeEnsemble(8, 2).to(device)
model = torch.nn.parallel.DistributedDataParallel(layer)
optimizer = torch.optim.SGD(layer.param_groups(1.0, adaptive=False), momentum=0.9)
scheduler = tel.GammaScheduler(model, final_gamma=0.5, total_steps=50)
for _ in range(50):
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    scheduler.step()

if rank == 0:
    print(f"loss {loss.item():.3f}")
    torch.save(layer.state_dict(), sys.argv[1])
dist.destroy_process_group()
