"""Estimates of quantized models, against the allocator and against the formats' definitions."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import ckconf
from tests.memory.truth import levels

bnb = pytest.importorskip("bitsandbytes")

BLOCKS = {"rules": {"blocks": {"match": {"name": r"\d"}}}}
WIDTH, INNER = 256, 1024
LAYERS = {
    "nf4": lambda: bnb.nn.Linear4bit(WIDTH, INNER, False, torch.float32, quant_type="nf4"),
    "fp4": lambda: bnb.nn.Linear4bit(WIDTH, INNER, False, torch.float32, compress_statistics=False),
    "int8": lambda: bnb.nn.Linear8bitLt(WIDTH, INNER, False, has_fp16_weights=False, threshold=6.0),
}


def stack(kind, device="cpu", blocks=3):
    with torch.device(device):
        parts = [(nn.LayerNorm(WIDTH), LAYERS[kind](), nn.GELU(), nn.AvgPool1d(4)) for _ in range(blocks)]
        return nn.Sequential(*(nn.Sequential(*each) for each in parts))


def step_of(rows, device="cpu"):
    return ckconf.Step(torch.randn(2, rows // 2, WIDTH, device=device), lambda m, x: m(x).square().mean())


@pytest.mark.parametrize("policy", [None, BLOCKS], ids=["none", "full"])
@pytest.mark.parametrize("kind", LAYERS)
def test_a_model_without_weights_has_the_peak_of_the_loaded_one(kind, policy):
    """With 16 rows, most of what the step allocates is the buffer that a weight is dequantized into."""
    step, loaded = step_of(16), stack(kind).to("cpu")
    step.loss(loaded, step.batch)
    measured = ckconf.measure(loaded, step, policy).peak_bytes
    for model in (stack(kind, "meta"), stack(kind), loaded):
        assert ckconf.estimate(model, step, policy).peak_bytes == pytest.approx(measured, rel=0.01)


@pytest.mark.parametrize(
    ("kind", "bits"), [("nf4", 4 + 8 / 64 + 32 / 64 / 256), ("fp4", 4.5), ("int8", 8.125)]
)
def test_weights_take_the_bits_that_their_format_defines(kind, bits):
    found = ckconf.estimate(stack(kind, "meta"), step_of(2))
    others = 2 * WIDTH * 4 * 3 + found.by_kind["batch"]
    assert found.resident_bytes - others == pytest.approx(3 * WIDTH * INNER * bits / 8, rel=0.01)


@settings(max_examples=10, deadline=None)
@given(
    widths=st.tuples(st.integers(4, 200), st.integers(4, 200)),
    compressed=st.booleans(),
    storage=st.sampled_from([torch.uint8, torch.bfloat16]),
)
def test_any_4_bit_weight_has_the_size_that_the_library_gives_it(widths, compressed, storage):
    def resident(layer):
        model = nn.Sequential(nn.LayerNorm(widths[0]), layer)
        return ckconf.estimate(model, ckconf.Step(torch.ones(2, widths[0]), step_of(2).loss)).resident_bytes

    layer = bnb.nn.Linear4bit(*widths, compress_statistics=compressed, quant_storage=storage)
    assert resident(layer) == resident(layer.to("cpu"))


def test_a_quantized_product_counts_its_flops():
    rows = 16
    found = ckconf.estimate(stack("nf4", "meta"), step_of(rows), target="h100")
    assert found.flops == 3 * 2 * (2 * rows * WIDTH * INNER)  # forward, and the gradient of the input


def test_an_estimate_leaves_the_weights_and_the_library_as_they_were():
    bnb.functional.name2qmap.clear()
    model = stack("nf4")
    weights, twin = list(model.parameters()), copy.deepcopy(model)
    step = step_of(16)
    ckconf.estimate(model, step, target="cuda")
    assert all(a is b for a, b in zip(weights, model.parameters(), strict=True))
    assert torch.equal(model.to("cpu")(step.batch), twin.to("cpu")(step.batch))


def test_for_a_gpu_8_bit_layers_multiply_integers():
    """There the product is int32, then float16, then the input's dtype."""
    rows = 4096
    layer = stack("int8", "meta", blocks=1)[0][1]
    model = nn.Sequential(nn.LayerNorm(WIDTH), layer, nn.AvgPool1d(INNER))
    found = ckconf.estimate(model, step_of(rows), target="cuda")
    assert found.by_kind["workspace"] == rows * INNER * (4 + 2)
    assert any("outlier" in line for line in found.assumptions)


def test_a_config_that_names_a_format_which_the_layers_lack_is_reported():
    model = nn.Linear(WIDTH, 4)
    model.config = type("Config", (), {"quantization_config": {"quant_method": "awq"}})()
    assert any("awq" in line for line in ckconf.estimate(model, step_of(2)).assumptions)


@pytest.mark.usefixtures("no_blas_workspace")
def test_the_8_bit_optimizer_is_estimated_with_its_scratch():
    model = nn.Sequential(nn.Linear(WIDTH, INNER), nn.Linear(INNER, WIDTH))
    step = ckconf.Step(step_of(2).batch, step_of(2).loss, bnb.optim.AdamW8bit)
    found = ckconf.estimate(model, step)
    optimizer = step.optimizer(model.parameters())
    step.loss(model, step.batch).backward()
    optimizer.step()
    weights = sum(each.nbytes for each in model.parameters())
    assert found.by_kind["optimizer state"] == pytest.approx(weights / 2, rel=0.05)
    assert found.peak_bytes - found.resident_bytes - weights == pytest.approx(
        max(levels(optimizer.step)), rel=0.01
    )
    assert "workspace" not in ckconf.estimate(model, step, target="cuda").by_kind


@pytest.mark.slow
@pytest.mark.parametrize("policy", [None, BLOCKS], ids=["none", "full"])
def test_torchao_without_weights(policy):
    torchao = pytest.importorskip("torchao.quantization")

    def build(device):
        with torch.device(device):
            model = nn.Sequential(
                *(nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)) for _ in "abc")
            )
        torchao.quantize_(model, torchao.Int8WeightOnlyConfig())
        return model

    step = step_of(64)
    measured = ckconf.measure(build("cpu"), step, policy).peak_bytes
    assert ckconf.estimate(build("meta"), step, policy).peak_bytes == pytest.approx(measured, rel=0.02)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_the_figure_for_a_gpu_is_that_of_the_librarys_cuda_code(kind):
    measured = ckconf.measure(stack(kind).to("cuda"), step_of(4096, "cuda"), BLOCKS).peak_bytes
    found = ckconf.estimate(stack(kind, "meta"), step_of(4096), BLOCKS, target="cuda")
    assert found.peak_bytes == pytest.approx(measured, rel=0.02)
