"""TorchScript's entry points, which newer releases of torch no longer export.

ckconf meets their results on the older ones. The code is still there, so the tests run on every release.
"""

from torch.jit._script import script
from torch.jit._trace import trace

__all__ = ["script", "trace"]
