from dataclasses import replace

import numpy as np
import pytest

from open_clap import AudioError
from open_clap.audio.specaugment import SpecAugmentConfig
from open_clap.towers.tokenizer import ByteTokenizer
from tests.support.runs import assert_identical
from tests.support.sounds import write_wav
from tests.support.sources import open_source, reader
from training.data.dataset import ModelFrontEnd, TrainingSet
from training.data.order import Slot


@pytest.fixture
def data(tmp_path):
    """Three sources: a long ramp with two captions, a short clip, and a file that is not audio."""
    write_wav(tmp_path / "long.wav", np.arange(32000) / 32768, 16000)
    write_wav(tmp_path / "short.wav", np.full(6000, 0.5), 16000)
    (tmp_path / "bad.wav").write_text("not audio")
    rows = {"long": "long.wav,A\nlong.wav,B", "short": "short.wav,S", "bad": "bad.wav,X"}
    for name, text in rows.items():
        (tmp_path / f"{name}.csv").write_text(f"audio,caption\n{text}\n")
    return TrainingSet(
        sources=[open_source(tmp_path / f"{name}.csv") for name in rows],
        prompts=(),
        models=[ModelFrontEnd(reader(), ByteTokenizer(77))],
        fixed_length=False,
        spec_augment=SpecAugmentConfig(),
        seed=0,
    )


def read_by(data, reader):
    return replace(data, models=[data.models[0]._replace(reader=reader)])


def test_crops_captions_and_stripes_vary_by_position_epoch_and_seed(data):
    slots = [Slot(epoch, position, 0) for epoch in range(4) for position in range(4)]
    batch, other = data.make_batch(slots), replace(data, seed=1).make_batch(slots)
    assert batch.audio.shape == (16, 16000)
    assert len({*batch.audio[:, 0].tolist(), *other.audio[:, 0].tolist()}) == 32
    assert {chr(token) for token in batch.ids[:, 1]} == {"A", "B"}
    assert len(batch.stripes.unique(dim=0)) == 16


def test_a_slot_gives_the_same_sample_in_any_batch(data):
    slots = [Slot(3, position, position % 3) for position in range(9)]
    together = data.make_batch(slots)
    for row, slot in enumerate(slots):
        for name, alone in data.make_batch([slot]).tensors().items():
            mine = together.tensors()[name][row]
            assert_identical(alone[0], mine[: alone.shape[1]] if name == "audio" else mine)


@pytest.mark.parametrize(
    ("filling", "length"), [("pad", 6000), ("repeatpad", 12000), ("repeat", 16000)]
)
def test_short_clips_are_filled_then_padded_with_zeros(data, filling, length):
    data = read_by(data, reader(data_filling=filling))
    batch = data.make_batch([Slot(0, 0, 0), Slot(0, 1, 1)])
    assert batch.lengths.tolist() == [16000, length]
    assert batch.audio[1].tolist() == [0.5] * length + [0] * (16000 - length)


def test_a_bad_clip_is_named_and_replaced_along_with_its_caption(data):
    batch = data.make_batch([Slot(0, position, 2) for position in range(8)])
    assert set(batch.clips) == {0, 1}
    assert [chr(token) == "S" for token in batch.ids[:, 1]] == [clip == 1 for clip in batch.clips]
    assert len(batch.problems) >= 8 and all("bad.wav" in problem for problem in batch.problems)
    with pytest.raises(AudioError, match=r"in a row.*bad.wav"):
        replace(data, sources=data.sources[2:]).make_batch([Slot(0, 0, 0)])
