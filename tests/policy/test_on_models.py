import pytest
import torch

import ckconf
from ckconf.policy import SearchPath
from ckconf.transform import assign, find_blocks
from tests import zoo

pytestmark = pytest.mark.slow

ARCHITECTURES = ["llama", "t5", "vit", "resnet50"]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_built_in_policy_fits_unchanged(name):
    model = zoo.build(name).model
    for file in SearchPath().builtin.files():
        assignment = assign(model, ckconf.load_policy(file.label))
        blocks = [p for p in assignment.placements if p.rule.name == "blocks" and p.spec]
        every = len(find_blocks(model))
        assert len(blocks) == {"none": 0, "every_other": (every + 1) // 2}.get(file.name, every)
        assert not assignment.warnings


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_one_file_saves_memory_exactly_on_unlike_models(name, write):
    shared = write(
        "shared.yaml",
        """
        defaults: [full]
        rules:
          tail: {match: {role: block}, select: {last: 1}, mode: selective}
        """,
    )
    model, batch, loss = zoo.build(name)
    step = ckconf.Step(batch, loss=loss)
    plain, saving = (ckconf.measure(model, step, policy) for policy in (None, shared))
    assert saving.activation_bytes < 0.7 * plain.activation_bytes
    assert saving.peak_bytes < plain.peak_bytes

    def train(policy):
        model, batch, loss = zoo.build(name)
        if policy:
            ckconf.apply(model, policy)
        value = loss(model, batch)
        value.backward()
        return [value, *(p.grad for p in model.parameters()), *model.buffers(), torch.get_rng_state()]

    torch.testing.assert_close(train(shared), train(None), rtol=0, atol=0)
