"""The batch that will take the most in a `Trainer`'s evaluation, so that it is known before training."""

import copy
from collections.abc import Mapping, Sized
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from ckconf.memory import Step
from ckconf.memory.draws import random_state_kept
from ckconf.memory.state import Holdings

_MOST_ROWS = 1_000


def longest_evaluation(trainer: Any) -> Step | None:
    """None unless the rows can be read with no code of the user's, which might count or draw."""
    args, data, collator = trainer.args, trainer.eval_dataset, trainer.data_collator
    is_table = type(data).__module__.startswith("datasets.arrow") and data.format["type"] != "custom"
    is_stock = str(getattr(collator, "__module__", "")).startswith(("transformers.", "trl."))
    evaluates = args.eval_strategy != "no" and not getattr(args, "predict_with_generate", False)
    if not (evaluates and is_stock and (type(data) is list or is_table)):
        return None
    # The trainer's own loader will meet any failure again, and say more about it.
    with suppress(Exception), random_state_kept(Holdings()):
        longest = max(range(min(len(data), _MOST_ROWS)), key=lambda place: _length(data[place]))
        size = args.eval_batch_size
        start = longest - longest % size
        rows = [copy.deepcopy(data[place]) for place in range(start, min(start + size, len(data)))]
        if args.remove_unused_columns:
            rows = [{key: row[key] for key in row if key in trainer._signature_columns} for row in rows]
        batch = copy.deepcopy(collator)(rows)
        if all(isinstance(each, torch.Tensor) for each in batch.values()):  # and not prompts to generate from
            return Step(batch, partial(_prediction, trainer), gradients=False)
    return None


def _length(row: Mapping[str, Any]) -> int:
    return sum(len(each) for each in row.values() if isinstance(each, Sized) and getattr(each, "ndim", 1) > 0)


def _prediction(trainer: Any, model: Any, batch: Any) -> Any:
    """Runs on the trace's copy of the trainer."""
    only_loss = trainer.compute_metrics is None or trainer.args.prediction_loss_only
    return trainer.prediction_step(trainer.model.eval(), batch, only_loss)
