import os
import resource
import shutil
import signal
import time
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytest

from open_clap import InputError
from open_clap.audio.decode import DECODER_VERSION
from open_clap.audio.encode import encode_losslessly, to_16_bits
from open_clap.audio.excerpt import Excerpt
from open_clap.collector import without_collecting
from open_clap.io.cache import Stamp
from tests.support.runs import assert_identical, train, weights
from tests.support.sounds import tone, write_wav
from tests.support.sources import reader
from training.data import audio_cache, clip_reader
from training.data.audio_cache import open_audio_cache
from training.data.source import Annotations, Item
from training.settings.data import DataConfig

# A second of 16-bit samples and its header, in whole blocks.
ENTRY_BYTES = 32768


@pytest.fixture(autouse=True)
def files_count_as_settled(monkeypatch):
    monkeypatch.setattr(Stamp, "is_settled", True)


@pytest.fixture
def cache_of(tmp_path):
    def opened(key="data", entries=10**5):
        config = DataConfig(
            audio_cache=tmp_path / "cache", audio_cache_gb=entries * ENTRY_BYTES / 1e9
        )
        return open_audio_cache(config, key)

    return opened


def item(file, **stretch):
    name = "a.flac" if isinstance(file, bytes) else str(file)
    return Item("", Excerpt(file=file, name=name, **stretch), name, Annotations())


def tones(folder, count):
    return [
        item(write_wav(folder / f"{n}.wav", tone(200 + n, 1, 16000), 16000)) for n in range(count)
    ]


def entries(folder):
    return sorted(Path(folder).glob("**/??/" + "?" * 30))


def forbid_decoding(monkeypatch):
    for name in ("decode_short_flac", "decode_whole", "Recording"):
        monkeypatch.setattr(clip_reader, name, None)


@pytest.mark.parametrize(
    ("name", "kept_when_long"),
    [
        *[(f"music.{suffix}", True) for suffix in ("flac", "mp3")],
        *[(f"music.{suffix}", False) for suffix in ("ogg", "opus", "mp4", "aac")],
    ],
)
@pytest.mark.parametrize(
    ("changes", "stretch"),
    [
        ({"clip_seconds": 12}, {}),
        ({"clip_seconds": 2}, {}),
        ({"clip_seconds": 1, "sample_rate": 44100}, {"start": 3.3, "end": 9.1}),
        ({"clip_seconds": 2, "data_truncating": "fusion"}, {}),
    ],
    ids=["short", "long", "stretch", "fused"],
)
def test_crops_have_the_very_samples_that_they_do_without_it(
    recordings, cache_of, monkeypatch, name, kept_when_long, changes, stretch
):
    clip, plain = item(recordings / "formats" / name, **stretch), reader(**changes)
    places = [[place] * 3 for place in (0.4, 0, 0.77, 0.999)]
    # Straight from the decoder, with no shortcut either.
    expected = [plain._decode(clip.audio, some) for some in places]
    with cache_of() as cache:
        caching = replace(plain, cache=cache)
        found = [caching.read(clip, places[0])]
        is_long = changes["clip_seconds"] < 12 and "data_truncating" not in changes
        assert len(entries(cache.folder)) == (kept_when_long or not is_long)
        if entries(cache.folder):
            forbid_decoding(monkeypatch)
        found += [caching.read(clip, some) for some in places[1:]]
    assert_identical(found, expected)


def test_a_file_that_is_cut_off_gives_the_same_crops(recordings, tmp_path, cache_of):
    content = (recordings / "formats" / "music.flac").read_bytes()
    (path := tmp_path / "cut.flac").write_bytes(content[: len(content) // 3])
    with cache_of() as cache:
        for places in ([0.1], [0.99], [0.1]):
            found = replace(reader(), cache=cache).read(item(path), places)
            assert_identical(found, reader().read(item(path), places))


@pytest.mark.parametrize("seconds", [0.4, 1.2, 3])
@pytest.mark.parametrize("changes", [{"data_filling": "repeat"}, {"data_truncating": "fusion"}])
def test_16_bit_audio_stays_in_16_bits_also_from_a_stream(cache_of, monkeypatch, seconds, changes):
    samples = to_16_bits(tone(300, seconds, 16000))
    clip, plain = item(encode_losslessly(samples[:, None], 16000)[1]), reader(**changes)
    expected = plain._decode(clip.audio, [0.3] * 3)
    with cache_of() as cache:
        narrow = replace(plain, cache=cache, keeps_16_bits=True)
        narrow.read(clip)
        forbid_decoding(monkeypatch)
        found = narrow.read(clip, [0.3] * 3)
        assert entries(cache.folder)[0].stat().st_size < 2 * len(samples) + 100
    assert (found.audio if found.views is None else found.views).dtype.itemsize == 2
    assert_identical(found.in_floats(), expected)


def test_audio_that_changes_is_decoded_again_though_its_size_and_time_do_not(tmp_path, cache_of):
    (clip,) = tones(tmp_path, 1)
    before = clip.audio.file.stat()
    with cache_of(entries=1) as cache:
        caching = replace(reader(), cache=cache)
        caching.read(clip)
        while clip.audio.file.stat().st_ctime_ns == before.st_ctime_ns:
            write_wav(clip.audio.file, np.full(16000, 0.25), 16000)
            os.utime(clip.audio.file, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert caching.read(clip).audio.unique().tolist() == [0.25]
        assert len(entries(cache.folder)) == 1 and not cache.is_full


def test_a_file_written_this_moment_is_not_kept(tmp_path, cache_of, monkeypatch):
    monkeypatch.setattr(Stamp, "is_settled", False)
    with cache_of() as cache:
        replace(reader(), cache=cache).read(*tones(tmp_path, 1))
        assert not entries(cache.folder)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-8],
        lambda content: content[:4096] + bytes(len(content) - 4096),
        lambda content: content[:9000] + bytes([content[9000] ^ 1]) + content[9001:],
        lambda content: bytes(len(content)),
    ],
)
def test_a_damaged_entry_is_written_anew(tmp_path, cache_of, damage):
    (clip,) = tones(tmp_path, 1)
    with cache_of() as cache:
        caching = replace(reader(), cache=cache)
        expected, (path,) = caching.read(clip), entries(cache.folder)
        whole = path.read_bytes()
        path.write_bytes(damage(whole))
        assert_identical(caching.read(clip), expected)
        assert path.read_bytes() == whole


def in_processes(*actions):
    processes = [get_context("fork").Process(target=action) for action in actions]
    # As in a loader's workers, this process's garbage must not be freed in its forks.
    with without_collecting():
        for process in processes:
            process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def test_ranks_share_the_entries_and_the_limit(tmp_path, cache_of, monkeypatch):
    clips = tones(tmp_path, 40)

    def rank(number):
        with cache_of(entries=25.5) as cache:
            for clip in clips[number::4]:
                replace(reader(), cache=cache).read(clip)

    with cache_of(entries=25.5) as cache:
        assert in_processes(*(lambda number=number: rank(number) for number in range(4))) == [0] * 4
        assert len(entries(cache.folder)) == 25
        form = DECODER_VERSION, 16000, 1.5
        assert sum(bool(cache.read(cache.entry(one.audio, form))) for one in clips) == 25


def test_only_data_that_no_run_is_using_makes_room(tmp_path, cache_of):
    clips, mine = tones(tmp_path, 3), tmp_path / "cache" / ("a" * 32) / "00" / "notes"
    mine.parent.mkdir(parents=True)
    mine.touch()

    def fill(cache):
        for clip in clips:
            replace(reader(), cache=cache).read(clip)
        return len(entries(cache.folder))

    with cache_of("old", entries=4.5) as old:
        assert fill(old) == 3
        with cache_of("new", entries=4.5) as new:
            assert fill(new) == 1 and len(entries(old.folder)) == 3
    with cache_of("new", entries=4.5) as new:
        assert fill(new) == 3 and not old.folder.exists() and mine.exists()


def test_a_kill_during_a_write_leaves_no_entry_and_costs_no_room(tmp_path, cache_of):
    (clip,) = tones(tmp_path, 1)

    def killed():
        Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        with cache_of(entries=1) as cache:
            replace(reader(), cache=cache).read(clip)

    assert in_processes(killed) == [-signal.SIGKILL] and not entries(tmp_path)
    assert len([*tmp_path.rglob("*.partial")]) == 1
    with cache_of(entries=1.5) as cache:
        assert_identical(replace(reader(), cache=cache).read(clip), reader().read(clip))
    assert len(entries(tmp_path)) == 1 and not [*tmp_path.rglob("*.partial")]


def test_a_full_disk_ends_the_caching_and_not_the_reading(tmp_path, cache_of):
    clips = tones(tmp_path, 2)

    def on_a_full_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        with cache_of() as cache:
            found = [replace(reader(), cache=cache).read(clip).audio.tolist() for clip in clips]
        assert cache.is_full and found == [reader().read(clip).audio.tolist() for clip in clips]

    assert in_processes(on_a_full_disk) == [0]
    assert not entries(tmp_path) and not [*tmp_path.rglob("*.partial")]


def test_it_leaves_half_of_the_disk_free(tmp_path, cache_of, monkeypatch):
    def small_disk(_, real=shutil.disk_usage):
        return real(tmp_path)._replace(free=(7 - len(entries(tmp_path))) * ENTRY_BYTES)

    monkeypatch.setattr(shutil, "disk_usage", small_disk)
    with cache_of() as cache:
        for clip in tones(tmp_path, 7):
            replace(reader(), cache=cache).read(clip)
    assert len(entries(tmp_path)) == 3


def test_a_folder_that_cannot_be_used_is_refused_only_if_it_was_named(
    tmp_path, monkeypatch, caplog
):
    (taken := tmp_path / "file").touch()
    with pytest.raises(InputError, match="choose another --audio-cache"):
        open_audio_cache(DataConfig(audio_cache=taken), "data").__enter__()
    monkeypatch.setenv("OPEN_CLAP_AUDIO_CACHE", str(taken))
    with open_audio_cache(DataConfig(), "data") as cache:
        assert cache is None and "each epoch decodes it again" in caplog.text


@pytest.mark.parametrize("effects", ["", "--mixup --gain-db 6 --noise-snr-db 20"])
def test_a_run_learns_the_same_with_a_cache_that_is_off_empty_or_partly_full(
    table, tmp_path, effects
):
    common = f"--max-steps 9 --clip-seconds 0.5 {effects} --audio-cache {tmp_path / 'cache'}"
    for name, gigabytes, counts in [
        ("off", 0, [0]),
        ("part", 4e-4, range(1, 48)),
        ("all", 1, [48]),
    ]:
        train(table, tmp_path / name, f"{common} --audio-cache-gb {gigabytes} --workers 2")
        assert len(entries(tmp_path / "cache")) in counts
        assert_identical(weights(tmp_path / name), weights(tmp_path / "off"))


def test_an_entry_under_another_clips_name_is_not_taken(cache_of):
    flacs = (encode_losslessly(np.full((800, 1), n / 8, "f"), 16000)[1] for n in (1, 2))
    clips = [*map(item, flacs)]
    with cache_of() as cache:
        caching = replace(reader(), cache=cache)
        expected = [*map(caching.read, clips)]
        shutil.copy(*entries(cache.folder))
        assert_identical([*map(caching.read, clips)], expected)


@pytest.mark.parametrize("looks", range(1, 6))
def test_its_size_can_be_asked_while_a_job_evicts(tmp_path, cache_of, monkeypatch, looks):
    """All is deleted just after that many folders have been listed."""
    with cache_of() as cache:
        for clip in tones(tmp_path, 9):
            replace(reader(), cache=cache).read(clip)
    real, listed = os.scandir, []

    def scandir(folder):
        listing = real(folder)
        listed.append(folder)
        if len(listed) == looks:
            monkeypatch.setattr(os, "scandir", real)
            shutil.rmtree(cache.folder)
        return listing

    assert audio_cache.audio_cache_size(cache.folder.parent) == 9 * ENTRY_BYTES
    monkeypatch.setattr(os, "scandir", scandir)
    assert audio_cache.audio_cache_size(cache.folder.parent) < 9 * ENTRY_BYTES


def test_a_small_run_spares_what_a_large_one_kept_until_that_is_old(tmp_path, cache_of):
    clips = tones(tmp_path, 3)
    with cache_of("large") as large:
        for clip in clips:
            replace(reader(), cache=large).read(clip)
    for age_days, left in ((6, 3), (8, 0)):
        os.utime(large.folder / audio_cache.IN_USE, (time.time() - age_days * 86400,) * 2)
        with cache_of("small", entries=2) as small:
            replace(reader(), cache=small).read(clips[0])
        assert len(entries(large.folder)) == left


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [
        ("xfs ext4 xfs", 0),
        ("lustre tmpfs overlay", 2),
        ("absent ext4 xfs", 1),
        ("nfs4 tmpfs gpfs", None),
    ],
)
def test_by_default_it_is_on_a_local_disk_or_off(tmp_path, monkeypatch, caplog, kinds, expected):
    folders, mounts = [tmp_path / f"disk {n}" / "tmp" for n in range(3)], ["root / ext4 rw 0 0"]
    for folder, kind in zip(folders, kinds.split(), strict=True):
        if kind != "absent":
            folder.mkdir(parents=True)
            mounts.append(f"device {folder.parent} {kind} rw".replace("disk ", r"disk\040"))
    (tmp_path / "mounts").write_text("\n".join(mounts))
    monkeypatch.setattr("open_clap.io.folders.MOUNTS", tmp_path / "mounts")
    monkeypatch.setattr("open_clap.io.folders.USUAL_FOLDERS", folders[2:])
    monkeypatch.setenv("SLURM_TMPDIR", str(folders[0]))
    monkeypatch.setenv("TMPDIR", str(folders[1]))
    monkeypatch.delenv("OPEN_CLAP_AUDIO_CACHE")
    with open_audio_cache(DataConfig(), "data") as cache:
        assert (cache and folders.index(cache.folder.parents[1])) == expected
    assert ("no local disk" in caplog.text) == (expected is None)
