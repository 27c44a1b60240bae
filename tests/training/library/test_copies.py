"""`score --duplicates` and `--val-data` find the same recording in another form."""

import numpy as np
import pytest
import torch

from open_clap.audio.decode import read_audio, resample
from open_clap.audio.recording import Recording
from open_clap.search import copies
from tests.support.evaluations import read_csv, run
from tests.support.sounds import write_wav
from training.reporting.examples import as_mp3

RATE = 16000


def write_table(path, files):
    path.write_text("\n".join(["audio,caption", *(f"{file},a sound" for file in files)]))
    return path


def test_copies_are_found_at_their_offsets_and_no_other_take_is(recordings, model_folder, tmp_path):
    rows = read_csv(recordings / "esc10/test.csv")
    dogs, (rain, *_) = (
        [recordings / "esc10" / row["audio"] for row in rows if row["label"] == label]
        for label in ("dog", "rain")
    )
    others = [*dogs, rain, *sorted(recordings.glob("fsdd/audio/3_theo_*"))[:12]]
    dog, noise = (0.9 * read_audio(path, RATE) for path in (dogs[0], rain))
    (tmp_path / "coded.mp3").write_bytes(as_mp3(torch.from_numpy(noise), RATE))
    write_wav(tmp_path / "cut.wav", resample(dog[1234:] / 10, RATE, 11025), 11025)
    around = np.tile(noise[::-1], 7)
    write_wav(tmp_path / "long.wav", np.append(around, read_audio(dogs[1], RATE) / 2), RATE)
    for name in ("silence.wav", "again.wav"):
        write_wav(tmp_path / name, np.zeros(RATE), RATE)
    expected = {
        "coded.mp3": (rain, 0),
        "cut.wav": (dogs[0], 1234 / RATE),
        "long.wav": (dogs[1], -len(around) / RATE),
        "again.wav": (tmp_path / "silence.wav", 0),
    }
    source = write_table(tmp_path / "t.csv", [*others, "silence.wav", *expected])
    given = [source, f"--pretrained={model_folder}", f"--output={tmp_path}/o.csv", "--duplicates"]
    tests = write_table(tmp_path / "test.csv", ["long.wav"])
    run("score", [*given, f"--val-data={tests}"], processes=2)

    def found(kind):
        return {
            row["audio"].rpartition("/")[2]: (row[f"{kind}_of"], float(row[f"{kind}_offset"]))
            for row in read_csv(tmp_path / "o.csv")
            if row[f"{kind}_of"]
        }

    assert found("duplicate") == {
        name: (str(path), pytest.approx(at, abs=0.01)) for name, (path, at) in expected.items()
    }
    assert found("test_duplicate") == {
        dogs[1].name: (f"{tmp_path}/long.wav", pytest.approx(len(around) / RATE, abs=0.01)),
        "long.wav": (f"{tmp_path}/long.wav", 0),
    }


def test_a_cosine_also_names_clips_that_only_sound_alike(table, model_folder, tmp_path):
    source = write_table(tmp_path / "t.csv", [table.parent / f"{n}.wav" for n in range(12)])
    given = [source, f"--pretrained={model_folder}", f"--output={tmp_path}/o.csv", "--duplicates"]
    assert run("score", given)["num_duplicates"] == 0
    assert run("score", [*given, "--duplicate-cosine=0.5"])["num_duplicates"] > 5


@pytest.mark.parametrize("samples", [1, 64 * 128 - 1, 64 * 128, 30_000])
def test_the_grain_does_not_depend_on_the_pieces(monkeypatch, samples):
    recording = Recording.in_memory(torch.randn(samples))
    whole = copies.fingerprint(recording).grain
    monkeypatch.setattr(copies, "PIECE_FRAMES", 128)
    assert len(whole) == samples // 64 + 1
    assert np.array_equal(copies.fingerprint(recording).grain, whole)
