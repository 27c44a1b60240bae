"""Every tower and type of fusion trains on two real processes."""

import json
import math

import pytest

from tests.support.models import FUSION_TYPES, TINY_FLAGS, tiny_encoder
from tests.support.ranks import spawn
from tests.support.runs import flags
from tests.support.sounds import tone, write_sounds, write_wav
from training.data.order import Order

LOOP = "--global-batch-size 6 --max-steps 2 --wd 0 --seed 1"


def assert_all_train(cases, tmp_path):
    """Return what each of the two ranks saw of each case."""
    (tmp_path / "cases").write_text(json.dumps(cases))
    spawn([tmp_path / "cases"], 2, module="tests.support.every_tower")
    ranks = [json.loads((tmp_path / f"cases.{rank}").read_text()) for rank in range(2)]
    for case, first, second in zip(cases, *ranks, strict=True):
        assert first["without_gradient"] == second["without_gradient"] == [], case
        # Batch norm cancels the bias before it, and softmax that of the keys.
        assert [name for name in first["unmoved"] if not name.endswith(".bias")] == [], case
        assert all(map(math.isfinite, first["losses"])), case
        assert first["checksum"] == second["checksum"], case
    return list(zip(*ranks, strict=True))


def test_every_fusion_trains_while_a_rank_has_no_long_clip(tmp_path):
    table = write_sounds(tmp_path, clips=6)
    first_batch = next(iter(Order(sizes=[6], global_batch_size=6, seed=1).batches(range(1), 0, 2)))
    for clip in range(6):
        seconds = 2 + clip if clip in [slot.clip for slot in first_batch] else 0.5
        write_wav(tmp_path / f"{clip}.wav", tone(300 + 400 * clip, seconds, 8000), 8000)
    cases = [
        flags(table, "unused", f"{LOOP} --amodel {amodel} --enable-fusion --fusion-type {kind}")
        for amodel in ("HTSAT-nano", "PANN-nano")
        for kind in FUSION_TYPES
    ]
    for first, second in assert_all_train(cases, tmp_path):
        assert (first["long_clips"][0], second["long_clips"][0]) == (3, 0)


@pytest.mark.big
def test_every_tower_trains(published, table, tmp_path):
    encoders = [published("openai/whisper-tiny"), published("facebook/wav2vec2-base-960h")]
    families = ("audio-spectrogram-transformer", "hubert", "wavlm", "data2vec-audio")
    encoders += [tiny_encoder(tmp_path / family, family) for family in families]
    towers = [f"--amodel {name}" for name in ("PANN-10", "PANN-14", *encoders)]
    towers += [
        "--tmodel transformer --tokenizer bytes",
        f"--tmodel {published('distilbert/distilgpt2')}",
    ]
    # An encoder brings its own front end.
    front_end = [flag for flag in TINY_FLAGS if flag.startswith("--fft")]
    cases = [flags(table, "unused", f"{LOOP} {tower}") for tower in towers]
    assert_all_train([[flag for flag in case if flag not in front_end] for case in cases], tmp_path)
