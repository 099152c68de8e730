"""`mode: none`: recompute nothing. What autograd saves may still be offloaded or dropped."""

from typing import Any

from ckconf.runtime.call import Call, Mode


class NoRecomputation(Mode):
    takes_logits = True
    recomputes_when_compiled = False

    def run(self, call: Call) -> Any:
        call.keeper.leave_state_of(call.module)
        with call.keeper.hooks():
            return call.run()
