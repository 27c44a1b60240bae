import pytest
import torch

from open_clap import FrontEndConfig
from open_clap.audio.fit import covering_clips, fit_clip
from open_clap.audio.recording import Recording


def eight_samples(**changes):
    settings = {"sample_rate": 8, "clip_seconds": 1, "fft_samples": 2, "fmin": 0, "fmax": 4}
    return FrontEndConfig(**settings, **changes)


def counting(samples):
    return Recording.in_memory(torch.arange(samples))


@pytest.mark.parametrize(
    ("filling", "expected"),
    [("pad", [0, 1, 2]), ("repeat", [0, 1, 2, 0, 1, 2, 0, 1]), ("repeatpad", [0, 1, 2, 0, 1, 2])],
)
def test_filling(filling, expected):
    assert fit_clip(counting(3), eight_samples(data_filling=filling)).audio.tolist() == expected


@pytest.mark.parametrize(("place", "start"), [(0, 0), (0.5, 3), (0.999, 6)])
def test_crops_reach_both_ends(place, start):
    clip = fit_clip(counting(14), eight_samples(), [place])
    assert clip.audio.tolist() == list(range(start, start + 8))


@pytest.mark.parametrize(
    ("samples", "starts"), [(8, [0]), (9, [0, 1]), (16, [0, 8]), (17, [0, 4, 9]), (24, [0, 8, 16])]
)
def test_the_fewest_clips_cover_a_recording(samples, starts):
    clips = covering_clips(counting(samples), eight_samples())
    assert [clip.audio.tolist() for clip in clips] == [list(range(s, s + 8)) for s in starts]
