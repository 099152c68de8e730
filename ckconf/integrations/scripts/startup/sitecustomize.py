"""`ckconf run` puts this folder on PYTHONPATH, to reach the processes that a script or a launcher starts."""

import contextlib
import importlib
import os
import sys

sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]

# This file hides the installation's own, if there is one.
_this = sys.modules.pop(__name__)
try:
    importlib.import_module(__name__)
except ModuleNotFoundError as error:
    if error.name != __name__:
        raise
    sys.modules[__name__] = _this

with contextlib.suppress(ImportError):  # a Python that has no ckconf
    from ckconf.integrations.scripts.attach import attach

    attach()
