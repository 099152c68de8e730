"""Kernels that are not torch's own ops: Triton's, `flex_attention` and flash-attn's."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import ckconf
from tests.memory import cuda_truth
from tests.memory.truth import mean_square

BLOCKS = {"rules": {"blocks": {"match": {"type": "Block"}}}}
HEADS, WIDTH = 4, 64


class Block(nn.Linear):
    """`attend` takes and returns tensors whose heads come before their tokens."""

    def __init__(self, attend, shared_heads=HEADS):
        super().__init__(HEADS * WIDTH, (HEADS + 2 * shared_heads) * WIDTH)
        self.attend, self.heads = attend, [HEADS, shared_heads, shared_heads]

    def forward(self, x):
        parts = super().forward(x).unflatten(-1, (-1, WIDTH)).split(self.heads, -2)
        return x + self.attend(*(each.transpose(1, 2) for each in parts)).transpose(1, 2).flatten(-2)


def case(attend, device="meta", length=1024, **options):
    with torch.device(device):
        model = nn.Sequential(*(Block(attend, **options) for _ in range(3))).bfloat16()
        return model, ckconf.Step((torch.empty(4, length, HEADS * WIDTH, dtype=torch.bfloat16),), mean_square)


def on_a100(attend, policy=None, **options):
    return ckconf.estimate(*case(attend, **options), policy, target="a100-80gb")


def torchs_flash(*tensors):
    return F.scaled_dot_product_attention(*tensors, enable_gqa=True)


def causal(batch, head, query, key):
    return query >= key


@pytest.fixture(scope="module")
def compiled_flex():
    attend, make_mask = torch.compile(flex_attention), torch.compile(create_block_mask)

    def masked(query, key, value):
        mask = make_mask(causal, None, None, query.shape[2], key.shape[2], "cuda")
        return attend(query, key, value, block_mask=mask, enable_gqa=True)

    return masked


@pytest.mark.parametrize("policy", [None, BLOCKS])
def test_compiled_flex_attention_and_its_mask_hold_nothing_for_each_score(compiled_flex, policy):
    flex, flash = (on_a100(each, policy, length=65536) for each in (compiled_flex, torchs_flash))
    assert 0.8 < flex.peak_bytes / flash.peak_bytes < 1.01
    assert (flex.flops, flex.recomputed_flops) == (flash.flops, flash.recomputed_flops)
    assert not any("flex" in each for each in flex.assumptions)


def test_flex_attention_that_is_not_compiled_is_remarked_on():
    assert any("`flex_attention` will be compiled" in each for each in on_a100(flex_attention).assumptions)


def test_a_mask_that_is_not_compiled_exists_whole():
    def masked(query, key, value):
        return flex_attention(query, key, value, block_mask=create_block_mask(causal, 1, 1, 65536, 65536))

    assert on_a100(masked, length=65536).peak_bytes > 65536**2


def test_a_bias_in_the_scores_gets_its_gradient_and_optimizer_state():
    def biased(*tensors):
        return flex_attention(
            *tensors, lambda score, batch, head, query, key: score + model.bias[head, query]
        )

    model, step = case(biased)
    model.bias = nn.Parameter(torch.empty(HEADS, 2**20, device="meta"))
    kinds = ckconf.estimate(
        model, ckconf.Step(step.batch, step.loss, torch.optim.AdamW), target="h100"
    ).by_kind
    assert kinds["optimizer state"] == pytest.approx(2 * kinds["parameters"], rel=0.001)


@pytest.mark.slow
@pytest.mark.cuda
def test_flex_attention_against_its_compiled_kernel():
    attend = torch.compile(flex_attention)
    cuda_truth.train(lambda: case(attend, "cuda"), BLOCKS, steps=1)  # compiling holds on to an input
    measured = cuda_truth.train(lambda: case(attend, "cuda"), BLOCKS).allocated
    assert ckconf.estimate(*case(attend), BLOCKS, target="cuda").peak_bytes == pytest.approx(
        measured, rel=0.02
    )


@pytest.fixture(scope="module", params=["flash_attn", "_flash_attn2_cuda_1a2b3c4"])
def flash_attn(request):
    """Ops with flash-attn's names and leading arguments, called as its own autograd function calls them."""
    FlashAttn.ops = getattr(torch.ops, request.param)
    if hasattr(FlashAttn.ops, "_flash_attn_forward"):
        pytest.skip("the real ops are registered")
    library = torch.library.Library(request.param, "FRAGMENT")
    gradients = "Tensor(a!) dq, Tensor(b!) dk, Tensor(c!) dv"
    for kind, more in {"": "", "_varlen": ", Tensor cu_seqlens_q"}.items():
        forward, backward = f"_flash_attn{kind}_forward", f"_flash_attn{kind}_backward"
        library.define(f"{forward}(Tensor q, Tensor k, Tensor v{more}) -> (Tensor, Tensor)")
        library.define(f"{backward}(Tensor dout, Tensor q, Tensor k, Tensor v, {gradients}{more}) -> Tensor")
        library.impl(forward, lambda q, *_: (q.new_empty(q.shape), for_each_row(q)), "Meta")
        library.impl(backward, lambda dout, *_: for_each_row(dout), "Meta")
    yield
    del library


def for_each_row(tensor):
    return tensor.new_empty(tensor.shape[:-1], dtype=torch.float32)


class FlashAttn(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, *starts):
        ctx.name, ctx.starts = "_flash_attn_varlen" if starts else "_flash_attn", starts
        output, row_sums = getattr(FlashAttn.ops, f"{ctx.name}_forward")(q, k, v, *starts)
        ctx.save_for_backward(q, k, v, output, row_sums)
        return output

    @staticmethod
    def backward(ctx, grad):
        inputs = ctx.saved_tensors[:3]
        gradients = [torch.empty_like(each) for each in inputs]
        getattr(FlashAttn.ops, f"{ctx.name}_backward")(grad, *inputs, *gradients, *ctx.starts)
        return *gradients, *[None] * len(ctx.starts)


def padded(*tensors):
    return FlashAttn.apply(*(each.transpose(1, 2) for each in tensors)).transpose(1, 2)


def joined(*tensors):
    batch, _, length, _ = tensors[0].shape
    starts = torch.arange(batch + 1, dtype=torch.int32) * length
    output = FlashAttn.apply(*(each.transpose(1, 2).flatten(0, 1) for each in tensors), starts)
    return output.unflatten(0, (batch, length)).transpose(1, 2)


@pytest.mark.parametrize("shared_heads", [HEADS, 1])
@pytest.mark.parametrize("attend", [padded, joined])
def test_flash_attn_costs_what_torchs_copy_of_it_does(flash_attn, attend, shared_heads):
    theirs, torchs = (on_a100(each, BLOCKS, shared_heads=shared_heads) for each in (attend, torchs_flash))
    assert theirs.peak_bytes == pytest.approx(torchs.peak_bytes, rel=0.02)
    assert theirs.flops == torchs.flops


@torch.library.custom_op("_quantization_1a2b3c4::packed_gemm", mutates_args=())
def packed_gemm(x: torch.Tensor, packed: torch.Tensor) -> torch.Tensor:
    raise NotImplementedError


packed_gemm.register_fake(lambda x, packed: x.new_empty(*x.shape[:-1], len(packed)))


def test_a_custom_matmul_has_a_matmuls_flops():
    def plus(product):
        return on_a100(lambda q, k, v: q + k + v + product(q.detach(), q.new_empty(WIDTH, WIDTH))).flops

    assert plus(packed_gemm) == plus(F.linear) > plus(lambda x, weight: x)


def test_attentions_flops_are_those_of_its_seven_products():
    with_it, without = (
        on_a100(each, shared_heads=1).flops for each in (torchs_flash, lambda q, k, v: q * k * v)
    )
    assert with_it - without == 3 * 7 * 2 * 4 * HEADS * 1024**2 * WIDTH  # two in forward, five in backward


@pytest.fixture(scope="module")
def square():
    return tuned_square([1024])


def tuned_square(blocks, always=True, **options):
    """Autotuned Triton code that saves its input."""
    triton = pytest.importorskip("triton")
    global tl  # where Triton looks for names
    import triton.language as tl

    @triton.autotune([triton.Config({"BLOCK": each}) for each in blocks], key=[], **options)
    @triton.jit
    def multiply(left, right, product, BLOCK: tl.constexpr):
        places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(product + places, tl.load(left + places) * tl.load(right + places))

    met = set()

    def times(left, right):
        if always or (left is right) not in met:  # else once in forward, and once in backward
            multiply.cache.clear()  # as for a new key
        met.add(left is right)
        product = torch.empty_like(left)
        multiply[lambda options: (left.numel() // options["BLOCK"],)](left, right, product)
        return product

    return squaring_by(times)


def squaring_by(times):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return times(x, x)

        @staticmethod
        def backward(ctx, grad):
            return times(grad.contiguous(), *ctx.saved_tensors).mul_(2)

    return lambda query, key, value: Square.apply((query + key + value).contiguous())


@pytest.mark.parametrize("policy", [None, BLOCKS])
def test_a_triton_kernel_costs_its_tensors(square, policy):
    estimate = on_a100(square, policy)
    assert estimate.peak_bytes == on_a100(squaring_by(torch.mul), policy).peak_bytes
    assert any("Triton" in each for each in estimate.assumptions)


def test_integers_that_a_triton_kernel_writes_are_not_made_up(square):
    def counts(query, key, value):
        return query * square(*[torch.ones(1024, dtype=torch.int64)] * 3)[0].item()

    with pytest.raises(ckconf.CkconfError, match="needs the values"):
        on_a100(counts)


@pytest.mark.slow
@pytest.mark.cuda
def test_a_triton_kernel_against_its_real_launch(square):
    measured = cuda_truth.train(lambda: case(square, "cuda"), BLOCKS).allocated
    for device in ("meta", "cuda"):
        estimate = ckconf.estimate(*case(square, device), BLOCKS, target="cuda")
        assert estimate.peak_bytes == pytest.approx(measured, rel=0.01)


def test_a_kernel_with_configs_to_choose_from_needs_room_to_time_them(square):
    tuned, fixed = on_a100(tuned_square([512, 1024]), BLOCKS), on_a100(square, BLOCKS)
    assert 2**28 < tuned.peak_bytes <= fixed.peak_bytes + 2**28
    assert tuned.reserved_bytes >= tuned.peak_bytes


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.parametrize("restored", [[], ["left"]])
def test_autotuning_against_the_real_one(restored, monkeypatch):
    monkeypatch.setattr(torch.cuda.Event, "elapsed_time", lambda start, end: 25.0)  # the stub has no time
    square = tuned_square([512, 1024], restore_value=restored)
    measured = cuda_truth.train(lambda: case(square, "cuda"), BLOCKS)
    estimate = ckconf.estimate(*case(square), BLOCKS, target="cuda")
    assert estimate.peak_bytes == pytest.approx(measured.allocated, rel=0.002)
    assert not ckconf.estimate(*case(square), BLOCKS, target="cuda", capacity=measured.allocated).fits


@pytest.mark.slow
@pytest.mark.cuda
def test_what_is_said_to_fit_has_room_for_tuning_only_at_new_keys(monkeypatch):
    monkeypatch.setattr(torch.cuda.Event, "elapsed_time", lambda start, end: 25.0)
    square = tuned_square([512, 1024], always=False)
    build = partial(case, square, length=16384)
    reserved = cuda_truth.train(lambda: build("cuda"), BLOCKS).reserved
    assert not ckconf.estimate(*build(), BLOCKS, target="cuda", capacity=reserved - 2**20).fits
    assert ckconf.estimate(*build(), BLOCKS, target="cuda", capacity=2 * reserved).fits
