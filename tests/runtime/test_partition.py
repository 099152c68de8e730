"""The partition as a pure function, on graphs small enough to work out by hand."""

import pytest
import torch

from ckconf.graph.graph import Graph, Op, Save, Storage
from ckconf.graph.ops import facts_of
from ckconf.graph.partition import needed_for, partition

aten = torch.ops.aten
SIZE = 4096


def op(overload, reads, makes=(), writes=()):
    return Op(facts_of(overload), reads=tuple(reads), makes=tuple(makes), writes=tuple(writes))


def graph(*events, sizes=()):
    """Storage 0 is the input."""
    made = [number for event in events if isinstance(event, Op) for number in event.makes]
    own = [Storage(dict(sizes).get(number, SIZE), "private") for number in sorted(made)]
    return Graph(events, (Storage(SIZE, "imported"), *own), arguments=(0,), results=())


def held_and_run(graph, kept):
    needed = needed_for(partition(graph, kept).saved.values())
    held = {value.storage for value in needed if value.recipe is None}
    return held, {value.storage for value in needed if value.recipe is not None}


MLP = graph(
    op(aten.mm.default, [0], [1]),
    Save(1, ""),
    op(aten.gelu.default, [1], [2]),
    Save(2, ""),
    op(aten.mm.default, [2], [3]),
)


@pytest.mark.parametrize(
    ("kept", "held", "run"), [({0, 4}, {1}, {2}), (set(), {0}, {1, 2}), ({0, 2, 4}, {1, 2}, set())]
)
def test_a_kept_result_is_held_and_the_rest_is_made_from_it(kept, held, run):
    assert held_and_run(MLP, kept) == (held, run)


def test_a_saved_tensor_is_held_in_place_of_a_kept_result_that_nothing_else_needs():
    rotated = graph(op(aten.mm.default, [0], [1]), op(aten.neg.default, [1], [2]), Save(2, ""))
    assert held_and_run(rotated, {0}) == ({2}, set())


@pytest.mark.parametrize(("size", "held"), [(SIZE // 32, {1}), (SIZE // 16, {0})])
def test_only_a_much_smaller_reduction_is_held(size, held):
    reduced = graph(Save(0, ""), op(aten.mean.dim, [0], [1]), Save(1, ""), sizes={1: size})
    assert held_and_run(reduced, set())[0] == {0} | held


def test_what_a_recipe_read_is_copied_before_a_write():
    events = Save(0, ""), op(aten.neg.default, [0], [1]), Save(1, ""), op(aten.relu_.default, [0], writes=[0])
    (source,) = partition(graph(*events), set()).saved[2].recipe.inputs
    assert (source.storage, source.is_copy) == (0, True)
