"""Tiles on torch's CUDA allocator and streams."""

import pytest
import torch

import ckconf
from benchmarks.long_context import qlora, step_of
from ckconf.memory import build_optimizer, run_step
from tests import zoo
from tests.tiles.losses import plain as cross_entropy
from tests.tiles.support import Tiny, assert_same, chunked, outcome, tiled, tokens, with_policy
from tests.tiles.test_models import small_tiles

BOTH = {"rules": tiled()["rules"] | chunked()["rules"]}


@pytest.mark.cuda
def test_a_later_step_never_waits_for_the_device(stub):
    model, _ = with_policy(Tiny().cuda(), BOTH)
    ids = tokens().cuda()
    for _ in range(3):
        with stub.counting() as counts:
            cross_entropy(model(ids)[:, :-1], ids[:, 1:]).backward()
    assert counts.launches and not counts.syncs


@pytest.mark.cuda
def test_a_layer_of_llama_8b_in_4_bits_takes_what_was_estimated():
    for library in ("bitsandbytes", "peft"):
        pytest.importorskip(library)
    before = torch.cuda.memory_allocated()
    model, step = qlora("cuda", layers=1), step_of(32768, "cuda")
    estimated = ckconf.estimate(model, step, "long_context")
    handle, optimizer = ckconf.apply(model, "long_context"), build_optimizer(model, step)
    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        run_step(model, step, optimizer)
    assert torch.cuda.max_memory_allocated() - before == pytest.approx(estimated.peak_bytes, rel=0.02)
    assert handle.notes == ("rule 'paired_attention' matches no module.",)


@pytest.mark.cuda(devices=2)
@pytest.mark.parametrize(
    "moved", [("model.layers.1", "model.norm", "lm_head"), ("model.norm", "lm_head"), ("lm_head",)], ids=len
)
def test_a_model_that_spans_two_devices_keeps_its_logits_chunked(moved):
    accelerate = pytest.importorskip("accelerate")
    case = zoo.build("llama", layers=2, tie_word_embeddings=False)
    parts = (
        "model.embed_tokens",
        "model.rotary_emb",
        "model.layers.0",
        "model.layers.1",
        "model.norm",
        "lm_head",
    )
    model = accelerate.dispatch_model(case.model, {part: int(part in moved) for part in parts})
    handle = ckconf.apply(model, small_tiles())
    ids = case.batch["labels"].cuda()
    output = model(ids, labels=ids)
    assert output.logits.device == ids.device
    (output.loss + output.logits.logsumexp(-1).mean()).backward()
    assert all(weight.grad.device == weight.device for weight in model.parameters())
    assert not [note for note in handle.notes if "matches no module" not in note]


def sixteen_bit_head(width, words, rows):
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(width, words, bias=False, device="cuda", dtype=torch.bfloat16)
    )
    ckconf.apply(model, {"rules": {"head": {"match": {"name": "0"}, "mode": "chunked_loss", "rows": 64}}})
    x = torch.randn(rows, width, device="cuda", dtype=torch.bfloat16)
    return model, (x, torch.randint(words, (rows,), device="cuda"))


def float_loss(model, batch):
    return torch.nn.functional.cross_entropy(model(batch[0]).float(), batch[1])


@pytest.mark.cuda
def test_a_tile_adds_to_a_sixteen_bit_heads_gradient_inside_its_matmul():
    model, batch = sixteen_bit_head(4096, 32768, 256)
    before, weight = torch.cuda.memory_allocated(), model[0].weight
    torch.cuda.reset_peak_memory_stats()
    float_loss(model, batch)
    # The sum in float32 is twice the weight, and a product beside it would be once more.
    assert 2 * weight.nbytes < torch.cuda.max_memory_allocated() - before < 2.5 * weight.nbytes


@pytest.mark.gpu
def test_that_gradient_is_the_plain_one():
    model, batch = sixteen_bit_head(128, 1000, 1024)
    float_loss(model, batch).backward()
    exact = model[0].weight.detach().double().requires_grad_()
    torch.nn.functional.cross_entropy(batch[0].double() @ exact.T, batch[1]).backward()
    assert (model[0].weight.grad - exact.grad).norm() < 0.02 * exact.grad.norm()


@pytest.mark.gpu
def test_tiles_give_the_plain_gradients_with_the_fused_dropout():
    plain = Tiny()
    plain.mlp.append(torch.nn.Dropout(0.3))
    model, _ = with_policy(plain.cuda(), BOTH)

    def loss(model):
        return cross_entropy(model(tokens().cuda()), tokens().cuda())

    assert_same(outcome(model, loss), outcome(plain, loss), 1e-5)


@pytest.mark.slow
@pytest.mark.cuda
def test_trls_triton_kernel_gets_tiles():
    utils = pytest.importorskip("trl.trainer.utils")
    model = torch.nn.Sequential(torch.nn.Linear(64, 32768, bias=False, device="cuda"))
    handle = ckconf.apply(model, {"rules": {"head": {"match": {"name": "0"}, "mode": "chunked_loss"}}})
    batch, labels = torch.zeros(1, 8192, 64, device="cuda"), torch.zeros(1, 8192, device="cuda").long()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    utils.selective_log_softmax(model(batch), labels).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 0.2 * 8192 * 32768 * 4
    assert not handle.notes
