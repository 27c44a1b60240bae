import numpy as np
import pytest
import torch

from open_clap.audio.specaugment import SpecAugmentConfig, blank_stripes, draw_stripes


def test_blanks_each_clips_own_stripes():
    stripes = torch.tensor([[[2, 4, 0, 5], [0, 8, 1, 2]], [[0, 0, 0, 5], [0, 8, 3, 5]]])
    expected = torch.ones(2, 8, 5)
    expected[0, 2:4] = expected[0, :, 1] = expected[1, :, 3:] = 0
    assert torch.equal(blank_stripes(torch.ones(2, 8, 5), stripes), expected)


@pytest.mark.parametrize(("frames", "widest"), [(1001, 63), (50, 10), (1, 0)])
def test_widths_cover_their_range_and_stay_inside(frames, widest):
    random = np.random.RandomState(0)
    stripes = np.array([draw_stripes(SpecAugmentConfig(), frames, 64, random) for _ in range(500)])
    assert set((stripes[:, :2, 1] - stripes[:, :2, 0]).flat) == set(range(widest + 1))
    assert set((stripes[:, 2:, 3] - stripes[:, 2:, 2]).flat) == set(range(8))
    assert stripes.min() == 0 and stripes[..., 1].max() == frames and stripes[..., 3].max() == 64
