"""A loader's thread draws from torch's generator while a model that draws nothing trains."""

from concurrent.futures import ThreadPoolExecutor, wait
from queue import SimpleQueue

import pytest
import torch

import ckconf
from benchmarks.harness import RULES, Places, seed
from tests.hazards.case import Does, Net, data, mlp

pytestmark = pytest.mark.filterwarnings("ignore::ckconf.CkconfWarning")


@pytest.mark.parametrize("key", RULES)
def test_a_loader_draws_what_it_would_without_a_policy(key):
    drawn = SimpleQueue()  # which no replay can roll back

    def load():
        """Has the loader draw now, and waits unless something holds it up."""
        wait([loader.submit(lambda: drawn.put(torch.rand(()).item()))], 0.02)

    model = Net(mlp(Does(lambda self, x: (load(), x)[1])))
    part = "block" if len(RULES[key].keys) == 1 else r"block\.\d"
    head = "block" if len(RULES[key].keys) == 1 else "head"
    ckconf.apply(model, RULES[key].policy(Places(block="block", part=part, head=head), rows=2))
    seed()
    with ThreadPoolExecutor(1) as loader:
        for _ in range(5):
            loss = model(data())
            load()
            loss.backward()
    found = [drawn.get() for _ in range(drawn.qsize())]
    seed()
    assert len(found) >= 10
    assert found == [torch.rand(()).item() for _ in found]
