"""Whether a model is being turned into a program that runs without Python."""

import torch

from ckconf._torch.compiler import runs_while_tracing
from ckconf._torch.missing import private_or

# Where one of these has gone, so has the way of tracing that it tells of.
_is_tracing = private_or("torch._C._is_tracing", bool)
_is_symbolic_tracing = private_or("torch.fx._symbolic_trace.is_fx_symbolic_tracing", bool)
_script = private_or("torch.jit._script", None)


@runs_while_tracing
def is_exporting() -> bool:
    """Not traced, because before torch 2.14 `torch.compile` reads the flag as always true."""
    return torch.compiler.is_exporting()


def is_recording() -> bool:
    """Whether `torch.jit.trace` or `torch.fx.symbolic_trace` is running the model."""
    return _is_tracing() or _is_symbolic_tracing()


def is_scripting() -> bool:
    """Whether `torch.jit.script` is compiling. `torch.jit.is_scripting` is true only in its result."""
    return not getattr(_script, "_TOPLEVEL", True)
