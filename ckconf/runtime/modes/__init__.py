"""The modes. Each is a subclass of `Mode` in a module or folder of its own, and a row of `MODES`.

A mode decides what a call holds for backward and how the rest is made again. It keeps what it learns in its
own attributes. Where held tensors wait is up to the call's `Keeper`, and a mode that calls `forward` again
takes its snapshot and its checks from `replay`. `tiling` has what `tiled` and `chunked_loss` share.
"""

from ckconf.runtime.call import Mode
from ckconf.runtime.modes.chunked_loss import ChunkedLoss
from ckconf.runtime.modes.full import Full
from ckconf.runtime.modes.none import NoRecomputation
from ckconf.runtime.modes.reentrant import Reentrant
from ckconf.runtime.modes.selective.call import Selective
from ckconf.runtime.modes.tiled import Tiled

MODES: dict[str, type[Mode]] = {
    "none": NoRecomputation,
    "full": Full,
    "reentrant": Reentrant,
    "selective": Selective,
    "tiled": Tiled,
    "chunked_loss": ChunkedLoss,
}
