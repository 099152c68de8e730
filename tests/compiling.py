"""The compiler as ckconf uses it, short of writing kernels, which takes most of its time."""

from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

from torch import Tensor
from torch._inductor import compile_fx
from torch.fx import Interpreter


def _op_by_op(graph, examples, **options):
    def run(inputs):
        results = Interpreter(graph).boxed_run(inputs)
        # Autograd never sees a kernel's result as a view.
        return [each.detach() if isinstance(each, Tensor) and each._is_view() else each for each in results]

    run._boxed_call = True
    return run


@contextmanager
def without_kernels():
    """Graphs are traced, broken up and partitioned as ever, and then run op by op."""
    with patch.object(compile_fx, "compile_fx", partial(compile_fx.compile_fx, inner_compile=_op_by_op)):
        yield
