"""How many rows a tile has where the rule does not say."""

from collections.abc import Sequence

from torch import Tensor

_ENOUGH_ROWS = 512  # from here on a matmul is bound by arithmetic, and not by reading its weight
_MOST_TILES = 16
_GRAIN = 64


def module_tile_rows(width: int, count: int) -> int:
    """With as many rows as the input is wide, a tile's activations are about the size of the weights.

    A long sequence gets larger tiles, as more of them would save little and each costs the host time.
    """
    return max(_ENOUGH_ROWS, width, -(-count // (_MOST_TILES * _GRAIN)) * _GRAIN)


def head_tile_rows(width: int, weights: Sequence[Tensor]) -> int:
    """Half the input's width makes a tile of the logits half the size of the weight.

    A trained head needs that many, since each tile adds to the whole of the weight's gradient.
    """
    rows = max(width // (2 * _GRAIN), 2) * _GRAIN
    is_trained = bool(weights) and max(weights, key=lambda weight: weight.numel()).requires_grad
    return rows if is_trained else min(rows, _ENOUGH_ROWS)
