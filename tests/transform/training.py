"""Plain training steps whose results tests compare, written without ckconf."""

import torch


def train(case, steps=1):
    """Everything that the steps leave behind, by name."""
    model, batch, loss = case
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    torch.manual_seed(1)
    results = {}
    for step in range(steps):
        optimizer.zero_grad()
        results[f"loss {step}"] = value = loss(model, batch)
        value.backward()
        optimizer.step()
    results |= {f"grad {name}": p.grad for name, p in model.named_parameters() if p.grad is not None}
    return results | dict(model.state_dict()) | {"random state": torch.get_rng_state()}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(found[name], expected[name])] == []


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
