"""Stretches and crops, in every format, against the whole file's samples."""

import struct

import av
import numpy as np
import pytest
import torch

from open_clap import AudioError, FrontEndConfig
from open_clap.audio.decode import read_audio, stream_audio
from open_clap.audio.excerpt import AUDIO_SUFFIXES, Excerpt
from open_clap.audio.frames import Crop, open_frames
from open_clap.audio.logmel import LogMel
from tests.support.sounds import tone, write_wav

RATE = 48000
CODECS = {"wav": "pcm_s16le", "flac": "flac", "aiff": "pcm_s16be", "au": "pcm_s16be", "mp3": "mp3"}
CODECS |= {"ogg": "vorbis", "opus": "libopus", "m4a": "aac", "aac": "aac", "webm": "libopus"}


@pytest.mark.parametrize("suffix", CODECS)
def test_a_stretch_is_decoded_alone_from_a_file_from_bytes_and_within_an_archive(
    tmp_path, monkeypatch, suffix
):
    monkeypatch.setenv("PATH", "")  # No FFmpeg of the system's is needed.
    times = np.arange(30 * RATE) / RATE
    sweep = (0.4 * np.sin(2 * np.pi * (20 * times + times**2))).astype("f")
    with av.open(path := tmp_path / f"a.{suffix}", "w") as file:
        stream = file.add_stream(CODECS[suffix], RATE, {"strict": "-2"}, layout="stereo")
        frame = av.AudioFrame.from_ndarray(np.stack([sweep, sweep]), "fltp", "stereo")
        frame.sample_rate, frame.pts = RATE, 0
        file.mux([*stream.encode(frame), *stream.encode(None)])
    content, whole = path.read_bytes(), read_audio(path, RATE)
    (tmp_path / "a,b:c.tar").write_bytes(b"x" * 512 + content + b"y" * 512)
    # Late in a long file, AAC and Opus are not decoded from the start, and only come close.
    monkeypatch.setattr("open_clap.audio.frames.EXACT_SECONDS", 20)
    tolerance = {"aac": 0.01, "m4a": 0.01}.get(suffix, 1e-4)
    for file, place in [
        (path, None),
        (content, None),
        (tmp_path / "a,b:c.tar", (512, len(content))),
    ]:
        excerpt = Excerpt(file=file, name="a", place=place, start=21.25, end=23.5)
        expected = whole[int(21.25 * RATE) : int(23.5 * RATE)]
        np.testing.assert_allclose(read_audio(excerpt, RATE), expected, atol=tolerance)
        with open_frames(excerpt, None) as found:
            assert sum(frame.samples for frame in found.frames) < 9 * RATE


@pytest.mark.parametrize(("place", "first"), [(0, 2000), (0.5, 13499), (0.99999, 24998)])
def test_a_crop_lies_at_its_place_within_the_stretch(tmp_path, place, first):
    path = write_wav(tmp_path / "ramp.wav", np.arange(32000) / 32768, 1000)
    excerpt = Excerpt(file=path, name="ramp", start=2, end=26)
    (crop,) = stream_audio(excerpt, 1000, Crop(1, place))
    assert (crop * 32768).tolist() == list(range(first, first + 1001))


def test_tags_that_are_not_utf_8_do_no_harm(tmp_path):
    content = write_wav(tmp_path / "a.wav", tone(100, 1, 1000), 1000).read_bytes()
    title = b"LIST" + struct.pack("<I", 18) + b"INFOINAM" + struct.pack("<I", 6) + b"caf\xe9s\0"
    tagged = content[:36] + title + content[36:]
    np.testing.assert_array_equal(read_audio(tagged, 1000), read_audio(content, 1000))


def test_what_no_recording_is_like_is_refused_by_its_header(tmp_path):
    path = write_wav(tmp_path / "a.wav", tone(100, 1, 1000), 1000)
    with pytest.raises(AudioError, match="has no samples"):
        read_audio(Excerpt(file=path, name="a", start=50), 1000)
    # A recorder that could not go back to its header leaves the largest size there.
    content = path.read_bytes()
    path.write_bytes(content[:40] + struct.pack("<I", 2**32 - 1) + content[44:])
    assert len(read_audio(path, 1000)) == 1000
    with path.open("r+b") as file:
        file.truncate(25 * 3600 * 2000)
    with pytest.raises(AudioError, match="longer than 24 hours"):
        read_audio(path, 1000)
    with pytest.raises(AudioError, match="only 2 Hz"):
        read_audio(write_wav(path, np.zeros(1000), 2), 48000)


def test_every_real_file_decodes_and_the_encodings_of_one_piece_match(recordings):
    paths = [path for path in (recordings / "formats").iterdir() if path.suffix in AUDIO_SUFFIXES]
    waveforms = {path.name: torch.from_numpy(read_audio(path, RATE)) for path in paths}
    assert len(waveforms) == 23 and all(waveform.std() > 1e-3 for waveform in waveforms.values())
    log_mel, flac = LogMel(FrontEndConfig()), waveforms["music.flac"][: 15 * RATE]
    for suffix in ("mp3", "mp4", "aac", "ogg", "opus"):
        music = waveforms[f"music.{suffix}"]
        # Raw AAC does not say how much its encoder delayed it.
        matches = np.correlate(music[RATE : 2 * RATE + 2500].numpy(), flac[RATE : 2 * RATE].numpy())
        music = music[matches.argmax() :][: len(flac)]
        first, second = log_mel(torch.stack([music, flac])).clamp(min=-50)
        assert (first - second).abs().mean() < 1.5, suffix
