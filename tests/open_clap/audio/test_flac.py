import numpy as np
import pytest

from open_clap import AudioError
from open_clap.audio.decode import read_audio
from open_clap.audio.excerpt import Excerpt
from open_clap.audio.flac import read_short_flac


def test_the_shortcut_gives_ffmpegs_samples_and_leaves_it_all_that_is_unusual(recordings, tmp_path):
    music = recordings / "formats" / "music.flac"
    rate, samples = read_short_flac(Excerpt.of(music), seconds=20)
    # Bytes have no name that ends in .flac, so they go the long way.
    expected = read_audio(content := music.read_bytes(), rate)
    np.testing.assert_array_equal(samples.mean(1) / 32768, expected)
    assert read_short_flac(Excerpt.of(music), seconds=15) is None
    assert read_short_flac(Excerpt.of(music.with_name("unknown-length.flac")), 20) is None

    middle, path = len(content) // 2, tmp_path / "a.flac"
    for damaged in (content[:middle], content[:middle] + content[middle + 999 :]):
        path.write_bytes(damaged)
        np.testing.assert_array_equal(read_audio(path, rate), read_audio(damaged, rate))
    for size in (0, 4, 30, 42, 100):
        path.write_bytes(content[:size])
        with pytest.raises(AudioError, match=r"a\.flac"):
            read_audio(path, rate)
