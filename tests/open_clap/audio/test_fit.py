import numpy as np
import pytest

from open_clap.audio.fit import fit_clip


@pytest.mark.parametrize(
    ("filling", "expected"),
    [("pad", [1, 2, 3]), ("repeat", [1, 2, 3, 1, 2, 3, 1, 2]), ("repeatpad", [1, 2, 3, 1, 2, 3])],
)
def test_filling(filling, expected):
    assert fit_clip(np.array([1, 2, 3]), 8, filling).tolist() == expected


@pytest.mark.parametrize(("where", "start"), [(0, 0), (0.5, 3), (0.999, 6)])
def test_crops_reach_both_ends(where, start):
    assert fit_clip(np.arange(10), 4, "pad", where).tolist() == list(range(start, start + 4))
