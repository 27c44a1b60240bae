"""Captions or clips packed end to end into rows, so that a tower spends no work on padding.

A layout is (rows, width). Each slot holds `caption * width + position` of its token, or -1.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

# Rows hold nearly any caption, so their width rarely changes. For a small batch, narrow ones
# waste less of the last row.
WIDE, NARROW, WIDTH_STEP, SMALL_BATCH = 64, 32, 16, 32
# Row counts are rounded up to this many binary digits, so that a run meets only a few shapes.
ROW_DIGITS = 4


def lay_out(lengths: Sequence[int], max_length: int, width: int | None = None) -> Tensor | None:
    """The layout for captions of these lengths, or None if padding them takes fewer slots.

    Args:
        width: of the rows, where that must not change. There is then always a layout.
    """
    longest, is_free = max(lengths), width is None
    least = WIDE if len(lengths) > SMALL_BATCH else NARROW
    width = width or min(max(least, round_up(longest, WIDTH_STEP)), max_length)
    starts, rows = _best_fit(lengths, width)
    if is_free:
        rows = round_up(rows, 1 << max(0, rows.bit_length() - ROW_DIGITS))
        if rows * width >= len(lengths) * longest:
            return None
    captions, positions = np.nonzero(np.arange(longest) < np.array(lengths)[:, None])
    layout = np.full(rows * width, -1)
    layout[np.array(starts)[captions] + positions] = captions * width + positions
    return torch.from_numpy(layout).view(rows, width)


def pack(tokens: Tensor, layout: Tensor) -> tuple[Tensor, Tensor]:
    """Pack (batch, tokens, dim) into (rows, width, dim), with a mask (rows, 1, width, width)."""
    captions = layout // layout.shape[1]
    packed = tokens.flatten(0, 1).index_select(0, _sources(layout, tokens.shape[1]).clamp(min=0))
    # Were it a view, the first layer would be compiled apart from the others.
    rows = packed.unflatten(0, layout.shape).clone()
    return rows, captions[:, None, :, None] == captions[:, None, None]


def unpack(packed: Tensor, layout: Tensor, batch: int, tokens: int) -> Tensor:
    """Unpack (rows, width, dim) into (batch, tokens, dim), with zeros for padding."""
    # Empty slots all go to one extra row, which is dropped.
    rows = packed.new_zeros(1 + batch * tokens, packed.shape[2])
    rows = rows.index_copy(0, 1 + _sources(layout, tokens), packed.flatten(0, 1))
    return rows[1:].unflatten(0, (batch, tokens))


def _sources(layout: Tensor, tokens: int) -> Tensor:
    """(slots,): the place of each one's token in a flat (batch * tokens), or -1."""
    slots, width = layout.flatten(), layout.shape[1]
    return torch.where(slots < 0, -1, slots // width * tokens + slots % width)


def _best_fit(lengths: Sequence[int], width: int) -> tuple[list[int], int]:
    """Each caption's first slot, and the rows used: longest first, into the fullest row it fits."""
    starts, rows = [0] * len(lengths), 0
    with_room: list[list[int]] = [[] for _ in range(width + 1)]
    # Bit n says that some row has room for just n more. A new row is always at hand.
    rooms = 1 << width
    for caption in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        length = lengths[caption]
        enough = rooms >> length
        room = length + (enough & -enough).bit_length() - 1
        if room == width:
            row, rows = rows, rows + 1
        else:
            row = with_room[room].pop()
            rooms ^= (not with_room[room]) << room
        starts[caption] = row * width + width - room
        with_room[room - length].append(row)
        rooms |= 1 << room - length
    return starts, rows


def round_up(number: int, step: int) -> int:
    return -(-number // step) * step
