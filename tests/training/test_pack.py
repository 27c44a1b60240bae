import io
import json
import os
import subprocess
import sys
import time

import av
import numpy as np
import pytest
import webdataset

from open_clap import InputError
from open_clap.audio.decode import read_audio, stream_channels
from tests.support.models import FRONT_END
from tests.support.ranks import spawn
from tests.support.runs import ROOT, column, snapshot, train
from tests.support.sounds import write_sounds, write_wav
from tests.support.sources import items, open_source, write_files
from training.jobs.pack import pack_source
from training.settings.flags import parse_settings

FRONT_END_FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in FRONT_END.items()]


def packed(source, output, form="original", size=20, flags=()):
    settings = parse_settings(["--workers=0", *flags])
    return pack_source(
        settings.data, settings.model.front_end, str(source), output, form, size, None
    )


def samples(folder):
    shards = sorted(map(str, folder.glob("*.tar")))
    return list(webdataset.WebDataset(shards, shardshuffle=False))


def test_plain_webdataset_reads_the_original_bytes_and_training_is_the_same(table, tmp_path):
    shards = tmp_path / "shards"
    result = spawn([table, "--output", shards, "--shard-size", 20], module="training.pack")
    assert json.loads(result.stdout)["num_samples"] == 48
    assert list(json.loads((shards / "sizes.json").read_text()).values()) == [20, 20, 8]
    for line, sample in zip(table.read_text().splitlines()[1:], samples(shards), strict=True):
        name, caption, label = line.split(",")
        assert sample["wav"] == (table.parent / name).read_bytes()
        assert json.loads(sample["json"]) == {"id": name[:-4], "text": [caption], "tag": [label]}
    train(table, tmp_path / "from-table")
    train(shards, tmp_path / "from-shards")
    assert column(tmp_path / "from-shards", "loss") == column(tmp_path / "from-table", "loss")


def test_a_killed_job_keeps_its_shards_and_the_same_command_ends_it(tmp_path):
    table, shards = write_sounds(tmp_path / "in", clips=12), tmp_path / "shards"
    arguments = [table, "--output", shards, "--shard-size", "4", "--workers", "0"]
    # The job comes to a halt at this clip, in its last shard.
    (clip := table.parent / "10.wav").unlink()
    os.mkfifo(clip)
    with subprocess.Popen([sys.executable, "-m", "training.pack", *arguments], cwd=ROOT) as job:
        while not (shards / ".000002.tar.partial").exists():
            assert job.poll() is None
            time.sleep(0.05)
        with pytest.raises(InputError, match="another job"):
            packed(table, shards, size=4)
        job.kill()
    with pytest.raises(InputError, match="only partly packed"):
        open_source(shards)
    before = {path: then for path, then in snapshot(shards).items() if path.suffix == ".tar"}
    result = packed(table, shards, size=4, flags=["--read-timeout=2"])
    assert len(before) == 2 and before.items() <= snapshot(shards).items()
    assert (result["num_samples"], result["num_bad"], len(open_source(shards))) == (11, 1, 11)
    assert "10.wav" in (shards / "left_out.txt").read_text()
    with pytest.raises(InputError, match="another shard_size"):
        packed(table, shards, size=5)
    with pytest.raises(InputError, match="not empty"):
        packed(table, table.parent)


def test_stretches_are_cut_losslessly(recordings, tmp_path):
    stereo = np.random.RandomState(0).randint(-9000, 9000, (80000, 2)) / 32768
    files = [write_wav(tmp_path / "a.wav", stereo, 8000)]
    files += [recordings / "formats" / name for name in ("music.mp3", "six-channels.flac")]
    rows = "".join(f"{file},x,0.5,1.25\n" for file in files)
    table = write_files(tmp_path, {"t.csv": f"audio,caption,start,end\n{rows}"}) / "t.csv"
    packed(table, tmp_path / "shards")
    ours = items(open_source(tmp_path / "shards"))
    assert [item.suffix for item in ours] == [".flac", ".wav", ".wav"]
    ((rate, cut),) = stream_channels(ours[0].audio)
    assert rate == 8000 and np.array_equal(cut, stereo[4000:10000])
    for before, after in zip(items(open_source(table)), ours, strict=True):
        np.testing.assert_array_equal(
            read_audio(after.audio, 16000), read_audio(before.audio, 16000)
        )


def test_laion_gets_flac_at_48_khz_and_captions_for_labels(table, tmp_path):
    write_files(tmp_path, {"heavy_rain/a.wav": (table.parent / "1.wav").read_bytes()})
    packed(tmp_path, tmp_path / "shards", "laion")
    (sample,) = samples(tmp_path / "shards")
    assert json.loads(sample["json"])["text"] == ["This is a sound of heavy rain."]
    with av.open(io.BytesIO(sample["flac"])) as file:
        assert (file.format.name, file.streams[0].rate, file.streams[0].channels) == (
            "flac",
            48000,
            1,
        )
    expected = read_audio(table.parent / "1.wav", 48000)
    np.testing.assert_allclose(read_audio(sample["flac"], 48000), expected, atol=2**-16 + 1e-7)


def test_features_train_like_their_audio_and_another_front_end_refuses_them(table, tmp_path):
    packed(table, mels := tmp_path / "mels", "features", flags=FRONT_END_FLAGS)
    assert np.load(io.BytesIO(samples(mels)[0]["npy"])).dtype == np.float16
    audio, features = (
        train(s, tmp_path / s.stem / "run", f"--examples --val-data v={s}") for s in (table, mels)
    )
    expected = column(tmp_path / table.stem / "run", "loss")
    assert column(mels / "run", "loss") == pytest.approx(expected, rel=0.02)
    assert features["v/zero_shot_map"] == pytest.approx(audio["v/zero_shot_map"], abs=0.05)
    train(mels, tmp_path / "mixed", f"--train-data {table} --clip-seconds 0.5 --amodel HTSAT-nano")
    for source in (mels, f"pipe:cat {mels}/000000.tar".replace(" ", "<")):
        with pytest.raises(InputError, match="made with --hop-samples 480, not 160"):
            train(source, tmp_path / "other", "--hop-samples 160")
    assert not (tmp_path / "other").exists()


def test_packing_again_takes_in_mended_and_changed_files_and_keeps_other_shards(tmp_path):
    table, shards = write_sounds(tmp_path / "in", clips=12), tmp_path / "shards"
    good = (mended := table.parent / "1.wav").read_bytes()
    mended.write_bytes(bytes(len(good)))
    assert packed(table, shards, size=4)["num_samples"] == 11
    untouched = snapshot(shards)[shards / "000002.tar"]
    mended.write_bytes(good)
    (changed := table.parent / "5.wav").write_bytes(changed.read_bytes()[:-4] + b"\1\2\3\4")
    assert packed(table, shards, size=4)["num_samples"] == 12
    files = [(table.parent / f"{number}.wav").read_bytes() for number in range(12)]
    assert [sample["wav"] for sample in samples(shards)] == files
    assert not (shards / "left_out.txt").exists()
    assert snapshot(shards)[shards / "000002.tar"] == untouched
