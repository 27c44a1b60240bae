import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import audio_utils

from open_clap import FrontEndConfig
from open_clap.audio import stored
from open_clap.audio.logmel import LogMel

OTHER = {"sample_rate": 16000, "fft_samples": 400, "hop_samples": 160, "mels": 40, "fmax": 8000}


@pytest.mark.parametrize("changes", [{}, {"mel_scale": "htk"}, OTHER, {**OTHER, "fmin": 1500}])
def test_matches_a_numpy_implementation(changes):
    config = FrontEndConfig(clip_seconds=1, **changes)
    waveform = 0.1 * torch.randn(config.clip_samples)
    filters = audio_utils.mel_filter_bank(
        config.fft_samples // 2 + 1,
        config.mels,
        config.fmin,
        config.fmax,
        config.sample_rate,
        norm="slaney" if config.mel_scale == "slaney" else None,
        mel_scale=config.mel_scale,
    )
    expected = audio_utils.spectrogram(
        waveform.numpy(),
        audio_utils.window_function(config.fft_samples, "hann"),
        config.fft_samples,
        config.hop_samples,
        power=2.0,
        mel_filters=filters,
        log_mel="dB",
    )
    features = LogMel(config)(waveform[None])[0]
    assert features.shape == (config.clip_frames, config.mels)
    np.testing.assert_allclose(features, expected.T, atol=2e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_changes_nothing_even_for_silence_and_full_scale(dtype):
    front_end = LogMel(FrontEndConfig())
    waveform = torch.stack([torch.zeros(4800), torch.randn(4800).sign()])
    with torch.autocast("cpu", dtype):
        features = front_end(waveform)
    assert torch.equal(features, front_end(waveform))
    assert (features[0] == -100).all() and features[1].isfinite().all()


@pytest.mark.parametrize("samples", [48000, 48001, 71_999, 100_000])
@pytest.mark.parametrize("chunk", [300, 7001, 200_000])
def test_a_recording_in_chunks_has_the_log_mel_of_the_whole(monkeypatch, samples, chunk):
    monkeypatch.setattr(stored, "FRAMES_AT_ONCE", 16)
    log_mel, waveform = LogMel(FrontEndConfig(clip_seconds=1)), 0.1 * torch.randn(samples)
    whole = log_mel.of_padded(F.pad(waveform[None], (512, 512), "reflect")[0])
    found = stored.log_mel_of_chunks(waveform.split(chunk), log_mel)
    torch.testing.assert_close(found, whole.half())
