"""A deep model's like blocks are not each traced, and the estimate is what it would be if they were."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import ckconf
from ckconf.memory.tracing import repetition
from tests.memory.truth import allocator_peak

DEPTH = 10


@pytest.fixture
def estimate(monkeypatch):
    """Gives the estimate, after holding it to that of every block, and whether any block was spared."""
    spared = []
    confirm = repetition.Repetition.confirm
    monkeypatch.setattr(
        repetition.Repetition, "confirm", lambda self: (confirm(self), spared.append(bool(self)))
    )

    def run(*args, **options):
        spared.clear()
        quick, was_quick = ckconf.estimate(*args, **options), any(spared)
        with monkeypatch.context() as patch:
            patch.setattr(repetition, "FEWEST_BLOCKS", 10**6)
            whole = ckconf.estimate(*args, **options)
        assert replace(quick, timeline=()) == replace(whole, timeline=())
        return quick, was_quick

    return run


class Block(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.number = number
        self.norm, self.mlp = nn.LayerNorm(32), nn.Sequential(nn.Linear(32, 96), nn.GELU(), nn.Linear(96, 32))

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Stack(nn.Module):
    def __init__(self, block=Block):
        super().__init__()
        self.layers = nn.ModuleList(map(block, range(DEPTH)))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x.square().mean()


def step_of(**options):
    return ckconf.Step(torch.randn(512, 32), lambda model, x: model(x), **options)


STEPS = {
    "plain": {"optimizer": torch.optim.AdamW},
    "accumulating": {"accumulate": 2},
    "autocast": {"autocast": torch.bfloat16},
    "no gradients": {"gradients": False},
}


@pytest.mark.parametrize("options", STEPS.values(), ids=STEPS)
@pytest.mark.parametrize("policy", ["none", "full", "selective", "every_other", "offload"])
def test_the_estimate_is_that_of_every_block(estimate, policy, options):
    assert estimate(Stack(), step_of(**options), policy, target="h100")[1]


@pytest.mark.parametrize("policy", ["none", "full", "sqrt"])
def test_it_is_what_the_allocator_sees(estimate, policy):
    model, step = Stack(), step_of(optimizer=torch.optim.AdamW)
    truth = allocator_peak(model, step, policy)
    assert estimate(model, step, policy)[0].peak_bytes == pytest.approx(truth, rel=0.005)


class ByNumber(Block):
    def forward(self, x):
        return super().forward(x.repeat(8, 1)).sin()[: len(x)] + x if self.number == 5 else super().forward(x)


class Routed(Block):
    def forward(self, x):
        self.scores = self.norm(x).repeat(1, 16)
        return super().forward(x)


class Balanced(Stack):
    def forward(self, x):
        return (
            super().forward(x)
            + torch.cat([vars(each).pop("scores", x.new_zeros(0, 512)) for each in self.layers]).var()
        )


class Tapped(Stack):
    def forward(self, x):
        states = [x := layer(x) for layer in self.layers]
        return (states[4].detach().repeat(64, 1).mean() * x).sum()


class Wider(Block):
    def __init__(self, number):
        super().__init__(number)
        if number == 4:
            self.mlp = nn.Sequential(nn.Linear(32, 960), nn.GELU(), nn.Linear(960, 32))


UNLIKE = {
    "a block reads its number": lambda: Stack(ByNumber),
    "the loss reads what blocks leave": lambda: Balanced(Routed),
    "outputs are kept": Tapped,
    "one block is wider": lambda: Stack(Wider),
}


@pytest.mark.parametrize("policy", ["none", "full"])
@pytest.mark.parametrize("build", UNLIKE.values(), ids=UNLIKE)
def test_a_difference_between_blocks_is_not_missed(estimate, build, policy):
    estimate(build(), step_of(), policy)


@pytest.mark.parametrize(
    ("family", "policy"), [("Llama", "long_context"), ("Llama", "own"), ("Gemma2", "chunked_loss")]
)
def test_language_models(estimate, family, policy):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    config = getattr(transformers, f"{family}Config")(
        num_hidden_layers=DEPTH, hidden_size=1024, intermediate_size=2048, num_attention_heads=8, head_dim=128
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        if policy == "own":
            model.gradient_checkpointing_enable()
        else:
            model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    ids = torch.ones(1, 8192, dtype=torch.long)
    step = ckconf.Step(ids, lambda m, ids: m(ids, labels=ids, use_cache=False).loss, torch.optim.AdamW)
    assert estimate(model.train(), step, None if policy == "own" else policy, target="h100")[1]


class Projected(Block):
    """In the first block, the norm's input needs no gradient, so the second's is studied anew."""

    def __init__(self, number):
        super().__init__(number)
        self.norm = Scaled()


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(32))

    def forward(self, x):
        return x * self.weight.exp()


def test_blocks_with_tiles_are_spared_from_the_first_estimate_on(estimate):
    policy = {"rules": {"norms": {"match": {"type": "Scaled"}, "mode": "tiled", "rows": 100}}}
    assert estimate(Stack(Projected), step_of(), policy, target="h100")[1]


def hook_a_layer(block, kept):
    return block.mlp[0].register_forward_hook(lambda _, args, output: kept.append(output)).remove


def hook_every_module(block, kept):
    def keep(module, args, output):
        kept.extend([output] * (module is block.mlp[0]))

    return nn.modules.module.register_module_forward_hook(keep).remove


def freeze(block, kept):
    block.requires_grad_(False)
    return lambda: None


def replace_a_layer(block, kept):
    block.mlp[1] = nn.Identity()
    return lambda: None


@pytest.mark.parametrize("change", [hook_a_layer, hook_every_module, freeze, replace_a_layer])
def test_what_the_loss_does_to_a_middle_block_is_traced(estimate, change):
    def loss(model, x):
        undo = change(model.layers[4], kept := [])
        try:
            return model(x) + sum(each.softmax(-1).square().mean() for each in kept)
        finally:
            undo()

    assert not estimate(Stack(), ckconf.Step(torch.randn(512, 32), loss))[1]


def test_what_it_does_to_all_leaves_them_alike(estimate):
    assert estimate(Stack(), ckconf.Step(torch.randn(512, 32), lambda model, x: model.eval()(x)))[1]
