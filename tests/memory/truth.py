"""A step's memory by torch's own instruments, with a training loop that shares no code with ckconf's."""

import copy
import gc
import itertools
import os

import torch
from torch.utils._pytree import tree_leaves

import ckconf
from tests import zoo

os.environ.setdefault("KINETO_LOG_LEVEL", "6")

BUILT_IN = ("none", "full", "policy", "selective", "every_other", "sqrt", "nested", "offload", "disk")


def on_blocks(**keys):
    return {"rules": {"blocks": {"match": {"role": "block"}, **keys}}}


def case(name="gpt", *, optimizer=None, autocast=None, accumulate=1, **options):
    model, batch, loss = zoo.build(name, **options)
    return model, ckconf.Step(batch, loss, optimizer, autocast, accumulate)


def mean_square(model, inputs):
    return tree_leaves(model(*inputs))[0].float().square().mean()


def levels(run):
    """The bytes that the CPU's allocator holds at each moment of the call, beyond what it held before."""
    gc.disable()  # or another test's garbage may count as freed by this one
    try:
        with torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
        ) as p:
            run()
    finally:
        gc.enable()
    events = sorted(p.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return list(itertools.accumulate((e.nbytes() for e in events if e.name() == "[memory]"), initial=0))


def storage_bytes(*trees):
    tensors = [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]
    return sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in tensors})


def plain_loop(model, step, policy):
    """A function that runs one step of the model under the policy, and its optimizer."""
    if policy is not None:
        ckconf.apply(model, policy)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = step.optimizer and step.optimizer(trainable)

    def run():
        for _ in range(step.accumulate):
            with torch.autocast(trainable[0].device.type, step.autocast, enabled=step.autocast is not None):
                loss = step.loss(model, step.batch)
            loss.backward()
            del loss
        if optimizer:
            optimizer.step()
        model.zero_grad()

    return run, optimizer


def warmed_up(model, step, policy):
    """A function that runs a steady-state step of a copy of the model, and what is held between steps."""
    model = copy.deepcopy(model)
    run, optimizer = plain_loop(model, step, policy)
    run()
    run()
    state = list(optimizer.state.values()) if optimizer else []
    return run, storage_bytes(list(model.parameters()), list(model.buffers()), step.batch, state)


def allocator_peak(model, step, policy=None):
    run, resident = warmed_up(model, step, policy)
    return resident + max(levels(run))


def error(model, step, policy=None):
    return abs(ckconf.estimate(model, step, policy).peak_bytes / allocator_peak(model, step, policy) - 1)
