import numpy as np
import torch

from open_clap.audio.fit import Clip
from tests.support.runs import flags, prepare
from tests.support.sounds import tone, write_wav


def test_16_bits_carry_16_bit_files_exactly_and_round_the_rest(table, tmp_path):
    for number in range(12):
        write_wav(tmp_path / f"{number}.wav", tone(300 + number, 0.5 + number / 6, 16000), 16000)
        (tmp_path / f"{number}.txt").write_text("a tone")
    for source, error in ((tmp_path, 0), (table, 2**-16)):
        fused = "--amodel HTSAT-nano --enable-fusion"
        plain, narrow = (
            next(prepare(flags(source, "unused", f"{fused} {extra}"))[1])
            for extra in ("", "--int16-audio")
        )
        for name in ("audio", "views"):
            found = (getattr(plain, name) - getattr(narrow, name)).abs().max()
            np.testing.assert_allclose(found, error, rtol=0.01)


def test_loud_samples_are_clipped_and_not_wrapped():
    assert Clip(torch.tensor([1.0, -1.5]), 2).in_16_bits().audio.tolist() == [32767, -32768]
