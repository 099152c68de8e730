"""The benchmark's instruments, against figures worked out by hand."""

import shutil
from dataclasses import asdict

import pytest
import torch
from torch import nn

from benchmarks import compare, depth, measuring, models, publish, recipes
from benchmarks.turns import seconds_in_turns

ROWS, WIDTH, BLOCKS = 256, 16, 4
MATMUL_FLOPS = 2 * ROWS * WIDTH * WIDTH


def tiny():
    def block():
        return nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))

    model = nn.Sequential(*(block() for _ in range(BLOCKS)))
    batch = {"x": torch.randn(ROWS, WIDTH, requires_grad=True)}
    return models.Workload(model, batch, lambda model, batch: model(batch["x"]).square().sum(), list(model))


def gradients(workload):
    workload.model.zero_grad()
    workload.loss(workload.model, workload.batch).backward()
    return [parameter.grad for parameter in workload.model.parameters()]


def test_peak_bytes_is_the_most_held_at_once():
    def run():
        held = torch.empty(1000, dtype=torch.uint8)
        for size in (300, 500, 200):
            held.new_empty(size)

    assert measuring.peak_bytes(run) == 1500


@pytest.mark.parametrize(
    ("recipe", "repeated"),
    [
        (recipes.plain, 0),
        (recipes.every_block, BLOCKS),
        (recipes.first_blocks(1), 1),
        (recipes.keep_matmuls, 0),
    ],
)
def test_flops_count_each_repeated_matmul(recipe, repeated):
    # Backward is two matmuls for each one in forward, and a recomputation stops before a block's last.
    assert measuring.step_work(recipe(tiny())).flops == (3 * 2 * BLOCKS + repeated) * MATMUL_FLOPS


@pytest.mark.parametrize("name", sorted(compare.PEERS.keys() - {"compile", "fairscale"}))
def test_each_peer_is_exact_and_saves_memory(name):
    plain = tiny()
    peer = compare.PEERS[name].recipe(recipes.twin(plain))
    assert measuring.step_memory(peer) < measuring.step_memory(plain)
    torch.testing.assert_close(gradients(peer), gradients(plain), rtol=0, atol=0)


def test_timers_take_turns_and_each_keeps_its_best():
    readings = iter([5, 2, 3, 4, 9, 1])
    assert measuring.best_seconds({"a": readings.__next__, "b": readings.__next__}, 3) == {"a": 3, "b": 1}


@pytest.mark.slow
def test_results_reach_the_page_and_leave_its_prose_alone(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setitem(models.MODELS, "vit", tiny)
    rows = compare.compare("vit", ["every_block", "full", "selective"], repeats=1)
    results = publish.Results(tmp_path)
    results.save("vit", "a machine", {name: asdict(row) for name, row in rows.items()})
    page = shutil.copy(publish.ROOT / "docs" / "benchmarks.md", tmp_path / "page.md")
    publish.rewrite(page, publish.tables(results))
    once = page.read_text()
    publish.rewrite(page, publish.tables(results))
    publish.draw(results.comparisons(), tmp_path / "picture.png")
    assert page.read_text() == once
    assert once.startswith("# Benchmarks")
    assert f"| every block | {rows['every_block'].step_bytes / rows['plain'].step_bytes:.1%} |" in once
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize("stack", depth.STACKS)
def test_sqrt_needs_about_twice_the_memory_for_four_times_the_depth(stack):
    pytest.importorskip("transformers")
    shallow, deep = (depth.point(stack, "sqrt", blocks) for blocks in (64, 256))
    assert deep.peak_bytes <= 2.2 * shallow.peak_bytes
    assert max(shallow.most_runs, deep.most_runs) <= 3


def test_candidates_take_turns_at_every_block_in_forward_and_backward():
    order = []

    def workload(name):
        blocks = [torch.nn.Linear(2, 2) for _ in range(2)]
        for place, block in enumerate(blocks):
            block.register_forward_pre_hook(lambda *_, place=place: order.append((name, place)))
            block.bias.register_hook(lambda _, place=place: order.append((name, place)))
        model = torch.nn.Sequential(*blocks)
        return models.Workload(model, torch.ones(2), lambda model, batch: model(batch).sum(), blocks)

    assert seconds_in_turns({name: workload(name) for name in "ab"}, 1).keys() == {"a", "b"}
    assert [place for _, place in order] == [0, 0, 1, 1, 1, 1, 0, 0]
    assert "".join(name for name, _ in order) in ("ab" * 4, "ba" * 4)
