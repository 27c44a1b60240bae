import shutil

import numpy as np
import pytest
import torch
from scipy import signal

from open_clap import FrontEndConfig, InputError
from open_clap.audio.fit import CENTRES, Clip
from open_clap.audio.logmel import LogMel
from tests.support.runs import (
    assert_identical,
    column,
    flags,
    launch,
    prepare,
    train,
    unfinish,
    weights,
)
from tests.support.sounds import tone, write_wav
from tests.support.sources import reader, write_files
from training.data.augment.effects import Effects, with_gain_and_noise
from training.data.source import Annotations, Item, Samples
from training.distributed.world import World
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


def applied(waveform, **settings):
    effects = Effects.create(AugmentConfig(**settings))
    return effects.apply(torch.as_tensor(waveform), 16000, np.random.RandomState(0)).numpy()


def test_speed_changes_length_and_pitch_together():
    faster = applied(tone(400, 1, 16000), speed_factor=(1.25,))
    np.testing.assert_allclose(faster[100:-100], tone(500, 0.8, 16000)[100:-100], atol=2e-3)


@pytest.mark.parametrize("kind", ["lowpass", "highpass"])
def test_a_filter_is_butterworths_and_does_not_clip(kind):
    loud = 3 * np.random.RandomState(0).randn(8000).astype("f")
    expected = signal.lfilter(*signal.butter(2, 1000, kind, fs=16000), loud)
    found = applied(loud, **{f"{kind}_hz": (1000,)}, filter_chance=1)
    np.testing.assert_allclose(found, expected, atol=3e-3)


def test_reverberation_keeps_the_timing_and_the_level(tmp_path):
    response = np.zeros(2000)
    response[[100, 900]] = 0.5, 0.25
    write_wav(tmp_path / "room.wav", response, 16000)
    dry = np.random.RandomState(0).randn(8000).astype("f")
    wet = np.convolve(dry, response)[100:8100]
    expected = wet * np.linalg.norm(dry) / np.linalg.norm(wet)
    found = applied(dry, reverb_folder=str(tmp_path), reverb_chance=1)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_noise_comes_from_the_folder_at_the_ratio(tmp_path):
    write_wav(tmp_path / "hum.wav", tone(1000, 0.25, 16000), 16000)
    write_wav(tmp_path / "silent.wav", np.zeros(100), 16000)
    (tmp_path / "broken.wav").write_text("no audio")
    clean = tone(300, 1, 16000)
    noisy = applied(clean, noise_folder=str(tmp_path), noise_snr_db=(20,), noise_chance=1)
    np.testing.assert_allclose(noisy - clean, tone(1000, 1, 16000) / 10, atol=1e-4)


@pytest.mark.parametrize("extra", ["", "--mixup"])
def test_effects_are_alike_on_two_ranks_and_across_a_resume(table, tmp_path, extra):
    sounds = shutil.copytree(table.parent, tmp_path / "sounds")
    effects = f"--speed-factor 0.8 1.2 --lowpass-hz 2000 4000 --highpass-hz 100 {extra} "
    effects += (
        f"--reverb-folder {sounds} --noise-folder {sounds} --noise-snr-db 5 20 --save-every 3"
    )
    whole, plain = (next(prepare(flags(table, "unused", one))[1]).audio for one in (effects, extra))
    worlds = (World(device=torch.device("cpu"), rank=rank, size=2) for rank in range(2))
    state, _, data = prepare(flags(table, "unused", effects))
    for rows, data._world in zip(whole.chunk(2), worlds, strict=True):
        half = next(data.training_batches(state.task.model, range(1))).audio
        assert_identical(half, rows[:, : half.shape[1]])
    assert not torch.equal(whole[:, :1000], plain[:, :1000])

    train(table, run := tmp_path / "run", effects)
    expected = weights(run)
    unfinish(run, keep_step=3)
    train(table, run, effects)
    assert_identical(weights(run), expected)
    (sounds / "0.wav").unlink()
    with pytest.raises(InputError, match="the data in --noise-folder has changed"):
        train(table, run, effects)


def test_under_fusion_an_effect_is_on_the_whole_recording(tmp_path):
    fusing = reader(data_truncating="fusion")
    item = Item("a", Samples(tone(400, 5, 16000), 16000), "", Annotations(["a"]))
    changed = fusing.changed(item, fusing.read(item), CENTRES, lambda whole: whole[::2])
    expected = fusing.read(item._replace(audio=Samples(tone(800, 2.5, 16000), 16000)))
    assert changed.length == expected.length == 40000
    torch.testing.assert_close(changed.views, expected.views)


def test_without_torchaudio_only_its_flags_fail(table, tmp_path):
    write_files(
        tmp_path, {"torchaudio/__init__.py": "raise OSError('libtorchaudio.so: no symbol')"}
    )
    env = {"PYTHONPATH": str(tmp_path)}
    hub = f"--max-steps 1 --gain-db 3 --noise-snr-db 10 --examples --val-data {table}"
    launch(flags(table, tmp_path / "plain", hub), env=env)
    said = launch(flags(table, tmp_path / "run", "--speed-factor 1.1"), env=env, status=2).stderr
    assert "--speed-factor needs torchaudio" in said and "no symbol" in said
