"""The least that a region does with an offloader, and ways to see what stays in memory."""

import contextlib
import weakref

import torch
from torch import nn


@contextlib.contextmanager
def region(offloader, model=None):
    """Offload all that autograd saves inside the block, except the model's parameters."""
    parameters = {p.untyped_storage() for p in model.parameters()} if model is not None else set()
    shipment = offloader.open()

    def pack(tensor):
        tensor = tensor.detach()
        return (lambda: tensor) if tensor.untyped_storage() in parameters else shipment.put(tensor).get

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda get: get()):
            yield
    finally:
        shipment.close()


def chain(depth=8, width=32):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(depth)))


def forward(model, x, offloader=None):
    for block in model:
        with region(offloader, block) if offloader else contextlib.nullcontext():
            x = block(x)
    return x.sum()


def gradients(model, loss, **options):
    return torch.autograd.grad(loss, list(model.parameters()), **options)


def all_equal(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


def ship(offloader, *tensors):
    """Put tensors in one region, and end another so that they leave the device."""
    shipment = offloader.open()
    parked = [shipment.put(tensor) for tensor in tensors]
    shipment.close()
    offloader.open().close()
    return parked


def watch(tensor):
    """A callable that gives None once the tensor's memory is freed."""
    return weakref.ref(tensor.untyped_storage())


def files(directory):
    return [path for path in directory.rglob("*") if path.is_file()]
