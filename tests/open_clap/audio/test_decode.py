import struct
import wave

import numpy as np
import pytest
import soxr

from open_clap import AudioError
from open_clap.audio.decode import read_audio, stream_audio
from tests.support.sounds import tone, write_wav


@pytest.mark.parametrize("channels", [1, 2, 3, 8])
def test_channels_are_averaged(tmp_path, channels):
    samples = np.random.RandomState(0).randint(-9000, 9000, (5000, channels)) / 32768
    decoded = read_audio(write_wav(tmp_path / "a.wav", samples, 16000), 16000)
    assert decoded.dtype == np.float32
    np.testing.assert_allclose(decoded, samples.mean(1), atol=1e-7)


@pytest.mark.parametrize("rate", [8000, 22050, 96000])
def test_resampling_keeps_pitch_level_and_timing(tmp_path, rate):
    decoded = read_audio(write_wav(tmp_path / "a.wav", tone(440, 1, rate), rate), 16000)
    np.testing.assert_allclose(decoded[200:-200], tone(440, 1, 16000)[200:-200], atol=2e-4)


def test_tones_above_the_new_nyquist_do_not_alias(tmp_path):
    decoded = read_audio(write_wav(tmp_path / "a.wav", tone(9000, 1, 48000), 48000), 16000)
    assert np.abs(decoded[500:-500]).max() < 1e-4


def test_a_cut_off_file_gives_what_is_there(tmp_path):
    path = write_wav(tmp_path / "a.wav", tone(440, 1, 16000), 16000)
    path.write_bytes(path.read_bytes()[: 44 + 2 * 6000])
    np.testing.assert_allclose(read_audio(path, 16000), tone(440, 1, 16000)[:6000], atol=1e-4)


def test_a_name_with_a_colon_is_a_file(tmp_path, monkeypatch):
    write_wav(tmp_path / "take:1.wav", tone(440, 0.1, 8000), 8000)
    monkeypatch.chdir(tmp_path)
    assert len(read_audio("take:1.wav", 8000)) == 800


def test_a_long_file_comes_in_chunks_that_join_without_a_seam(tmp_path):
    samples = np.random.RandomState(0).randint(-9000, 9000, 2_500_000) / 32768
    chunks = list(stream_audio(write_wav(tmp_path / "a.wav", samples, 22050), 16000))
    assert max(map(len, chunks)) < 800_000
    expected = soxr.resample(samples.astype("f"), 22050, 16000, quality="HQ")
    np.testing.assert_allclose(np.concatenate(chunks), expected, atol=1e-6)


def test_bytes_give_the_samples_of_the_file(recordings):
    for path in (recordings / "formats").glob("music.*"):
        np.testing.assert_array_equal(read_audio(path.read_bytes(), 16000), read_audio(path, 16000))


def float_wav(*samples):
    data = np.array(samples, "<f4").tobytes()
    form = struct.pack("<4sIHHIIHH", b"fmt ", 16, 3, 1, 8000, 32000, 4, 32)
    body = b"WAVE" + form + struct.pack("<4sI", b"data", len(data)) + data
    return struct.pack("<4sI", b"RIFF", len(body)) + body


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (None, "No such file"),
        (b"", "Invalid data"),
        (b"<html>Not found</html>", "Invalid data"),
        (float_wav(), "no samples"),
        (float_wav(0.1, np.nan, 0.2), "non-finite"),
    ],
)
def test_a_bad_file_is_named_with_its_reason(tmp_path, content, reason):
    if content is not None:
        (tmp_path / "bad.wav").write_bytes(content)
    with pytest.raises(AudioError, match=f"bad.wav.*{reason}"):
        read_audio(tmp_path / "bad.wav", 8000)


def test_a_real_recording_matches_the_standard_library(recordings):
    path = recordings / "formats" / "pluck-pcm16.wav"
    with wave.open(str(path)) as file:
        expected = np.frombuffer(file.readframes(file.getnframes()), "<i2").reshape(-1, 2)
        np.testing.assert_allclose(read_audio(path, file.getframerate()), expected.mean(1) / 32768)


def test_all_encodings_of_a_sound_agree(recordings):
    folder = recordings / "formats"
    pluck = read_audio(folder / "pluck-pcm16.wav", 16000)
    others = [path for path in folder.glob("pluck-*") if path.suffix != ".txt"]
    assert len(others) == 15
    for path in others:
        assert np.abs(read_audio(path, 16000) - pluck).max() < 0.03, path.name
    for suffix in ("flac", "mp3", "mp4", "aac", "ogg", "opus"):
        music = read_audio(folder / f"music.{suffix}", 16000)
        assert len(music) / 16000 == pytest.approx(15.84, abs=0.03)
        assert music.std() == pytest.approx(0.117, abs=0.007)


def test_a_cut_off_flac_gives_its_beginning(recordings, tmp_path):
    whole = recordings / "formats" / "music.flac"
    (tmp_path / "cut.flac").write_bytes(whole.read_bytes()[: whole.stat().st_size // 2])
    cut = read_audio(tmp_path / "cut.flac", 16000)
    np.testing.assert_allclose(cut[:80000], read_audio(whole, 16000)[:80000], atol=1e-6)
