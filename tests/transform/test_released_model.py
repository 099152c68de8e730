"""A model that the released version saved with `torch.save` opens whole, and trains under its policy."""

import copy
import io
import pickle

import pytest
import torch

import ckconf
from benchmarks.harness import assert_same
from ckconf.runtime.offload import offloaded_bytes
from tests import zoo
from tests.transform.released.make_model import FILES, plain_model
from tests.transform.test_apply import saved_and_loaded
from tests.transform.training import runs_of, saved_bytes, train


def case_of(model):
    torch.manual_seed(0)
    return zoo.Case(model, tuple(torch.randn(2, 256, 8)), zoo.regression_loss)


pytestmark = pytest.mark.filterwarnings("ignore::ckconf.CkconfWarning")


@pytest.fixture(params=FILES)
def commit(request):
    return request.param


@pytest.fixture
def released(commit):
    return case_of(torch.load(FILES[commit][0], weights_only=False))


@pytest.fixture
def plain(released):
    model = plain_model()
    model.load_state_dict(released.model.state_dict())
    return case_of(model)


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy, saved_and_loaded])
def test_it_trains_exactly(released, plain, duplicate, commit):
    found, expected = train(case_of(duplicate(released.model)), 3), train(plain, 3)
    assert_same(found, expected, 1e-5 * ("tiled" in FILES[commit][1]))


def test_it_holds_what_the_same_policy_holds_today(released, plain, commit):
    without = saved_bytes(plain)
    ckconf.apply(plain.model, {"rules": FILES[commit][1]})
    for case in (released, plain):
        train(case, 2)
    assert saved_bytes(released) == saved_bytes(plain) < without / 2


def test_it_recomputes_and_offloads(released):
    with offloaded_bytes() as moved:
        assert all(runs_of(released.model[place][0], released) > 1 for place in (0, 2, 3, 4, 6, 8))
    assert moved.sent["disk"] > 0


def test_saved_again_it_names_one_function_of_ours(released):
    names = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    Noting(io.BytesIO(pickle.dumps(released.model))).load()
    assert {name for name in names if name.startswith("ckconf")} == {"ckconf.runtime.pickling.empty"}


def test_another_policy_takes_its_place(released, plain):
    ckconf.apply(released.model, "none")
    assert [set(vars(each)) for each in released.model.modules() if "forward" in vars(each)] == []
    assert saved_bytes(released) == saved_bytes(plain)
