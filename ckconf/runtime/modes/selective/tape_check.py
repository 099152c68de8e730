"""Compares what a checked call of a selective region recomputes with what its forward saved."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from ckconf._torch.autograd import after_backward, in_backward
from ckconf.errors import RecomputeError
from ckconf.runtime.layout import Layout
from ckconf.runtime.modes.selective.recipes import OpRecipe, RecipeOwner
from ckconf.runtime.region import Region
from ckconf.runtime.replay import noise
from ckconf.runtime.replay.comparison import measured
from ckconf.runtime.replay.fingerprint import Fingerprint, Pair, differing
from ckconf.runtime.replay.schedule import CallCheck
from ckconf.runtime.saved.values import Value
from ckconf.runtime.tensors import whole_storage


class TapeCheck:
    """On a CPU each tensor is compared as it is made. An accelerator's wait for the end of backward.

    By then nothing can be made again. So after a difference that could be noise, the check stays due, and
    from then on it makes a tensor that differs several times, to see how far those differ from each other.
    """

    def __init__(self, call: RecipeOwner, check: CallCheck) -> None:
        self._call = call
        self._check = check
        self._waiting: list[tuple[Fingerprint, Fingerprint | None]] = []
        self._inputs: list[Pair] = []
        self._is_queued = False
        call.keeps_recipes = call.region.habits.is_noisy

    def expect_input(self, tensor: Tensor) -> Callable[[Tensor], None]:
        """For an input that another region recomputes. Call the result with what that region makes."""
        return partial(self._note_input, measured(whole_storage(tensor)))

    def get(self, value: Value, layout: Layout, first: Fingerprint | None) -> Tensor:
        """The saved tensor that lies in `value`, which should match `first`."""
        tensor = self._make(value, layout)
        if first is None:
            pass
        elif first.is_cpu:
            if differing([(first, measured(tensor))]):
                raise unseen_write(self._call.region)
        elif self._call.keeps_recipes:
            runs = [first, measured(tensor)]
            while not self._is_noise(runs):
                if len(runs) > noise.MOST_REPLAYS:
                    raise unseen_write(self._call.region)
                del tensor
                tensor = self._make(value, layout)
                runs.append(measured(tensor))
        else:
            self._waiting.append((first, measured(tensor)))
        if not self._is_queued and in_backward():
            self._is_queued = True
            after_backward(self._conclude)
        return tensor

    def _make(self, value: Value, layout: Layout) -> Tensor:
        tensor = layout.over(value.get())
        pending, seen = [value] * self._call.keeps_recipes, set()
        while pending:
            made = pending.pop()
            if made not in seen and isinstance(made.recipe, OpRecipe):
                seen.add(made)
                made.tensor = None
                pending += made.recipe.inputs
        return tensor

    def _is_noise(self, runs: list[Fingerprint | None]) -> bool:
        rounding = noise.rounding_of([*runs, *(first for first, _ in self._inputs)])
        timed = noise.between_algorithms(self._call.region.module, rounding)
        expected = max(noise.inherited_noise(self._inputs, rounding), timed)
        return noise.first_change([runs], rounding, expected) is None

    def _conclude(self) -> None:
        waiting, self._waiting, self._is_queued = self._waiting, [], False
        inputs, self._inputs = self._inputs, []
        changed = [waiting[place] for place in differing(waiting)]
        if not changed:
            return self._check.note_backward()
        self._call.region.habits.is_noisy = True
        loudest = noise.loudest_noise(noise.rounding_of([first for first, _ in (*waiting, *inputs)]))
        # The first tensor to differ is the last that backward asks for. Later ones may have amplified it.
        if changed[-1][0].chunks and noise.distances(changed[-1:])[0] > loudest:
            raise unseen_write(self._call.region)

    def _note_input(self, first: Fingerprint | None, tensor: Tensor) -> None:
        self._inputs.append((first, measured(whole_storage(tensor))))


def unseen_write(region: Region) -> RecomputeError:
    return region.refusal(
        "a recomputed tensor had other values. Something writes to it without going through "
        "torch's ops, as an in-place Triton kernel does, or an op has state of its own",
        "Use `mode: full`",
    )
