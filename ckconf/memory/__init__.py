"""A step's memory: estimated, measured, and held to a policy's `validate` keys.

`estimate` runs a `Step` on a copy of the model that has no data (`tracing/`), and `measure` runs it for real.
All else is made of estimates: the searches for a batch and a length, the limits, and `advise`, which tries
the `changes` in turn and names only one that it has traced.
"""

from ckconf.memory.advice import Advice, advise
from ckconf.memory.batch_size import LargestBatch, largest_batch
from ckconf.memory.estimation import Progress, estimate
from ckconf.memory.limits import Limits
from ckconf.memory.measurement import measure
from ckconf.memory.meter import PeakMeter
from ckconf.memory.placement import Placement
from ckconf.memory.preservation import preserved
from ckconf.memory.results import Estimate, Measurement, Sample
from ckconf.memory.sequence_length import LongestSequence, longest_sequence
from ckconf.memory.step import Step, build_optimizer, run_step
from ckconf.memory.validation import Validation, check_estimate, check_measurement, validate

__all__ = [
    "Advice",
    "Estimate",
    "LargestBatch",
    "Limits",
    "LongestSequence",
    "Measurement",
    "PeakMeter",
    "Placement",
    "Progress",
    "Sample",
    "Step",
    "Validation",
    "advise",
    "build_optimizer",
    "check_estimate",
    "check_measurement",
    "estimate",
    "largest_batch",
    "longest_sequence",
    "measure",
    "preserved",
    "run_step",
    "validate",
]
