"""TorchScript's entry points, which torch 2.16 no longer exports.

ckconf meets their results on earlier releases. The code is still there, so the tests run on every release.
"""

from torch.jit._script import script
from torch.jit._trace import trace

__all__ = ["script", "trace"]
