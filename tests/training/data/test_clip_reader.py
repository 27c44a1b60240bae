import io
import os

import numpy as np
import pytest
import torch

from open_clap import AudioError, InputError
from open_clap.audio.logmel import LogMel
from tests.support.models import tiny_model, unsettle
from tests.support.sounds import write_wav
from tests.support.sources import items, open_source, reader, write_files
from training.data.clip_reader import ClipReader


def noise(seconds):
    samples = np.random.RandomState(0).normal(0, 0.1, round(16000 * seconds))
    return samples * np.sin(np.arange(len(samples)) / 2000)


def test_a_read_that_hangs_times_out_and_the_next_one_works(tmp_path):
    write_files(tmp_path, {"hung.txt": "x", "sound.txt": "x"})
    write_wav(tmp_path / "sound.wav", noise(0.5), 16000)
    os.mkfifo(tmp_path / "hung.wav")
    (hung, sound), impatient = items(open_source(tmp_path)), reader(timeout=1)
    with pytest.raises(AudioError, match=r"hung.wav: not read within --read-timeout 1 s"):
        impatient.read(hung)
    assert impatient.read(sound).length == 8000


def test_a_crop_beyond_the_end_of_a_cut_off_file_comes_from_what_is_left(recordings, tmp_path):
    content = (recordings / "formats" / "music.flac").read_bytes()
    write_files(tmp_path, {"cut.flac": content[: len(content) // 3], "cut.txt": "x"})
    clip = reader().read(open_source(tmp_path).item(0), places=[0.99])
    assert clip.length == 16000 and clip.audio[-100:].any()


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"amodel": "HTSAT-nano"},
        {"amodel": "HTSAT-nano", "data_filling": "repeatpad"},
        {"amodel": "HTSAT-nano", "data_filling": "repeat", "enable_fusion": True},
    ],
    ids=str,
)
@torch.no_grad()
def test_stored_log_mels_embed_like_their_audio(tmp_path, changes):
    model = unsettle(tiny_model(hop_samples=160, **changes))
    for seconds in (0.4, 1, 3):
        write_files(tmp_path, {f"{seconds}.txt": "x"})
        write_wav(tmp_path / f"{seconds}.wav", noise(seconds), 16000)
    source, embeddings = open_source(tmp_path), []
    for as_log_mels in (False, True):
        one = ClipReader(model.config.front_end, reader().deadline, as_log_mels)
        batch = one.stack([one.read(item) for item in items(source)])
        assert (batch["audio"].ndim > 2) == as_log_mels
        embeddings.append(model.encode_clips(batch["audio"], batch["lengths"], batch.get("views")))
    errors = (embeddings[0] - embeddings[1]).norm(dim=1)
    # They agree but for the frames at a seam or a cut, and one of the clips has neither.
    assert errors[1 if "amodel" in changes else 0] < 1e-3
    assert errors.max() < 0.5 * torch.pdist(embeddings[0]).min()


def test_a_users_spectrograms_may_lie_either_way_round(tmp_path):
    log_mel = LogMel(reader().front_end)(torch.tensor(noise(1))[None])[0].numpy()
    arrays = [log_mel, log_mel.T[None].astype(">f8"), log_mel[:, :40], log_mel * np.nan, [object()]]
    for name, array in enumerate(arrays):
        np.save(file := io.BytesIO(), array)
        write_files(tmp_path, {f"{name}.npy": file.getvalue(), f"{name}.txt": "x"})
    source = open_source(tmp_path)
    for item in items(source)[:2]:
        np.testing.assert_array_equal(reader().read(item).audio, log_mel)
    for item, reason in zip(items(source)[2:], ["--mels 64", "non-finite", "numbers"], strict=True):
        with pytest.raises(AudioError, match=reason):
            reader().read(item)


def test_a_tower_that_needs_audio_refuses_log_mels(published, tmp_path):
    source = open_source(write_files(tmp_path, ["a.npy", "a.txt"]))
    model = tiny_model(amodel=published("openai/whisper-tiny"), fft_samples=400)
    with pytest.raises(InputError, match="needs the audio"):
        ClipReader.create(model, [source], 60)
