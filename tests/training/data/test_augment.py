import numpy as np
import pytest
import torch

from open_clap import FrontEndConfig
from open_clap.audio.fit import Clip
from open_clap.audio.logmel import LogMel
from tests.support.runs import column, flags, prepare, train
from training.data.effects import with_gain_and_noise
from training.settings.methods import AugmentConfig


def decibels(signal, reference):
    return 10 * (signal.square().sum(1) / reference.square().sum(1)).log10()


def test_gain_and_noise_have_the_levels_that_were_asked_for(table):
    plain, louder, noisy = (
        next(prepare(flags(table, "unused", f"--global-batch-size 48 {extra}"))[1]).audio
        for extra in ("", "--gain-db 6", "--noise-snr-db 10 20")
    )
    gains = decibels(louder, plain)
    assert -6 <= gains.min() < -4 and 4 < gains.max() <= 6
    torch.testing.assert_close(louder, plain * 10 ** (gains[:, None] / 20))
    ratios = decibels(plain, noisy - plain)
    ratios = ratios[ratios.isfinite()]
    assert len(ratios) == pytest.approx(24, abs=8)
    assert 9.7 < ratios.min() < 12 and 18 < ratios.max() < 20.3


def test_gain_on_log_mels_is_gain_on_their_audio():
    log_mel, config = LogMel(FrontEndConfig()), AugmentConfig(gain_db=10)
    audio = torch.cat([torch.randn(4800), torch.zeros(4800)])
    first, second = (
        with_gain_and_noise(Clip(one, 9600), config, np.random.RandomState(1)).audio
        for one in (audio, log_mel(audio[None])[0])
    )
    torch.testing.assert_close(log_mel(first[None])[0], second, atol=1e-3, rtol=0)


def test_gain_is_not_clipped_by_sixteen_bit_audio(table, tmp_path):
    train(table, tmp_path / "floats", "--gain-db 12")
    train(table, tmp_path / "ints", "--gain-db 12 --int16-audio")
    assert column(tmp_path / "ints", "loss") == column(tmp_path / "floats", "loss")
    assert "--int16-audio is not used" in (tmp_path / "ints" / "out.log").read_text()
