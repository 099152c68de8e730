"""A case for each way to hold state, and for each way in which state can steer a layer."""

from functools import partial

from benchmarks.harness.holders import HOLDERS
from benchmarks.harness.steering import STEERINGS, Steered, scale_inside, scale_last
from tests.hazards.case import CASES, Case, D, Net, data, numbered


def backward_after(model, level, then):
    holder = model.block.holder
    loss = model(data(2, 5, D), holder.set(level)) * 100  # so that 1% of a gradient is well above rounding
    holder.set(then)
    loss.backward()
    return loss


def held(holder):
    def step(model, number):
        model.block.steering = scale_last if number <= 3 else scale_inside
        return backward_after(model, level=int(number in (3, 5)), then=0)

    note = "two late forwards are scaled by 1%, and the level is back at 0 by backward"
    return Case(Net(Steered(holder, "scale_last", D, D)), "block", numbered(step), note, steps=5)


def steered(steering):
    def step(model, number):
        return backward_after(model, level=int(number in (3, 6)), then=int(number in (5, 6)))

    note = "the level is 1 in a forward only, then in a backward only, and then in both"
    return Case(Net(Steered("global_dict", steering, D, D)), "block", numbered(step), note, steps=6)


CASES.update({f"held_in_{holder}": partial(held, holder) for holder in HOLDERS})
CASES.update({f"steered_by_{steering}": partial(steered, steering) for steering in STEERINGS})
