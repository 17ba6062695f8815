"""Trains a small network on convprim in several processes, with a GPU each or else on the host.

    torchrun --nproc-per-node=2 examples/distributed/train.py

The network learns to find the edges of random images. Each process draws images of its own.
"""

import os
import sys

import torch
from torch import distributed, nn

import convprim.torch

STEPS = 40


def main() -> None:
    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if on_gpu else "gloo")
    torch.manual_seed(distributed.get_rank())

    network = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 1, 1))
    model = nn.parallel.DistributedDataParallel(convprim.torch.convert(network).to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    losses = []
    for _ in range(STEPS):
        images = torch.randn(16, 1, 20, 20, device=device)
        edges = images[..., 1:-1, 2:] - images[..., 1:-1, :-2]
        loss = nn.functional.mse_loss(model(images), edges)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    checksum = sum(parameter.sum().item() for parameter in model.parameters())
    # One write, so that the processes' lines do not mix.
    sys.stdout.write(f"process {distributed.get_rank()}: loss {losses[0]:.3f} to {losses[-1]:.3f} weights {checksum}\n")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
