"""A small Llama with Liger's kernels, and one with stand-ins for those that transformers loads from the hub.

The hub's RMSNorm is Liger's. Its activation, rotary embedding and flash-attn are custom ops in a namespace
with a hash. The stand-ins have the same form, and compute nothing.
"""

from functools import partial
from types import MethodType

import torch
from liger_kernel.transformers import LigerRMSNorm, LigerSwiGLUMLP, liger_rotary_pos_emb
from liger_kernel.transformers.model.llama import lce_forward
from transformers import AttentionInterface, LlamaConfig, LlamaForCausalLM
from transformers.models.llama import modeling_llama

import ckconf

library, ops = torch.library.Library("_hub_1a2b3c4", "FRAGMENT"), torch.ops._hub_1a2b3c4
_OUT = "Tensor(a!) dq, Tensor(b!) dk, Tensor(c!) dv"


def _for_each_row(tensor):
    return tensor.new_empty(tensor.shape[:-1], dtype=torch.float32)


def _flash_backward(gradient, query, key, value, *_):
    """It sums the queries' gradient in float32, and has keys' and values' for each query head."""
    sums = _for_each_row(gradient)
    if not query.is_meta:
        scratch = [query.new_empty(query.shape, dtype=dtype) for dtype in (torch.float32, *[query.dtype] * 2)]
        del scratch
    return sums


for schema in (
    "silu(Tensor(a!) out, Tensor input) -> ()",
    "silu_backward(Tensor(a!) out, Tensor gradient, Tensor input) -> ()",
    "apply_rotary(Tensor x, Tensor cos, Tensor sin, Tensor(a!) out, bool conjugate) -> ()",
):
    library.impl(library.define(schema), lambda *_: None, "CUDA")
for schema, kernel in {
    "_flash_attn_forward(Tensor q, Tensor k, Tensor v) -> (Tensor, Tensor)": lambda q, *_: (
        q.new_empty(q.shape),
        _for_each_row(q),
    ),
    f"_flash_attn_backward(Tensor dout, Tensor q, Tensor k, Tensor v, {_OUT}) -> Tensor": _flash_backward,
}.items():
    name = library.define(schema)
    for key in ("CUDA", "Meta"):
        library.impl(name, kernel, key)


class Silu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ops.silu(out := torch.empty_like(x), x)
        return out

    @staticmethod
    def backward(ctx, gradient):
        ops.silu_backward(out := torch.empty_like(gradient), gradient, *ctx.saved_tensors)
        return out


class Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, cos, sin):
        ctx.save_for_backward(cos, sin)
        ops.apply_rotary(x, cos, sin, out := torch.empty_like(x), False)
        return out

    @staticmethod
    def backward(ctx, gradient):
        ops.apply_rotary(gradient, *ctx.saved_tensors, out := torch.empty_like(gradient), True)
        return out, None, None


class Flash(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *tensors):
        results = ops._flash_attn_forward(*tensors)
        ctx.save_for_backward(*tensors, *results)
        return results[0]

    @staticmethod
    def backward(ctx, gradient):
        inputs = ctx.saved_tensors[:3]
        gradients = [torch.empty_like(each) for each in inputs]
        ops._flash_attn_backward(gradient, *inputs, *gradients)
        return tuple(gradients)


def _attend(module, query, key, value, *args, **kwargs):
    return Flash.apply(*(each.transpose(1, 2) for each in (query, key, value))), None


def _rotate(query, key, cos, sin):
    return Rotary.apply(query, cos, sin), Rotary.apply(key, cos, sin)


AttentionInterface.register("hub_stand_in", _attend)


def patch_llama(monkeypatch, kernels):
    """As Liger's own patch does, but only until the test ends."""
    monkeypatch.setattr(modeling_llama, "LlamaRMSNorm", LigerRMSNorm)
    monkeypatch.setattr(
        modeling_llama, "apply_rotary_pos_emb", _rotate if kernels == "hub" else liger_rotary_pos_emb
    )
    if kernels != "hub":
        monkeypatch.setattr(modeling_llama, "LlamaMLP", LigerSwiGLUMLP)


def build(kernels, device, *, frozen=False, tokens=8192, dtype=torch.bfloat16):
    """A model and its step, after `patch_llama`. `kernels` is "hub", "liger" or "liger-loss"."""
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 2, "vocab_size": 16384}
    config = LlamaConfig(**sizes, num_attention_heads=8, num_key_value_heads=2, use_cache=False)
    config._attn_implementation = "hub_stand_in" if kernels == "hub" else "sdpa"
    with torch.device(device):
        model = LlamaForCausalLM(config).to(dtype)
    for name, weight in model.named_parameters():
        weight.requires_grad_(not frozen or "q_proj" in name)
    if kernels == "liger-loss":
        model.forward = MethodType(lce_forward, model)
    for layer in model.model.layers if kernels == "hub" else ():
        layer.mlp.act_fn.forward = Silu.apply
    batch = torch.randint(config.vocab_size, (1, tokens)).to("cpu" if device == "meta" else device)
    optimizer = partial(torch.optim.SGD, lr=0.1)
    return model, ckconf.Step(batch, lambda model, x: model(x, labels=x).loss, optimizer)
