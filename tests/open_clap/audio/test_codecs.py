"""What we decode against libsndfile and FFmpeg's command line, and files with faults."""

import re
import struct

import numpy as np
import pytest
import soundfile

from open_clap import AudioError
from open_clap.audio.arrays import as_mono
from open_clap.audio.decode import read_audio, stream_audio, stream_channels
from open_clap.audio.excerpt import Excerpt
from open_clap.audio.frames import Crop, read_header
from tests.support.sounds import tone, write_wav

RATE = 48000
PCM = "u8 s16le s24le s32le f32le f64le alaw mulaw"
BY_FFMPEG = {
    "wav": " ".join(f"pcm_{one}" for one in PCM.split())
    + " pcm_s64le adpcm_ms adpcm_ima_wav libmp3lame",
    "w64": "pcm_s16le pcm_f64le",
    "aiff": "pcm_s8 pcm_s16be pcm_s16le pcm_s24be pcm_s32be pcm_f32be pcm_f64be adpcm_ima_qt",
    "au": "pcm_s8 pcm_s16be pcm_s24be pcm_s32be pcm_f32be pcm_f64be pcm_alaw pcm_mulaw",
    "caf": "pcm_s16le pcm_s24be pcm_f32be alac adpcm_ima_qt",
    "flac": "flac",
    "wv": "wavpack",
    "mp3": "libmp3lame",
    "mp2": "mp2",
    "aac": "aac",
    "m4a": "aac alac",
    "mp4": "libmp3lame libopus ac3",
    "ogg": "libvorbis libopus flac",
    "webm": "libvorbis libopus",
    "mka": "flac aac pcm_s16le libmp3lame ac3 wavpack",
    "wma": "wmav1 wmav2",
}
BY_LIBSNDFILE = [
    (kind, subtype, endian)
    for kind in ("WAV", "WAVEX", "RF64", "W64", "AIFF", "AU", "CAF", "FLAC", "OGG", "MP3", "NIST")
    for subtype in soundfile.available_subtypes(kind)
    for endian in ("FILE", "LITTLE", "BIG")
    if soundfile.check_format(kind, subtype, endian)
    # It lists these, but cannot write them.
    and not re.match("MP3 MPEG_LAYER_II?$|WAV MPEG|AIFF DWVW", f"{kind} {subtype}")
]
REFUSED = r"WAV (.LAW|.*_ADPCM|GSM610) BIG|WAV (G721|NMS).*|AIFF PCM_(24|32) LITTLE"
REFUSED += r"|AU .* LITTLE|AU G723_40.*"


def clicks(seconds, rate=RATE, seed=0):
    """A sweep with noise and clicks, for which encoders vary their blocks."""
    random, times = np.random.RandomState(seed), np.arange(seconds * rate) / rate
    samples = 0.2 * np.sin(2 * np.pi * (200 * times + 9 * times**2))
    samples += random.normal(0, 0.01, len(times))
    for place in random.randint(0, len(times) - 30, 5 * seconds):
        samples[place : place + 30] += random.uniform(-0.7, 0.7, 30)
    return samples.clip(-0.99, 0.99)


def stretch(path, start, end, rate=RATE):
    return read_audio(Excerpt(file=path, name=path.name, start=start, end=end), rate)


def assert_stretches_match(path, starts, rate=RATE):
    whole = read_audio(path, rate)
    for start in starts:
        expected = whole[round(start * rate) : round((start + 0.5) * rate)]
        found = stretch(path, start, start + 0.5, rate)
        np.testing.assert_allclose(found, expected, atol=1e-6, err_msg=f"from {start} s")


@pytest.fixture(scope="module")
def stereo(tmp_path_factory):
    path = tmp_path_factory.mktemp("codecs") / "stereo.wav"
    return write_wav(path, np.stack([clicks(8), clicks(8, seed=1)], 1), RATE)


@pytest.mark.parametrize(
    ("suffix", "codec"), [(s, codec) for s, codecs in BY_FFMPEG.items() for codec in codecs.split()]
)
def test_a_file_decodes_as_ffmpeg_has_it_and_a_stretch_as_the_whole(
    ffmpeg, stereo, tmp_path, suffix, codec
):
    ffmpeg("-i", stereo, "-c:a", codec, path := tmp_path / f"a.{suffix}")
    expected = np.frombuffer(ffmpeg("-i", path, "-f", "f32le", "-"), "<f4").reshape(-1, 2)
    found = np.concatenate([chunk for _, chunk in stream_channels(Excerpt.of(path))])
    # Versions of FFmpeg differ in the padding that they leave at the end.
    assert abs(len(found) - len(expected)) <= 2048
    np.testing.assert_allclose(
        found[: 7 * RATE], expected[: 7 * RATE], atol=2e-3 if "adpcm" in codec else 1e-4
    )
    assert read_header(Excerpt.of(path)).seconds == pytest.approx(len(found) / RATE, abs=0.1)
    assert_stretches_match(path, [0.3, 2.5, 3.37, 4.71, 5.5, 7.2])


@pytest.mark.parametrize(("kind", "subtype", "endian"), BY_LIBSNDFILE)
def test_a_file_decodes_as_libsndfile_has_it_or_is_named(tmp_path, kind, subtype, endian):
    rate = 8000 if subtype == "GSM610" else RATE
    samples = clicks(4, rate) if subtype == "PCM_24" else clicks(1, rate)
    soundfile.write(path := tmp_path / "a", samples, rate, subtype, endian, kind)
    if re.fullmatch(REFUSED, f"{kind} {subtype} {endian}"):
        with pytest.raises(AudioError, match=str(path)):
            read_audio(path, rate)
        return
    expected, found = soundfile.read(path, dtype="float32")[0], read_audio(path, rate)
    assert len(found) == pytest.approx(len(expected), abs=1200)
    # ADPCM decoders round in their own ways, and Sun's came before the standard.
    tolerance = 0.4 if subtype.startswith("G72") else 0.1 if "ADPCM" in subtype else 1e-3
    assert (found[: rate - 1200] - expected[: rate - 1200]).std() < tolerance * expected.std()
    assert_stretches_match(path, [3.1] if subtype == "PCM_24" else [], rate)


def assert_as_libsndfile(path, reference=None):
    expected = soundfile.read(reference or path, dtype="float32", always_2d=True)[0]
    for excerpt in (Excerpt.of(path), Excerpt.of(path.read_bytes())):
        found = np.concatenate([chunk for _, chunk in stream_channels(excerpt)])
        np.testing.assert_allclose(found, expected, atol=1e-6)
        assert read_header(excerpt).seconds == pytest.approx(len(expected) / 8000)
    assert_stretches_match(path, [0.3, 3.1], 8000)


def padded_wav(kind, stored, valid, channels):
    """Write PCM whose samples have `valid` bits at the top of `stored`."""
    samples = np.stack([clicks(4, 8000, seed) for seed in range(channels)], 1)
    integers = (samples * 2 ** (valid - 1)).astype("<i8") << 32 - valid
    data = integers.astype("<i4").view("u1").reshape(-1, 4)[:, 4 - stored // 8 :].tobytes()
    stride, is_plain = stored // 8 * channels, kind == "plain"
    form = struct.pack("<HIIH", channels, 8000, 8000 * stride, stride)
    more = struct.pack("<HHHI", stored, 22, valid, 0) + bytes.fromhex(PCM_GUID)
    form = b"\1\0" + form + struct.pack("<H", valid) if is_plain else b"\xfe\xff" + form + more
    if kind == "w64":
        ours = bytes.fromhex("f3acd3118cd100c04f8edb8a")
        chunks = [(b"fmt ", form), (b"data", data)]
        body = b"wave" + ours
        body += b"".join(n + ours + struct.pack("<Q", 24 + len(c)) + c for n, c in chunks)
        riff = b"riff" + bytes.fromhex("2e91cf11a5d628db04c10000")
        return riff + struct.pack("<Q", 24 + len(body)) + body
    chunks = [(b"JUNK", bytes(9000)), (b"fmt ", form), (b"data", data)]
    body = b"".join(name + struct.pack("<I", len(content)) + content for name, content in chunks)
    if kind == "rf64":
        sizes = struct.pack("<IQQQI", 28, len(body) + 40, len(data), len(samples), 0)
        return b"RF64\xff\xff\xff\xffWAVEds64" + sizes + body
    return b"RIFF" + struct.pack("<I", 4 + len(body)) + b"WAVE" + body


PCM_GUID = "0100000000001000800000aa00389b71"
WIDTHS = [(stored, valid) for stored in (16, 24, 32) for valid in range(8, stored + 1, 4)]


@pytest.mark.parametrize("kind", ["plain", "extensible", "rf64", "w64"])
def test_any_valid_bits_in_any_width_decode_as_libsndfile_has_them(tmp_path, kind):
    for number, (stored, valid) in enumerate(WIDTHS):
        # A plain header has just one count of bits, which is rounded up to bytes.
        if kind != "plain" or stored - valid < 8:
            content = padded_wav(kind, stored, valid, channels=1 + number % 3)
            (path := tmp_path / f"{valid}-in-{stored}.wav").write_bytes(content)
            assert_as_libsndfile(path)


@pytest.mark.parametrize("kind", ["WAV", "AIFF", "FLAC", "W64", "AU", "CAF", "padded"])
def test_tags_before_a_files_header_are_passed_over(tmp_path, kind):
    if kind == "padded":
        (tmp_path / "plain").write_bytes(padded_wav("extensible", 24, 16, 2))
    else:
        soundfile.write(tmp_path / "plain", clicks(4, 8000), 8000, "PCM_16", format=kind)
    tag = b"ID3\3\0\0\0\0\2\1" + b"TIT2\0\0\0\4\0\0\0dog".ljust(257, b"\0")
    for count in (1, 2):
        (path := tmp_path / "tagged.wav").write_bytes(
            count * tag + (tmp_path / "plain").read_bytes()
        )
        assert_as_libsndfile(path, tmp_path / "plain")


@pytest.mark.parametrize(("suffix", "codec"), [("mp4", "alac"), ("mov", "alac"), ("mkv", "flac")])
@pytest.mark.parametrize("default", [0, 1])
def test_the_default_track_is_heard(ffmpeg, tmp_path, suffix, codec, default):
    tracks = [write_wav(tmp_path / f"{n}.wav", clicks(4, 8000, n), 8000) for n in range(2)]
    marks = [f"-disposition:a:{default}", "default", f"-disposition:a:{1 - default}", 0]
    inputs = ["-i", tracks[0], "-i", tracks[1], "-map", 0, "-map", 1]
    ffmpeg(*inputs, "-c:a", codec, *marks, path := tmp_path / f"a.{suffix}")
    np.testing.assert_array_equal(read_audio(path, 8000), read_audio(tracks[default], 8000))
    assert_stretches_match(path, [3.1], 8000)


@pytest.mark.parametrize("suffix", ["wav", "flac"])
def test_an_excerpt_may_be_one_channel(tmp_path, suffix):
    samples = np.stack([clicks(4, 8000, seed) for seed in range(2)], 1)
    soundfile.write(path := tmp_path / f"a.{suffix}", samples, 8000, "PCM_16")
    expected, whole = soundfile.read(path, dtype="float32")[0], Excerpt.of(path)
    for channel in (0, 1):
        found = read_audio(whole.on_channel(channel), 8000)
        np.testing.assert_array_equal(found, expected[:, channel])
    found = read_audio(whole.cut(3, 3.5).on_channel(1), 8000)
    np.testing.assert_array_equal(found, expected[24000:28000, 1])
    with pytest.raises(AudioError, match=r"\(channel 2\): has only the channels 0 to 1"):
        read_audio(whole.on_channel(2), 8000)


@pytest.mark.parametrize("suffix", ["ogg", "webm"])
def test_stretches_of_vorbis_whose_blocks_vary(ffmpeg, tmp_path, suffix):
    source = write_wav(tmp_path / "a.wav", clicks(25, 44100), 44100)
    ffmpeg("-i", source, "-c:a", "libvorbis", path := tmp_path / f"a.{suffix}")
    assert_stretches_match(path, np.arange(2, 24, 0.37 if suffix == "ogg" else 5), 44100)


def test_stretches_of_speech_in_opus(ffmpeg, stereo, tmp_path):
    options = ["-ac", 1, "-b:a", "12k", "-application", "voip"]
    ffmpeg("-i", stereo, *options, path := tmp_path / "a.opus")
    assert_stretches_match(path, [2.5, 3.37, 4.71, 7.2])


@pytest.mark.parametrize("suffix", ["mp3", "flac", "ogg", "aac", "m4a"])
def test_decoding_goes_on_past_damage(ffmpeg, tmp_path, caplog, suffix):
    ffmpeg("-i", write_wav(tmp_path / "a.wav", clicks(10), RATE), path := tmp_path / f"a.{suffix}")
    content = bytearray(path.read_bytes())
    content[len(content) // 5 : len(content) // 5 + 600] = bytes(600)
    path.write_bytes(content)
    decoded = read_audio(path, RATE)
    assert len(decoded) / RATE == pytest.approx(10, abs=0.15) and decoded[-RATE:].std() > 0.1
    assert f"a.{suffix}: is damaged" in caplog.text
    assert_stretches_match(path, [5.5, 8.1])


@pytest.mark.parametrize("suffix", ["mp3", "ogg", "aac"])
def test_files_that_were_joined_with_cat(ffmpeg, tmp_path, suffix):
    parts = []
    for seed in range(3):
        source = write_wav(tmp_path / "a.wav", clicks(4, seed=seed), RATE)
        ffmpeg("-i", source, part := tmp_path / f"part.{suffix}")
        parts.append(part.read_bytes())
    (path := tmp_path / f"joined.{suffix}").write_bytes(b"".join(parts))
    assert len(read_audio(path, RATE)) / RATE == pytest.approx(12, abs=0.2)
    assert read_header(Excerpt.of(path)).seconds in (None, pytest.approx(12, abs=0.2))
    assert_stretches_match(path, [2.5, 6.1, 10.4])


@pytest.mark.parametrize("loud_first", [True, False])
@pytest.mark.parametrize("suffix", ["mp3", "aac"])
def test_crops_come_from_all_of_a_file_that_states_no_length(ffmpeg, tmp_path, suffix, loud_first):
    quiet, noise = tone(300, 55, 16000), np.random.RandomState(0).uniform(-0.5, 0.5, 5 * 16000)
    samples = np.concatenate([noise, quiet] if loud_first else [quiet, noise])
    options = ["-q:a", 2, *(["-write_xing", 0] if suffix == "mp3" else [])]
    ffmpeg(
        "-i",
        write_wav(tmp_path / "a.wav", samples, 16000),
        *options,
        path := tmp_path / f"a.{suffix}",
    )
    whole = read_audio(path, 16000)
    assert read_header(Excerpt.of(path)).seconds == pytest.approx(len(whole) / 16000, abs=0.1)
    for place in (0, 0.5, 0.99) if suffix == "mp3" else ():
        (crop,) = stream_audio(path, 16000, Crop(2, place))
        first = int(place * (len(whole) - len(crop)))
        np.testing.assert_allclose(crop, whole[first : first + len(crop)], atol=1e-4)


@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3"])
def test_channels_that_cancel_are_not_mixed_to_silence(ffmpeg, tmp_path, caplog, suffix):
    left = tone(440, 1, RATE)
    source = write_wav(tmp_path / "source.wav", np.stack([left, -left], 1), RATE)
    ffmpeg("-i", source, path := tmp_path / f"a.{suffix}")
    assert read_audio(path, RATE).std() == pytest.approx(left.std(), rel=0.1)
    assert f"a.{suffix}: its channels cancel" in caplog.text


def test_nor_are_those_of_an_array(caplog):
    left = tone(440, 1, RATE)
    for array in (np.stack([left, -left]), np.stack([left, -left], 1)):
        np.testing.assert_array_equal(as_mono(array), left)
    assert "channels cancel" in caplog.text
