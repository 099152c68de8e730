"""A `Trainer`'s evaluation as a step, and the batch of it that will take the most."""

import copy
import math
from collections.abc import Mapping, Sized
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from ckconf.memory import Step
from ckconf.memory.draws import random_state_kept
from ckconf.memory.state import Holdings
from ckconf.memory.tracing.arguments import mapped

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
            only_loss = trainer.compute_metrics is None or args.prediction_loss_only
            count = math.ceil(len(data) / size / args.world_size)
            return evaluation_step(trainer, batch, 0 if only_loss else batches_kept(args, count))
    return None


def _length(row: Mapping[str, Any]) -> int:
    return sum(len(each) for each in row.values() if isinstance(each, Sized) and getattr(each, "ndim", 1) > 0)


def batches_kept(args: Any, count: int, *, predicts: bool = False) -> int:
    """Of how many of its `count` batches an evaluation has the predictions on the device at once."""
    if args.batch_eval_metrics:
        return count if predicts else 1
    return min(args.eval_accumulation_steps or count, count)


def evaluation_step(trainer: Any, batch: Any, kept: int, ignore_keys: Any = None) -> Step:
    """`kept` is 0 if only the loss is. It goes into the batch as a length, so that steps compare by it."""
    marker = torch.empty(kept, 0, 0, dtype=torch.int8)
    return Step((batch, marker), _Prediction(trainer, kept, ignore_keys), gradients=False)


@dataclass(frozen=True)
class _Prediction:
    """The last batch before the predictions leave the device. It runs on the trace's copy of the trainer."""

    trainer: Any
    kept: int
    ignore_keys: Any

    @property
    def remedy(self) -> str:
        return (self.kept > 1) * (
            f" The Trainer keeps the predictions of {self.kept} batches on the device: set "
            "eval_accumulation_steps, or reduce them with preprocess_logits_for_metrics."
        )

    def __call__(self, model: Any, batch: Any) -> Any:
        args, latest = self.trainer.args, self._once(batch[0])
        if self.kept <= 1:
            return latest
        if not args.eval_do_concat_batches:
            return _times(latest, self.kept * args.world_size - 2), self._once(batch[0])
        earlier = _times(latest, (self.kept - 1) * args.world_size) if self.kept > 2 else latest
        latest = self._once(batch[0])
        return earlier, _times(latest, self.kept * args.world_size)

    def _once(self, batch: Any) -> Any:
        trainer = self.trainer
        _, logits, labels = trainer.prediction_step(
            trainer.model.eval(), copy.copy(batch), not self.kept, ignore_keys=self.ignore_keys
        )
        if logits is not None and trainer.preprocess_logits_for_metrics is not None:
            logits = trainer.preprocess_logits_for_metrics(logits, labels)
        return logits, labels


def _times(results: Any, count: int) -> Any:
    return mapped(
        results,
        torch.Tensor,
        lambda each: torch.empty(count, *each.shape, dtype=each.dtype, device=each.device),
    )
