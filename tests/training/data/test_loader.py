import io
from contextlib import closing

import numpy as np
import pytest
import torch

import open_clap
from tests.support.models import tiny_model
from tests.support.runs import assert_identical, flags, prepare
from tests.support.sources import write_files
from training.data import data as data_module
from training.data import loader
from training.data.batch import Batch
from training.data.loader import TRAINING_BYTES, Prefetch, count_workers, load_batches
from training.settings.data import DataConfig

CPU = torch.device("cpu")


def numbered(rows, empty):
    """Clip n has n + 1 samples of n, and the even ones are in 16 bits."""
    narrow = all(row % 2 == 0 for row in rows)
    audio = empty((len(rows), max(rows) + 1), dtype=torch.int16 if narrow else torch.float32)
    for place, row in enumerate(rows):
        audio[place] = (torch.arange(audio.shape[1]) <= row) * (row if narrow else row / 32768)
    return Batch(audio=audio, lengths=torch.tensor(rows) + 1, clips=tuple(rows))


@pytest.mark.parametrize(("workers", "budget"), [(0, 0), (1, 10**6), (3, 0), (2, 8000)])
def test_batches_stay_right_while_their_buffers_are_reused(workers, budget):
    plans = [range(start, min(start + 5, 98)) for start in range(0, 98, 5)]
    prefetch = Prefetch.within(budget, rows=5, row_bytes=400, workers=workers, batches=2)
    assert prefetch.buffers < len(plans)
    for batch, plan in zip([*load_batches(numbered, plans, prefetch, CPU)], plans, strict=True):
        expected = [[row] * (row + 1) + [0] * (plan[-1] - row) for row in plan]
        assert (batch.audio * 32768).tolist() == expected
        assert batch.clips == tuple(plan) and batch.lengths.tolist() == [row + 1 for row in plan]


def test_a_worker_prepares_as_many_batches_as_it_is_told():
    plans = iter([number] for number in range(9))
    prefetch = Prefetch.within(TRAINING_BYTES, rows=1, row_bytes=400, workers=1, batches=2)
    with closing(load_batches(numbered, plans, prefetch, CPU)) as batches:
        next(batches)
        assert next(plans) == [1 + 2]


@pytest.mark.parametrize("workers", [1, 2, 6, 11, 24])
def test_the_recipes_buffers_fit_their_budget_and_keep_every_worker_busy(workers):
    prefetch = Prefetch.within(TRAINING_BYTES, 96, 4 * 480_000, workers, batches=4)
    assert prefetch.buffers * prefetch.rows * prefetch.row_bytes <= TRAINING_BYTES
    assert prefetch.depth >= 2 and workers * prefetch.depth * prefetch.rows >= 96


def test_a_share_too_large_for_the_budget_is_still_made_a_batch_ahead():
    prefetch = Prefetch.within(TRAINING_BYTES, 2304, 4 * 480_000, workers=8, batches=4)
    assert 8 * prefetch.depth * prefetch.rows == 2304


def test_workers_are_counted_from_the_ranks_cores(monkeypatch):
    gpu, found = torch.device("cuda"), []
    for cores in (1, 12, 200):
        monkeypatch.setattr(loader, "rank_cores", lambda cores=cores: cores)
        found.append(count_workers(DataConfig(), gpu))
    assert found == [1, 12, 24]
    assert count_workers(DataConfig(), CPU) == 1 and count_workers(DataConfig(workers=0), gpu) == 0


@pytest.mark.parametrize("kind", ["plain", "fused", "taught", "log-mels"])
def test_a_batch_made_in_pieces_equals_one_made_whole(table, tmp_path, monkeypatch, kind):
    extra = {"fused": "--amodel HTSAT-nano --enable-fusion --no-kernels --gain-db 3"}.get(kind, "")
    if kind == "taught":
        open_clap.save(tiny_model(clip_seconds=0.5, text_max_length=20), tmp_path / "teacher")
        extra = f"--teacher {tmp_path / 'teacher'} --mixup"
    if kind == "log-mels":
        for clip in range(12):
            np.save(file := io.BytesIO(), np.full((5 + clip, 64), clip, ["f2", "f4"][clip % 2]))
            write_files(tmp_path, {f"{clip}.npy": file.getvalue(), f"{clip}.txt": "x" * (clip + 1)})
        table = tmp_path
    whole = next(prepare(flags(table, "unused", extra))[1])
    monkeypatch.setattr(data_module, "TRAINING_BYTES", 0)
    joined = next(prepare(flags(table, "unused", f"{extra} --workers 3"))[1])
    for one, other in [(whole, joined), *zip(whole.teachers, joined.teachers, strict=True)]:
        assert_identical(other.tensors(), one.tensors())
        for name in ("clips", "has_views", "caption_lengths"):
            assert getattr(other, name) == getattr(one, name)
