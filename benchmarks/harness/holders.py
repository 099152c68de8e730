"""The ways in which Python can hold a level of 0 or 1 that a forward reads.

Each holder is a module whose own `forward` reads the level, as a user's would, and whose `set` changes it.
"""

import contextvars
import enum
import itertools
import os
import threading
import weakref
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

HOLDERS: dict[str, type["Holder"]] = {}


class Holder(nn.Module):
    """A subclass is listed under its `name`. What `set` returns is to be handed to `forward`."""

    def __init_subclass__(cls, name):
        HOLDERS[name] = cls

    def __init__(self):
        super().__init__()
        self.build()
        self.set(0)

    def build(self):
        """Make what `set` changes in place."""


class Box:
    def __init__(self):
        self.level = 0

    def read(self):
        return self.level


# ------------------------------------------------------------- On the module


class Attribute(Holder, name="attribute"):
    def set(self, level):
        self.level = level

    def forward(self, argument):
        return self.level


class InList(Holder, name="list"):
    def build(self):
        self.levels = [0]

    def set(self, level):
        self.levels[-1] = level

    def forward(self, argument):
        return self.levels[-1]


class InLongList(InList, name="long_list"):
    def build(self):
        self.levels = [0] * 3000


class InDeque(InList, name="deque"):
    def build(self):
        self.levels = deque([0], maxlen=2)


class InArray(InList, name="numpy_array"):
    def build(self):
        self.levels = np.zeros(3)


class InLargeArray(InList, name="large_numpy_array"):
    def build(self):
        self.levels = np.zeros(20_000)


class InBytes(InList, name="bytearray"):
    def build(self):
        self.levels = bytearray(2)


class InTuple(Holder, name="tuple"):
    def set(self, level):
        self.levels = ("level", level)

    def forward(self, argument):
        return self.levels[1]


class InDict(Holder, name="dict"):
    def build(self):
        self.options = {}

    def set(self, level):
        self.options["level"] = level

    def forward(self, argument):
        return self.options["level"]


class InSet(Holder, name="set"):
    def build(self):
        self.flags = set()

    def set(self, level):
        (self.flags.add if level else self.flags.discard)("on")

    def forward(self, argument):
        return int("on" in self.flags)


class Level(enum.Enum):
    OFF = 0
    ON = 1


class InEnum(Holder, name="enum"):
    def set(self, level):
        self.level = Level(level)

    def forward(self, argument):
        return int(self.level is Level.ON)


class InTensor(Holder, name="scalar_tensor"):
    def build(self):
        self.level = torch.zeros(())

    def set(self, level):
        self.level.fill_(level)

    def forward(self, argument):
        return self.level


class InBuffer(InTensor, name="buffer"):
    def build(self):
        self.register_buffer("level", torch.zeros(()))


class InBufferData(InBuffer, name="buffer_data"):
    def set(self, level):
        self.level.data.fill_(level)


class InIterator(Holder, name="iterator"):
    """At level 1, each read gives another value than the one before."""

    def set(self, level):
        self.levels = itertools.cycle([level, 0])

    def forward(self, argument):
        return next(self.levels)


class InGenerator(InIterator, name="generator"):
    def set(self, level):
        self.levels = (level * (count % 2) for count in itertools.count(1))


# --------------------------------------------------- On an object of the module


class InObject(Holder, name="object"):
    def build(self):
        self.config = Box()

    def set(self, level):
        self.config.level = level

    def forward(self, argument):
        return self.config.level


class InNamespace(InObject, name="namespace"):
    def build(self):
        self.config = SimpleNamespace()


class Slotted:
    __slots__ = ("level",)


class InSlots(InObject, name="slots"):
    def build(self):
        self.config = Slotted()


class Guarded:
    @property
    def level(self):
        return self._level

    @level.setter
    def level(self, level):
        self._level = level


class InProperty(InObject, name="property"):
    def build(self):
        self.config = Guarded()


class BesideLock(InObject, name="object_with_a_lock"):
    def build(self):
        self.config = Box()
        self.config.lock = threading.Lock()


class InThreadLocal(InObject, name="thread_local"):
    def build(self):
        self.config = threading.local()


@dataclass(frozen=True)
class Frozen:
    level: int


class InFrozenDataclass(InObject, name="frozen_dataclass"):
    def set(self, level):
        self.config = Frozen(level)


class Named(NamedTuple):
    level: int


class InNamedTuple(InObject, name="namedtuple"):
    def set(self, level):
        self.config = Named(level)


@dataclass
class Inner:
    level: int = 0


@dataclass
class Outer:
    inner: Inner = field(default_factory=Inner)


class InNestedDataclass(Holder, name="nested_dataclass"):
    def build(self):
        self.config = Outer()

    def set(self, level):
        self.config.inner.level = level

    def forward(self, argument):
        return self.config.inner.level


class DeepInside(Holder, name="deep_nesting"):
    def build(self):
        self.tree = Box()
        for _ in range(12):
            self.tree = {"below": self.tree}

    def leaf(self):
        node = self.tree
        while isinstance(node, dict):
            node = node["below"]
        return node

    def set(self, level):
        self.leaf().level = level

    def forward(self, argument):
        return self.leaf().level


class OnAnotherLayer(Holder, name="another_layer"):
    def build(self):
        self.others = [nn.Identity()]  # in a list, so that it is no submodule

    def set(self, level):
        self.others[0].level = level

    def forward(self, argument):
        return self.others[0].level


_KEPT_ALIVE = Box()


class BehindWeakReference(Holder, name="weakref"):
    def build(self):
        self.reference = weakref.ref(_KEPT_ALIVE)

    def set(self, level):
        self.reference().level = level

    def forward(self, argument):
        return self.reference().level


# --------------------------------------------------------------- In a function


class InClosure(Holder, name="closure"):
    def build(self):
        level = 0

        def write(value):
            nonlocal level
            level = value

        self.read, self.set = lambda: level, write

    def forward(self, argument):
        return self.read()


class InBoundMethod(InClosure, name="bound_method"):
    def build(self):
        self.read = Box().read

    def set(self, level):
        self.read.__self__.level = level


class InPartial(InClosure, name="partial"):
    def build(self):
        self.read = partial(lambda level: level, level=0)

    def set(self, level):
        self.read.keywords["level"] = level


class InDefaultArgument(InClosure, name="default_argument"):
    def build(self):
        self.read = lambda level=0: level

    def set(self, level):
        self.read.__defaults__ = (level,)


class OnFunction(InObject, name="function_attribute"):
    def build(self):
        self.config = lambda: None


# -------------------------------------------------------------- In an argument


class InArgument(Holder, name="argument"):
    def set(self, level):
        return level

    def forward(self, argument):
        return argument


class InEnumArgument(Holder, name="enum_argument"):
    def set(self, level):
        return Level(level)

    def forward(self, argument):
        return argument.value


_HANDED_ON = Box()


class InObjectArgument(Holder, name="object_argument"):
    def set(self, level):
        _HANDED_ON.level = level
        return _HANDED_ON

    def forward(self, argument):
        return argument.level


# ------------------------------------------------------------ Outside the model

LEVEL = 0
OPTIONS = {"level": 0}
CONFIG = Box()
settings = ModuleType("settings")  # as `import settings` would give
CURRENT = contextvars.ContextVar("level")


class OnClass(Holder, name="class_attribute"):
    def set(self, level):
        OnClass.level = level

    def forward(self, argument):
        return self.level


class InGlobal(Holder, name="global"):
    def set(self, level):
        global LEVEL
        LEVEL = level

    def forward(self, argument):
        return LEVEL


def current_level():
    return LEVEL


class InGlobalOfFunction(InGlobal, name="global_of_a_function"):
    def forward(self, argument):
        return current_level()


class InGlobalOfMethod(InGlobal, name="global_of_a_method"):
    def read(self):
        return LEVEL

    def forward(self, argument):
        return self.read()


class InGlobalDict(Holder, name="global_dict"):
    def set(self, level):
        OPTIONS["level"] = level

    def forward(self, argument):
        return OPTIONS["level"]


class InGlobalObject(Holder, name="global_object"):
    def set(self, level):
        CONFIG.level = level

    def forward(self, argument):
        return CONFIG.level


class InImportedModule(Holder, name="imported_module"):
    def set(self, level):
        settings.level = level

    def forward(self, argument):
        return settings.level


class InContextVariable(Holder, name="contextvar"):
    def set(self, level):
        CURRENT.set(level)

    def forward(self, argument):
        return CURRENT.get()


class InEnvironment(Holder, name="environ"):
    def set(self, level):
        os.environ["HOLDER_LEVEL"] = str(level)

    def forward(self, argument):
        return int(os.environ["HOLDER_LEVEL"])
