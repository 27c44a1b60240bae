import itertools

import pytest
import torch

from open_clap.audio.recording import AHEAD, read_ahead


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_results_and_errors_come_in_order_and_only_so_far_ahead(kind):
    items = itertools.count(-100)
    reads = read_ahead(lambda number: 1 / number, items, torch.device(kind))
    assert [read() for read in itertools.islice(reads, 100)] == [1 / n for n in range(-100, 0)]
    with pytest.raises(ZeroDivisionError):
        next(reads)()
    assert next(reads)() == 1 and next(items) <= 2 + AHEAD
    assert [read() for read in read_ahead(abs, [-1, -2], torch.device(kind))] == [1, 2]
