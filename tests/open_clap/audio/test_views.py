import numpy as np
import pytest
import torch
from torch.nn import functional as F

from open_clap import FrontEndConfig
from open_clap.audio.fit import crop_starts, fit_clip, stack_clips, with_views
from open_clap.audio.logmel import LogMel
from open_clap.audio.recording import Recording

CONFIG = FrontEndConfig(clip_seconds=1, data_truncating="fusion")


@pytest.mark.parametrize("spare", [1, 2, 3, 4, 5, 500])
def test_each_crop_ranges_over_its_third(spare):
    thirds = np.array_split(np.arange(spare + 1), 3)
    for place, end in ((0, 0), (0.9999, -1)):
        expected = [third[end] if len(third) else 0 for third in thirds]
        assert crop_starts(101 + spare, 101, [place] * 3) == expected


@pytest.mark.parametrize("places", [(0, 0, 0), (0.3, 0.5, 0.999)])
def test_views_are_rows_of_the_whole_spectrogram(places):
    log_mel = LogMel(CONFIG)
    waveforms = [0.1 * torch.randn(n) for n in (48000, 48480, 48479, 333333, 48961)]
    clips = [fit_clip(Recording.in_memory(waveform), CONFIG, places) for waveform in waveforms]
    waveform, lengths, views = stack_clips(clips)
    features, longer = with_views(log_mel(waveform), CONFIG.frames(lengths), views, log_mel)

    assert longer.tolist() == [False, True, False, True, True]
    for found, waveform, is_long in zip(features, waveforms, longer, strict=True):
        whole = log_mel(waveform[None] if is_long else waveform[None, :48000])
        shrunk = F.interpolate(whole[None].double(), (101, 64), mode="bilinear")[0].float()
        starts = crop_starts(whole.shape[1], 101, places)
        expected = torch.cat([shrunk, *(whole[:, start : start + 101] for start in starts)])
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
