"""Times steps against each other on a machine whose speed changes from second to second.

Each candidate's step has a thread, and only one runs at a time. They hand over at every block, in forward and
in backward, so that all do the same part of their step at nearly the same moment.
"""

import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import numpy as np

from benchmarks.models import Workload

_PATIENCE = 120  # seconds to wait for a turn, after which another candidate has failed


class _Runner:
    def __init__(self, workload: Workload) -> None:
        self.turn = threading.Semaphore(0)
        self.following = self
        self.stretches: list[float] = []
        self._workload = workload
        self._start = 0.0
        self._in_forward = True

    def step(self) -> None:
        workload = self._workload
        with ExitStack() as hooks:
            for block in workload.blocks:
                hooks.enter_context(block.register_forward_hook(self._after_block))
            self._begin()
            loss = workload.loss(workload.model, workload.batch)
            self._in_forward = False
            loss.backward()
            workload.model.zero_grad()
            self._end()

    def _after_block(self, block: Any, args: Any, output: Any) -> None:
        if self._in_forward:
            (output[0] if isinstance(output, tuple) else output).register_hook(self._hand_over)
            self._hand_over()

    def _hand_over(self, *_: Any) -> None:
        self._end()
        self._begin()

    def _begin(self) -> None:
        if not self.turn.acquire(timeout=_PATIENCE):
            raise TimeoutError("another candidate never handed over")
        self._start = time.thread_time()

    def _end(self) -> None:
        self.stretches.append(time.thread_time() - self._start)
        self.following.turn.release()


def _one_round(workloads: list[Workload], order: np.ndarray) -> list[list[float]]:
    runners = list(map(_Runner, workloads))
    for place, following in zip(order, np.roll(order, -1), strict=True):
        runners[place].following = runners[following]
    runners[order[0]].turn.release()
    with ThreadPoolExecutor(len(runners)) as pool:
        list(pool.map(_Runner.step, runners))
    return [runner.stretches for runner in runners]


def seconds_in_turns(workloads: Mapping[str, Workload], repeats: int) -> dict[str, float]:
    """For each stretch, a candidate's median share of what all took together, times the best such total."""
    orders = np.random.default_rng(0)
    rounds = [
        _one_round(list(workloads.values()), orders.permutation(len(workloads))) for _ in range(repeats)
    ]
    seconds = np.array(rounds)  # by round, candidate and stretch
    totals = seconds.sum(axis=1, keepdims=True)
    steps = (np.median(seconds / totals, axis=0) * totals.min(axis=0)).sum(axis=1)
    return dict(zip(workloads, steps.tolist(), strict=True))
