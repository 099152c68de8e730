"""Training steps on the cases of tests/zoo.py, and two instruments."""

import torch

from benchmarks.harness import observe, seed


def train(case, steps=1):
    """The harness's record of some steps with an optimizer."""
    optimizer = torch.optim.SGD(case.model.parameters(), lr=1e-3, momentum=0.9)

    def step(model):
        optimizer.zero_grad()
        loss = case.loss(model, case.batch)
        loss.backward()
        optimizer.step()
        return {"loss": loss, "state_dict's keys": sorted(model.state_dict())}

    seed(1)
    return observe(case.model, step, steps)


def runs_of(module, case):
    """How often the module runs in one step."""
    calls = []
    with module.register_forward_pre_hook(lambda *_: calls.append(1)):
        case.loss(case.model, case.batch).backward()
    return len(calls)


def saved_bytes(case):
    """What the allocator holds after a forward, beyond what it held before."""
    with torch.profiler.profile(
        profile_memory=True, activities=[torch.profiler.ProfilerActivity.CPU]
    ) as profile:
        loss = case.loss(case.model, case.batch)
    loss.backward()
    return sum(
        event.nbytes() for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"
    )
