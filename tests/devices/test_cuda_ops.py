"""The peak of one op's forward and backward: estimated from the meta device, and by the CUDA allocator."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ckconf
from tests.memory.cuda_truth import empty_device

pytestmark = pytest.mark.cuda

ROWS, IMAGES, HEADS = (8, 1024, 1024), (16, 64, 96, 96), (2, 16, 1024, 64)
LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.mT,
    "strided": lambda x: x[..., ::2],
    "channels last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
}


def weight(x, *shape):
    return x.new_empty(shape).requires_grad_()


def indices(x, *shape):
    return torch.zeros(shape, dtype=torch.long, device=x.device)


def mask(x, *shape):
    return torch.ones(shape or x.shape, dtype=torch.bool, device=x.device)


def attend(x, groups=1, masked=False, width=None, **options):
    x = x[..., :width]
    shared, length = x[:, ::groups], x.shape[2]
    chosen = mask(x, len(x), 1, length, length) if masked else None
    return F.scaled_dot_product_attention(x, shared, shared, chosen, enable_gqa=groups > 1, **options)


ON_ROWS = {
    "linear": lambda x: F.linear(x, weight(x, 2048, x.shape[-1]), weight(x, 2048)),
    "bmm": lambda x: x @ x.mT,
    "einsum": lambda x: torch.einsum("bij,bik->jk", x, x),
    "softmax": lambda x: x.softmax(-1),
    "softmax across": lambda x: x.softmax(1),
    "softmax to float32": lambda x: x.softmax(-1, torch.float32),
    "log_softmax": lambda x: x.log_softmax(-1),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:], weight(x, x.shape[-1]), weight(x, x.shape[-1])),
    "rms_norm": lambda x: F.rms_norm(x, x.shape[-1:], weight(x, x.shape[-1])),
    "normalize": lambda x: F.normalize(x, dim=-1),
    "gelu": F.gelu,
    "glu": F.glu,
    "dropout": F.dropout,
    "sum": lambda x: x.sum((0, 1)),
    "mean": lambda x: x.mean(-1),
    "var": lambda x: x.var(-1),
    "amax": lambda x: x.amax(1),
    "max": lambda x: x.max(-1).values,
    "logsumexp": lambda x: x.logsumexp(-1),
    "cumsum": lambda x: x.cumsum(-1),
    "sort": lambda x: x.sort().values,
    "topk": lambda x: x.topk(8).values,
    "roll": lambda x: x.roll((3, 3), (1, 2)),
    "flip": lambda x: x.flip(1),
    "cat": lambda x: torch.cat([x, x], -1),
    "repeat by expanding": lambda x: x[:, None].expand(-1, 2, -1, -1).flatten(0, 1),
    "repeat_interleave": lambda x: x.repeat_interleave(2, 0),
    "where": lambda x: torch.where(mask(x), x, 0.0),
    "masked_fill": lambda x: x.masked_fill(mask(x), 0),
    "gather": lambda x: x.gather(-1, indices(x, *x.shape)),
    "index": lambda x: x[:, indices(x, 2048)],
    "index_select": lambda x: x.index_select(1, indices(x, 2048)),
    "index_add": lambda x: x.index_add(1, indices(x, x.shape[1]), x),
    "embedding": lambda x: F.embedding(indices(x, 16, 1024), x[0]),
    "cross_entropy": lambda x: F.cross_entropy(x.flatten(0, 1), indices(x, x.shape[0] * x.shape[1])),
    "smoothed cross_entropy": lambda x: F.cross_entropy(
        x, indices(x, len(x), x.shape[2]), label_smoothing=0.1
    ),
    "mse_loss": lambda x: F.mse_loss(x, x.detach()),
    "smooth_l1_loss": lambda x: F.smooth_l1_loss(x, x.detach()),
    "huber_loss": lambda x: F.huber_loss(x, x.detach()),
    "binary cross_entropy": lambda x: F.binary_cross_entropy_with_logits(x, x.detach()),
    "weighted binary cross_entropy": lambda x: F.binary_cross_entropy_with_logits(
        x, x.detach(), x.new_empty(x.shape[-1]), pos_weight=x.new_empty(x.shape[-1])
    ),
    "kl_div": lambda x: F.kl_div(x, x.detach(), reduction="batchmean"),
    "conv1d": lambda x: F.conv1d(x, weight(x, 512, x.shape[1], 3)),
    "depthwise conv1d": lambda x: F.conv1d(x, weight(x, x.shape[1], 1, 4), groups=x.shape[1]),
}
ON_IMAGES = {
    "conv2d": lambda x: F.conv2d(x, weight(x, 128, 64, 3, 3), weight(x, 128), padding=1),
    "depthwise conv2d": lambda x: F.conv2d(x, weight(x, 64, 1, 7, 7), padding=3, groups=64),
    "conv_transpose2d": lambda x: F.conv_transpose2d(x, weight(x, 64, 32, 2, 2), stride=2),
    "batch_norm": lambda x: nn.BatchNorm2d(64, device=x.device, track_running_stats=False)(x),
    "group_norm": lambda x: F.group_norm(x, 8, weight(x, 64), weight(x, 64)),
    "instance_norm": F.instance_norm,
    "max_pool2d": lambda x: F.max_pool2d(x, 3, 2),
    "avg_pool2d": lambda x: F.avg_pool2d(x, 2),
    "adaptive_avg_pool2d": lambda x: F.adaptive_avg_pool2d(x, 7),
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "bilinear": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "reflection": lambda x: F.pad(x, (1, 1, 1, 1), "reflect"),
    "unfold": lambda x: F.unfold(x, 2, stride=2),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
}
ON_HEADS = {
    "attention": attend,
    "causal attention": lambda x: attend(x, is_causal=True, dropout_p=0.1),
    "masked attention": lambda x: attend(x, masked=True),
    "grouped attention": lambda x: attend(x, 4, is_causal=True),
    "grouped and masked attention": lambda x: attend(x, 4, masked=True),
    "attention of an odd width": lambda x: attend(x, width=20),
}
CASES = [
    pytest.param(op, shape, LAYOUTS[layout], id=f"{name}, {layout}")
    for ops, shape, layouts in (
        (ON_ROWS, ROWS, ("dense", "transposed", "strided")),
        (ON_IMAGES, IMAGES, ("dense", "transposed", "channels last")),
        (ON_HEADS, HEADS, ("dense", "strided")),
    )
    for name, op in ops.items()
    for layout in layouts
]


def one_op(op, shape, layout, dtype, device):
    model = nn.Module()
    model.x = nn.Parameter(torch.empty(shape, dtype=dtype, device=device))

    def loss(model, batch):
        result = op(layout(model.x))
        return (result * torch.empty_like(result)).sum()  # so that the gradient is dense, as in a model

    return model, ckconf.Step(None, loss)


@pytest.fixture(scope="module", autouse=True)
def emptied():
    empty_device()


def peaks(op, shape, layout, dtype):
    estimate = ckconf.estimate(*one_op(op, shape, layout, dtype, "meta"), target="cuda")
    model, step = one_op(op, shape, layout, dtype, "cuda")
    for _ in range(2):  # a workspace that cuBLAS keeps is taken in the first
        model.zero_grad()
        others = torch.cuda.memory_stats()["requested_bytes.all.current"] - model.x.nbytes
        torch.cuda.reset_peak_memory_stats()
        step.loss(model, None).backward()
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"] - others
    return estimate.peak_bytes, peak


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize(("op", "shape", "layout"), CASES)
def test_the_peak_of_an_op(op, shape, layout, dtype, stub):
    """Under the stub alone, since the real cuDNN and cuFFT add workspace of their own."""
    estimated, measured = peaks(op, shape, layout, dtype)
    assert estimated == pytest.approx(measured, rel=0.005)


# Each takes `new`, which makes a tensor of a given shape.
PRODUCTS = {
    "mm": lambda new: new(100, 200) @ new(200, 300),
    "mm of nothing": lambda new: new(100, 0) @ new(0, 300),
    "bmm": lambda new: new(4, 100, 200) @ new(4, 200, 300),
    "mv": lambda new: new(100, 200) @ new(200),
    "bias": lambda new: torch.addmm(new(300), new(100, 200), new(200, 300)),
    "bias as a row": lambda new: torch.addmm(new(1, 300), new(100, 200), new(200, 300)),
    "bias as a column": lambda new: torch.addmm(new(100, 1), new(100, 200), new(200, 300)),
    "scaled bias": lambda new: torch.addmm(new(300), new(100, 200), new(200, 300), beta=2),
    "strided bias": lambda new: torch.addmm(new(600)[::2], new(100, 200), new(200, 300)),
    "one output": lambda new: torch.addmm(new(1), new(100, 200), new(200, 1)),
    "matrix added": lambda new: torch.addmm(new(100, 300), new(100, 200), new(200, 300)),
    "scaled matrix added": lambda new: torch.addmm(new(100, 300), new(100, 200), new(200, 300), beta=2),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_the_workspace_of_a_product(name, dtype, stub):
    """The operands are small and need no gradient, so this one op's workspace sets the peak."""

    def product(x):
        return PRODUCTS[name](lambda *shape: x.new_empty(shape)).sum() * x

    estimated, measured = peaks(product, (1,), LAYOUTS["dense"], dtype)
    assert estimated == pytest.approx(measured, abs=8192)
