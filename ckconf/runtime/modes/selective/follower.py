"""Holds a call against its region's route, so that the tape sees only the ops that will run again.

Each torch function is compared with the route before it runs. From the first that differs, the tape sees all.
"""

from collections.abc import Callable, Collection, Iterator
from itertools import repeat
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from ckconf._torch.autograd import inside_function_transform
from ckconf._torch.compiler import compiler_is_tracing, never_traced
from ckconf.graph.ops import OpFacts, flat_results
from ckconf.graph.partition import Action
from ckconf.runtime.modes.selective import batch_norm
from ckconf.runtime.modes.selective.recorder import Recorder
from ckconf.runtime.modes.selective.route import Event, Handling, Route, signature_of
from ckconf.runtime.modes.selective.tape import OpMode, Tape, Written
from ckconf.runtime.tensors import is_strided

_RUN, _TRACK, _RECORD = Handling.RUN, Handling.TRACK, Handling.RECORD  # an enum's members are slow to look up
_NO_EVENT = Event(object())


class Follower(TorchFunctionMode):
    """With no route, it only tells `recorder` where each torch function begins and ends."""

    def __init__(self, tape: Tape, route: Route | None, new_recorder: Callable[[], Recorder]) -> None:
        self.recorder = new_recorder() if route is None else None
        self._tape, self._route, self._new_recorder = tape, route, new_recorder
        self._events: Iterator[Event] = repeat(_NO_EVENT) if route is None else iter(route.events)
        self._op = _NO_EVENT
        self.lingering: list[Any] = []

    @never_traced
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling() or self._tape.paused:
            return function(*args, **(kwargs or {}))
        event = next(self._events)
        if event.key != function:
            return self._record(event, function, args, kwargs or {})
        handling = event.handling
        if handling is _RUN and not kwargs:
            return function(*args)
        kwargs = kwargs or {}
        if handling is _RECORD:
            if signature_of(args, kwargs) != event.signature:
                return self._record(event, function, args, kwargs)
            result = function(*args, **kwargs)
            if self.recorder is None:  # otherwise it saved other tensors, and so may have run other ops
                self._tape.record_function(function, args, kwargs, result)
        elif handling is not _RUN and handling is not _TRACK:
            with OpMode(self._tape, self):
                result = function(*args, **kwargs)
        elif kwargs and (kwargs.get("inplace") or kwargs.get("out") is not None):
            return self._record(event, function, args, kwargs)
        else:
            result = function(*args, **kwargs)
        if event.lingers:
            self.lingering.append(result)
        if handling is _TRACK:
            for tensor in flat_results(result):
                if isinstance(tensor, Tensor) and is_strided(tensor):
                    self._tape.note_result(tensor)
        return result

    def expect(self, key: object) -> Event | None:
        """The route's next event, if it is this one. Otherwise there is a `recorder` from now on."""
        event = next(self._events)
        if event.key == key:
            return event
        self._leave_route(event)
        return None

    def choose(self, facts: OpFacts, args: Any, written: Written) -> Action:
        event = self.expect(facts)
        if event is not None and (event.action is not Action.NORMALISE or batch_norm.has_shortcut(args)):
            self._op = event
            return event.action
        return self._leave_route(event or _NO_EVENT).choose(facts, args, written)

    def replayed(self, args: Any, kwargs: Any, made: dict[int, Tensor]) -> Collection[int]:
        if self.recorder is not None:
            return self.recorder.replayed(args, kwargs, made)
        if self._op.lingers:
            self.lingering.append(made)
        return self._op.places

    def note_view(self, facts: OpFacts) -> None:
        pass

    def _record(self, event: Event, function: Any, args: Any, kwargs: Any) -> Any:
        if compiler_is_tracing():
            return function(*args, **kwargs)
        recorder = self._leave_route(event)
        if self._route is not None:
            with OpMode(self._tape, recorder):
                return function(*args, **kwargs)
        if inside_function_transform():  # whose tensors have no storage, though its ops' do
            recorder.forgo_route()
            return function(*args, **kwargs)
        recorder.begin_function(function, args, kwargs)
        result = None
        try:
            result = function(*args, **kwargs)
        finally:
            recorder.end_function(result)
        return result

    def _leave_route(self, event: Event) -> Recorder:
        if self.recorder is None:
            assert self._route is not None
            self.recorder, self._events = self._new_recorder(), repeat(_NO_EVENT)
            for facts, running in self._route.ops[: event.ops_before]:  # so that `every` counts on
                self.recorder.keep.keeps(facts, running)
        return self.recorder
