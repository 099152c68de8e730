"""A `Trainer`'s evaluation as a step, and the batch of it that will take the most."""

import copy
import math
from collections.abc import Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

import torch
from transformers.trainer_utils import has_length

from ckconf.memory import Step
from ckconf.memory.batch_size import batch_size_of
from ckconf.memory.draws import random_state_kept
from ckconf.memory.state import Holdings
from ckconf.memory.tracing.arguments import leaves

_MOST_ROWS = 1_000
_UNKNOWN = ...  # the keys that `train` was told to ignore, until an evaluation begins

Size = tuple[int, int]  # a batch's rows, and the elements in each


def longest_evaluation(trainer: Any) -> Step | None:
    """None unless the rows can be read with no code of the user's, which might count or draw."""
    args, data, collator = trainer.args, trainer.eval_dataset, trainer.data_collator
    parts = collator, trainer.get_eval_dataloader, trainer.evaluate
    homes = (str(getattr(each, "__module__", "")) for each in parts)
    is_stock = all(home.startswith(("transformers.", "trl.")) for home in homes)
    evaluates = args.eval_strategy != "no" and not getattr(args, "predict_with_generate", False)
    if not (evaluates and is_stock and (lengths := _lengths_in(data))):
        return None
    # The trainer's own loader will meet any failure again, and say more about it.
    with suppress(Exception), random_state_kept(Holdings()):
        size = args.eval_batch_size
        count = len(data) - len(data) % size * args.dataloader_drop_last
        lengths = lengths[:count]
        start = lengths.index(max(lengths)) // size * size
        rows = [copy.deepcopy(data[place]) for place in range(start, min(start + size, count))]
        if args.remove_unused_columns:
            rows = [{key: row[key] for key in row if key in trainer._signature_columns} for row in rows]
        batch = copy.deepcopy(collator)(rows)
        if all(isinstance(each, torch.Tensor) for each in batch.values()):  # and not prompts to generate from
            only_loss = trainer.compute_metrics is None or args.prediction_loss_only
            # A rank has one of each `world_size` batches. Rows that were not read count as the shortest.
            stride, shortest = size * args.world_size, min(lengths)
            sizes = [
                (min(size, count - first), max(lengths[first : first + size], default=shortest))
                for first in range(start % stride, count, stride)
            ]
            kept = Kept.of(args, sizes, start // stride) if keeps_tensors(args, only_loss) else Kept()
            return evaluation_step(trainer, batch, kept, only_loss, _UNKNOWN)
    return None


def keeps_tensors(args: Any, only_loss: bool) -> bool:
    """Whether an evaluation gathers more than its losses."""
    return not only_loss or "inputs" in args.include_for_metrics


def _lengths_in(data: Any) -> list[int]:
    """Of the first rows, if no code of the user's is needed to read them."""
    is_table = type(data).__module__.startswith("datasets.arrow") and data.format["type"] != "custom"
    with suppress(Exception):  # the rows may be of any kind
        if type(data) is list or is_table:
            return [_length(data[place]) for place in range(min(len(data), _MOST_ROWS))]
    return []


def _length(row: Mapping[str, Any]) -> int:
    return sum(len(each) for each in row.values() if isinstance(each, Sized) and getattr(each, "ndim", 1) > 0)


@dataclass(frozen=True)
class Kept:
    """The predictions that wait on the device, in elements of the inputs that they are of."""

    batches: int = 0  # none if only the loss is kept
    own: int = 1  # of the batch that is estimated
    beside_forward: int = 0  # as the last batch that is as large runs
    at_end: tuple[int, ...] = ()  # what is held at once as the last batch joins the rest

    @classmethod
    def of(cls, args: Any, sizes: Sequence[Size], place: int, *, predicts: bool = False) -> Self:
        """For the batch at `place` among all the batches' `sizes`, until the predictions next leave."""
        if args.batch_eval_metrics:
            count = len(sizes) if predicts else 1
        else:
            count = args.eval_accumulation_steps or len(sizes)
        own, window = math.prod(sizes[place]), sizes[place - place % count :][:count]

        def held(some: Sequence[Size]) -> int:
            if args.eval_do_concat_batches and some:  # they are padded to the longest
                some = [(sum(rows for rows, _ in some), max(length for _, length in some))]
            return int(args.world_size) * sum(map(math.prod, some))

        last = max(index for index, size in enumerate(window) if math.prod(size) >= own)
        joined = (window[:-1], window[-1:]) if args.eval_do_concat_batches and len(window) > 1 else ()
        return cls(len(window), max(own, 1), held(window[:last]), tuple(map(held, (*joined, window))))


class Batches:
    """The sizes of a running evaluation's batches. Those to come are taken to be as short as any known."""

    def __init__(self, args: Any, loader: Any, *, predicts: bool) -> None:
        self._args, self._count, self._predicts = args, len(loader), predicts
        data: Any = getattr(loader, "dataset", None)
        self._examples = len(data) if has_length(data) and args.world_size == 1 else None
        self._seen: list[Size] = []
        lengths = _lengths_in(data) or [1]
        self._least_share = min(lengths) / max(*lengths, 1)

    def kept_with(self, batch: Any) -> Kept:
        """Call it for each batch in turn."""
        tensors, seen = Holdings(batch).tensors, self._seen
        rows = max(batch_size_of(batch) or 1, 1)
        seen.append((rows, sum(each.numel() for each in tensors) // rows))
        lengths = [length for _, length in seen]
        shortest = min(*lengths, int(max(lengths) * self._least_share)) if len(seen) > 1 else 0
        later = [(seen[0][0], shortest)] * (self._count - len(seen))
        if later and self._examples:
            later[-1] = min(seen[0][0], max(self._examples - seen[0][0] * (self._count - 1), 1)), shortest
        return Kept.of(self._args, seen + later, len(seen) - 1, predicts=self._predicts)


def evaluation_step(trainer: Any, batch: Any, kept: Kept, only_loss: bool, ignore_keys: Any = None) -> Step:
    """What is kept goes into the batch as lengths, so that steps compare by it."""
    counts = kept.beside_forward, sum(kept.at_end)
    # Rounded, or an evaluation whose predictions grow would be traced for each batch.
    beside, at_end = (count >> (shift := max(count.bit_length() - 5, 0)) << shift for count in counts)
    marker = torch.empty(beside, 0, dtype=torch.int8), torch.empty(at_end, 0, 0, dtype=torch.int8)
    return Step((batch, marker), _Prediction(trainer, kept, only_loss, ignore_keys), gradients=False)


@dataclass(frozen=True)
class _Prediction:
    """A batch, and the predictions that are kept around it. It runs on the trace's copy of the trainer."""

    trainer: Any
    kept: Kept
    only_loss: bool
    ignore_keys: Any

    @property
    def remedy(self) -> str:
        return (self.kept.batches > 1) * (
            f" The Trainer keeps the predictions of {self.kept.batches} batches on the device: set "
            "eval_accumulation_steps, or reduce them with preprocess_logits_for_metrics."
        )

    def __call__(self, model: Any, batch: Any) -> Any:
        kept = self.kept
        if kept.batches <= 1:
            return self._once(batch[0])
        gathered = [
            [(t.numel(), t.dtype, t.device) for t in leaves(each, torch.Tensor)]
            for each in self._once(batch[0])
        ]

        def predictions(elements: int, kinds: Any = gathered) -> list[torch.Tensor]:
            return [
                torch.empty(count * elements // kept.own, dtype=dtype, device=device)
                for count, dtype, device in chain(*kinds)
            ]

        if kept.beside_forward:
            earlier = predictions(kept.beside_forward)
            self._once(batch[0])
            del earlier
        if len(kept.at_end) == 1:
            return predictions(*kept.at_end)
        # The logits, the labels and the inputs are joined in turn, so only one of them is there twice.
        largest = max(gathered, key=lambda kind: sum(count * dtype.itemsize for count, dtype, _ in kind))
        return predictions(kept.at_end[0], [largest]), [*map(predictions, kept.at_end[1:])]

    def _once(self, batch: Any) -> Any:
        trainer, ignored = self.trainer, None if self.ignore_keys is _UNKNOWN else self.ignore_keys
        _, logits, labels = trainer.prediction_step(
            trainer.model.eval(), copy.copy(batch), self.only_loss, ignore_keys=ignored
        )
        if logits is not None and trainer.preprocess_logits_for_metrics is not None:
            logits = trainer.preprocess_logits_for_metrics(logits, labels)
        elif self.ignore_keys is _UNKNOWN and isinstance(logits, tuple):
            logits = logits[:1]  # the others, such as hidden states, may be among those keys
        if "inputs" not in trainer.args.include_for_metrics:
            return logits, labels
        return logits, labels, batch[getattr(trainer.model, "main_input_name", "input_ids")]
