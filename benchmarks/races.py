"""Every policy in every setting, under the stub's race check.

    STUB_GPUS=2 tests/cuda_stub/run python -m benchmarks.races [SETTING ...]

The exit status is 1 if two accesses to the same bytes, one of them a write, are in no order, or if a
replay is refused.
"""

import sys
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import distributed as dist
from torch import nn
from torch.cuda import current_stream
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn import functional as F
from torch.testing._internal.distributed.fake_pg import FakeStore

import ckconf
from benchmarks.harness.rules import RULES, Places, freeze_matrices

WIDTH, VOCAB, DEPTH, TOKENS = 32, 96, 4, 24
STEPS = 4  # two of warm-up with their checks, and two like all later ones
_PLACES = Places(block=r"layers\.\d+", part=r"layers\.\d+\.mlp", head="lm_head")
_BUILT_INS = sorted(path.stem for path in (Path(__file__).parents[1] / "conf" / "ckpt").glob("*.yaml"))
_BUILT_INS.remove("compiled")  # the check does not see generated kernels

POLICIES: dict[str, Any] = {
    **{f"ckpt={name}": name for name in _BUILT_INS if name != "policy"},  # that one is for the command's GPT
    "ckpt=[selective,offload]": {"defaults": ["selective", "offload"]},
    **{name: rule.policy(_PLACES, rows=TOKENS // 2) for name, rule in RULES.items()},
}


class Attention(nn.Linear):
    def __init__(self) -> None:
        super().__init__(WIDTH, 3 * WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.scaled_dot_product_attention(*super().forward(x)[:, None].chunk(3, -1))[:, 0]


class Block(nn.Module):
    """With `side`, it computes a gate on that stream, and joins the streams before it uses the gate.

    If `gate_is_last`, backward begins on the side stream.
    """

    def __init__(self, side: torch.cuda.Stream | None, gate_is_last: bool) -> None:
        super().__init__()
        self.norm, self.self_attn, self.gate = nn.LayerNorm(WIDTH), Attention(), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, WIDTH))
        self.side, self.gate_is_last = side, gate_is_last

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.self_attn(self.norm(x))
        hidden = x.tanh()
        if self.side is None:
            return x + self.mlp(hidden) * self.gate(hidden).sin().sigmoid()
        output = self.mlp(hidden) if self.gate_is_last else None
        self.side.wait_stream(current_stream())
        with torch.cuda.stream(self.side):
            gate = self.gate(hidden).sin().sigmoid()
        hidden.record_stream(self.side)
        output = self.mlp(hidden) if output is None else output
        current_stream().wait_stream(self.side)
        gate.record_stream(current_stream())
        return x + (output + gate if self.gate_is_last else output * gate)


class Decoder(nn.Module):
    def __init__(self, side: torch.cuda.Stream | None = None) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCAB, WIDTH)
        self.layers = nn.ModuleList(Block(side, place % 2 == 1) for place in range(DEPTH))
        self.lm_head = nn.Linear(WIDTH, VOCAB)
        self.devices: list[int] = []  # of each block, if they differ

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embed_tokens(tokens)
        for place, layer in enumerate(self.layers):
            x = layer(x.cuda(self.devices[place]) if self.devices else x)
        return F.cross_entropy(self.lm_head(x).flatten(0, 1), tokens.to(x.device).flatten())


# Each gives the model to train, on the device and with the policy on.
Setting = Callable[[Callable[[nn.Module], nn.Module], ExitStack], nn.Module]


def _alone(apply: Any, stack: ExitStack) -> nn.Module:
    return apply(Decoder().cuda())


def _step_on_a_side_stream(apply: Any, stack: ExitStack) -> nn.Module:
    stack.enter_context(torch.cuda.stream(torch.cuda.Stream()))
    return _alone(apply, stack)


def _gate_on_a_side_stream(apply: Any, stack: ExitStack) -> nn.Module:
    return apply(Decoder(torch.cuda.Stream()).cuda())


def _two_devices(apply: Any, stack: ExitStack) -> nn.Module:
    model = Decoder().cuda()
    model.devices = [2 * place // DEPTH for place in range(DEPTH)]
    for module in (*model.layers[DEPTH // 2 :], model.lm_head):
        module.cuda(1)
    return apply(model)


def _join_a_fake_group(stack: ExitStack) -> None:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    stack.callback(dist.destroy_process_group)


def _ddp(apply: Any, stack: ExitStack) -> nn.Module:
    _join_a_fake_group(stack)
    # So it keeps its first buckets. It would read the new ones from the device, and the stub has no values.
    model = nn.parallel.DistributedDataParallel(
        _alone(apply, stack), init_sync=False, find_unused_parameters=True
    )
    model.register_comm_hook(None, _averaged)
    return model


def _averaged(state: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """DDP's own hook wants a result from the collective, and a fake group gives none."""
    dist.all_reduce(bucket.buffer().div_(2))
    future: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future


def _fsdp1(apply: Any, stack: ExitStack) -> nn.Module:
    _join_a_fake_group(stack)
    blocks = ModuleWrapPolicy([Block])
    return FullyShardedDataParallel(_alone(apply, stack), auto_wrap_policy=blocks, use_orig_params=True)


def _fsdp2(apply: Any, stack: ExitStack) -> nn.Module:
    _join_a_fake_group(stack)
    model, mesh = _alone(apply, stack), dist.init_device_mesh("cuda", (2,))
    for module in (*model.layers, model):  # type: ignore[misc]
        fully_shard(module, mesh=mesh)
    return model


SETTINGS: dict[str, Setting] = {
    each.__name__[1:]: each
    for each in (_alone, _step_on_a_side_stream, _gate_on_a_side_stream, _two_devices, _ddp, _fsdp1, _fsdp2)
}


def train(setting: str, policy: str, before_step: Callable[[nn.Module], None] = lambda model: None) -> Any:
    """Trains for a few steps, and returns the parameters."""

    def apply(model: nn.Module) -> nn.Module:
        if "offload_weights" in (text := str(POLICIES[policy])) and "offload_optimizer" not in text:
            freeze_matrices(model)
        ckconf.apply(model, POLICIES[policy])
        return model

    torch.manual_seed(0)
    with ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        model = SETTINGS[setting](apply, stack)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        is_on_host = "offload_optimizer" in str(POLICIES[policy])
        for _ in range(STEPS):
            before_step(model)
            for _ in range(1 + is_on_host):  # a gradient comes back to be added to
                model(torch.randint(VOCAB, (2, TOKENS), device="cuda")).backward()
            if is_on_host:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return list(model.parameters())


def races(setting: str, policy: str) -> Counter[str]:
    from tests.cuda_stub.timeline import Timeline

    with Timeline("h100") as timeline:
        train(setting, policy)
    return Counter(timeline.races)


def main(settings: list[str]) -> int:
    faults = 0
    for setting in settings or SETTINGS:
        for policy in POLICIES:
            try:
                found = races(setting, policy)
            except ckconf.CkconfError as error:
                faults += isinstance(error, ckconf.RecomputeError)
                print(f"{setting}, {policy}: refused: {error}", flush=True)
                continue
            faults += bool(found)
            for race, count in found.most_common(3):
                print(f"{setting}, {policy}: {race} ({count} times)", flush=True)
        print(f"{setting}: {len(POLICIES)} policies run", flush=True)
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
