"""Training on remote shards: from servers of our own on the loopback interface, and commands."""

import gzip
import json
import os
import re
import shutil
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from signal import SIGTERM

import pytest
import torch

from open_clap import InputError
from tests.support import evaluations
from tests.support.ranks import Job, spawn
from tests.support.runs import (
    assert_identical,
    column,
    flags,
    prepare,
    records,
    saved_steps,
    steps_logged,
    train,
    unfinish,
    weights,
)
from tests.support.sources import items, numbers, open_source, write_shards, write_tar
from training.cli.main import call
from training.data.sources.shard_cache import ShardCache
from training.data.sources.sidecars import TextChoice
from training.data.sources.stream import _index
from training.distributed.world import World


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("OPEN_CLAP_DOWNLOAD_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


def loaded(location, steps, extra="", rank=0, ranks=1):
    """The batches that a rank gets at these steps."""
    state, _, data = prepare(flags(location, "unused", extra))
    data._world = World(device=torch.device("cpu"), rank=rank, size=ranks)
    return [*data.training_batches(state.task.model, steps)]


def clips_in(batches):
    return [clip for batch in batches for clip in numbers(batch)]


def shards_asked_for(server):
    return [name for _, name, _ in server.requests if name.endswith(".tar")]


@pytest.mark.parametrize(
    "form",
    [
        "{url}/{{0..3}}.tar",
        "{url}/",
        "{url}/{{0..3}}.tar.gz::shard-sizes={dir}/other.json",
        "pipe:cat<{dir}/{{0..3}}.tar",
        "pipe:gzip<{dir}/{{0..3}}.tar::train-num-samples=24",
    ],
)
def test_each_epoch_has_every_clip_once_in_a_new_order(server, tmp_path, form):
    write_shards(tmp_path, sizes := [7, 7, 7, 3])
    for path in tmp_path.glob("*.tar"):
        Path(f"{path}.gz").write_bytes(gzip.compress(path.read_bytes()))
    (tmp_path / "other.json").write_text(
        json.dumps({f"{n}.tar.gz": s for n, s in enumerate(sizes)})
    )
    batches = loaded(form.format(url=server.url, dir=tmp_path), range(4))
    first, second = clips_in(batches[:2]), clips_in(batches[2:])
    assert sorted(first) == sorted(second) == [*range(24)] and first != second
    assert max(Counter(shards_asked_for(server)).values(), default=1) == 1


def test_sizes_that_are_guessed_wrongly_still_reach_every_clip(server, tmp_path):
    write_shards(tmp_path, [2, 9, 1], listed=False)
    batches = loaded(f"{server.url}/{{0..2}}.tar::train-num-samples=12", range(12))
    assert {*clips_in(batches)} == {*range(12)} and not any(one.problems for one in batches)


def test_the_message_says_how_to_get_the_sizes(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_shards(tmp_path / "bare", [2, 9, 1], listed=False)
    location = f"{server.url}/bare/{{0..2}}.tar"
    with pytest.raises(InputError, match="open-clap sizes counts the clips, for --shard-sizes"):
        open_source(location, training=True)
    for _ in range(2):
        assert call("sizes", [location], "")["num_samples"] == 12
    assert sorted(clips_in(loaded(location, range(1), "--shard-sizes sizes.json"))) == [*range(12)]


@pytest.mark.parametrize("store", ["http", "s3"])
def test_the_curve_is_the_same_on_any_ranks_and_workers(server, request, tmp_path, store):
    data = write_shards(tmp_path / "data", [5, 6, 7] * 4)
    url = f"{server.url}/data/"
    if store == "s3":
        url = request.getfixturevalue("s3")(data, "s3://curves/data/")
    extra = "--max-steps 8 --save-every 3 --mixup"
    train(url, one := tmp_path / "one", extra)
    arguments = flags(url, run := tmp_path / "run", f"{extra} --workers 2")
    spawn(arguments, 2, "tests.support.faulty_main", env={"FAULT": "SIGTERM@4"})
    assert saved_steps(run)[-1] == 4
    spawn([*arguments, "--workers", "1"], 3)
    assert column(run, "loss") == pytest.approx(column(one, "loss"), abs=1e-4)
    if store == "http":
        arguments = flags(url, killed := tmp_path / "killed", f"{extra} --workers 1")
        spawn(arguments, 1, "tests.support.faulty_main", status=None, env={"FAULT": "kill@6"})
        assert not (killed / "model").exists()
        train(url, killed, extra)
        assert_identical(weights(killed), weights(one))


@contextmanager
def largest_size_of(folder):
    sizes, done = [], threading.Event()

    def look():
        files = (one for one in os.scandir(folder / "open_clap-shards") if one.is_file())
        return {one.inode(): (one.name, one.stat().st_size) for one in files}

    def watch():
        while not done.wait(0.001):
            # One look can count both a shard and the one that takes its place. Two alike cannot.
            with suppress(OSError):
                if (files := look()) == look():
                    sizes.append(sum(size for _, size in files.values()))

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield sizes
    finally:
        done.set()
        watcher.join()
    sizes.append(sum(size for _, size in look().values()))


def test_four_nodes_fetch_the_corpus_about_once_into_small_caches(server, tmp_path, cache):
    write_shards(tmp_path, [12] * 80)
    limit, seen = sum(path.stat().st_size for path in tmp_path.glob("*.tar")) / 10, []
    for node in range(4):
        extra = f"--download-cache {cache / str(node)} --download-cache-gb {limit / 1e9}"
        with largest_size_of(cache / str(node)) as sizes:
            batches = loaded(
                f"{server.url}/", range(60), f"{extra} --global-batch-size 16", node, 4
            )
        seen += clips_in(batches)
        assert limit / 2 < max(sizes) <= limit
    assert sorted(seen) == [*range(960)] and len(shards_asked_for(server)) <= 1.2 * 80


def test_a_cache_that_is_too_small_is_slow_but_right(server, tmp_path, caplog):
    write_shards(tmp_path, [6] * 8)
    size = (tmp_path / "0.tar").stat().st_size / 1e9
    batches = loaded(f"{server.url}/", range(4), f"--download-cache-gb {3 * size} --workers 2")
    assert sorted(clips_in(batches)) == [*range(48)] and "again and again" in caplog.text
    with pytest.raises(InputError, match=r"does not fit .* raise --download-cache-gb"):
        open_source(f"{server.url}/1.tar?new", f"--download-cache-gb={size / 2}", training=True)


def test_a_resume_reads_nothing_before_it_and_a_later_job_only_what_changed(server, tmp_path):
    write_shards(tmp_path, [12] * 60)
    later = clips_in(loaded(f"{server.url}/", range(45, 60)))
    needed = {f"/{clip // 12}.tar" for clip in later}
    assert sorted(shards_asked_for(server)) == sorted({"/0.tar", *needed}) and len(needed) < 30
    server.requests.clear()
    os.utime(tmp_path / (changed := max(needed))[1:])
    assert clips_in(loaded(f"{server.url}/", range(45, 60))) == later
    assert shards_asked_for(server) == [changed]


def test_weights_exclusion_lengths_and_columns_work_as_on_a_disk(server, table, tmp_path):
    evaluations.run("pack", f"{table} --output {tmp_path / 'far'} --shard-size 4")
    (tmp_path / "ids.txt").write_text("\n".join(map(str, range(0, 48, 3))))
    sources = f"{server.url}/far/::weight=3 {table}::weight=1"
    extra = f"--exclude {tmp_path / 'ids.txt'} --amodel spectrogram-transformer"
    plain, grouped = (loaded(sources, range(12), extra + x) for x in ("", " --group-by-length"))
    assert torch.cat([one.sources for one in grouped]).float().mean() == pytest.approx(
        0.25, abs=0.02
    )
    # Every third clip is a low hum.
    assert {label for one in grouped for (label,) in one.labels} == {"middle_tone", "high_whistle"}
    spreads = [sum(one.lengths.float().std() for one in some) for some in (plain, grouped)]
    assert spreads[1] < 0.9 * spreads[0] and not any(one.problems for one in grouped)


def test_a_teacher_a_column_and_the_audio_cache_take_remote_shards(server, tmp_path, model_folder):
    members = [*write_shards(tmp_path, [24]).glob("*.tar")]
    config = tmp_path / "terms.yaml"
    config.write_text("losses: [infonce, teacher, 'tests.formats.stopped_runs:by_speaker']")
    extra = f"--config {config} --teacher {model_folder} --audio-cache {tmp_path / 'audio'}"
    with pytest.raises(InputError, match="the column speaker is asked for"):
        train(f"{server.url}/", tmp_path / "refused", extra)
    clips = [item.audio.content() for item in items(open_source(members[0]))]
    pairs = (
        ((f"{n}.wav", one), (f"{n}.json", {"text": "a", "speaker": "b"}))
        for n, one in enumerate(clips)
    )
    write_tar(members[0], [member for pair in pairs for member in pair])
    train(f"{server.url}/", tmp_path / "run", extra)
    assert {"term/teacher", "term/by_speaker"} <= records(tmp_path / "run")[-1].keys()
    assert len([*(tmp_path / "audio").glob("*/??/*")]) == 24


def test_breaks_stalls_and_an_outage_are_waited_for(server, tmp_path, monkeypatch):
    monkeypatch.setattr("open_clap.io.remote.RETRY_AFTER_SECONDS", (0.05,))
    write_shards(tmp_path, [10] * 4)
    stream = open_source(f"{server.url}/", "--read-timeout", 2, training=True)
    server.faults |= {"/1.tar": ["cut", "cut"], "/2.tar": ["stall", "half"]}
    assert stream.item(10).id == stream.item(20).id == "0" and not any(server.faults.values())
    server.down_until = time.monotonic() + 1
    assert stream.item(35).annotations.captions == ["35"]


def test_a_lost_shard_is_named_and_counted_and_ranks_stay_in_step(server, tmp_path):
    data = write_shards(tmp_path / "data", [12] * 30)
    (data / "7.tar").unlink()
    (data / "9.tar").write_bytes((data / "9.tar").read_bytes()[:19000])
    url, run = f"{server.url}/data/?key=secret", tmp_path / "run"
    said = spawn(flags(url, run, "--max-steps 30 --workers 1"), 2).stderr
    assert re.search(r"7.tar\?key=REDACTED:? not found", said) and "secret" not in said, said
    assert re.search(r"9.tar\?key=REDACTED:? is cut off or damaged after 5 of 12", said), said
    assert sum(column(run, "bad_clips")) == 12 + 7
    for shard in (1, 2, 3):
        (data / f"{shard}.tar").unlink()
    with pytest.raises(InputError, match="more than --max-bad-fraction"):
        train(url, tmp_path / "worse", "--max-steps 31")


def test_a_server_that_stays_down_ends_the_run_saved(server, tmp_path, monkeypatch):
    monkeypatch.setattr("open_clap.io.remote.RETRY_AFTER_SECONDS", (0.05,))
    write_shards(tmp_path / "data", [12] * 40)
    arguments, run = "--max-steps 50 --read-timeout 1 --download-cache-gb 0.0008", tmp_path / "run"

    def fail_later():
        while steps_logged(run) < 2:
            time.sleep(0.005)
        server.down_until = float("inf")

    threading.Thread(target=fail_later, daemon=True).start()
    with pytest.raises(InputError, match=r"gives no more clips: .*HTTP 503"):
        train(f"{server.url}/data/", run, arguments)
    assert saved_steps(run)[-1] == column(run, "step")[-1]


def test_a_shard_that_was_replaced_is_noticed(server, tmp_path, cache):
    data, run = write_shards(tmp_path / "data", [8, 8, 8]), tmp_path / "run"
    train(url := f"{server.url}/data/", run, "--save-every 3")
    unfinish(run, keep_step=3)
    stream = open_source(url, training=True)
    stream.item(8)
    shutil.copy(data / "2.tar", data / "1.tar")
    with pytest.raises(InputError, match="a shard of --train-data was replaced"):
        train(url, run, "--save-every 3")
    shutil.rmtree(cache)
    with pytest.raises(InputError, match=r"1\.tar was replaced during the run"):
        stream.item(8)
    (data / "sizes.json").write_text(json.dumps({"0.tar": 8, "1.tar": 6}))
    with pytest.raises(InputError, match=r"1\.tar has 8 clips, and sizes\.json says 6"):
        open_source(url, training=True).item(8)


@pytest.mark.parametrize(
    ("location", "extra", "message"),
    [
        ("pipe:cat {dir}/0.tar", "", "--train-num-samples takes a guess"),
        ("pipe:echo denied >&2; exit 3", "--train-num-samples 9", "exit code 3: denied"),
        ("pipe:sleep 600", "--train-num-samples 9 --read-timeout 0.2", "timed out"),
        ("pipe:echo '<html>'", "--train-num-samples 9", "not a whole tar file"),
        ("{url}/absent.tar", "--train-num-samples 9", "404"),
        ("{url}/0.tar::where=id=1", "--train-num-samples 9", "needs all the clips at once"),
    ],
)
def test_a_stream_that_cannot_start_says_why(server, tmp_path, location, extra, message):
    write_shards(tmp_path, [3], listed=False)
    with pytest.raises(InputError, match=message):
        open_source(location.format(url=server.url, dir=tmp_path), *extra.split(), training=True)


def test_a_shard_that_stalls_holds_up_no_other(server, tmp_path, cache):
    """Not even one with nearly the same name in the cache, and no lock's file stays behind."""
    write_shards(tmp_path, [12, 12])
    server.faults["/0.tar"] = ["stall"]
    shards = ShardCache(cache, 10**9, timeout=3000)
    index = partial(_index, "", None, TextChoice(), False)
    urls = [f"{server.url}/{number}.tar" for number in (0, 1)]
    paths = [cache / f"{number:032}.shard" for number in (0, 1)]
    with ThreadPoolExecutor() as pool:
        try:
            stalled = [pool.submit(shards.open, urls[0], paths[0], index) for _ in range(4)]
            while not server.requests:
                time.sleep(0.01)
            assert len(pool.submit(shards.open, urls[1], paths[1], index).result(60).table) == 12
        finally:
            server.closing.set()
    assert [len(one.result().table) for one in stalled] == [12] * 4
    assert Counter(shards_asked_for(server)) == {"/0.tar": 2, "/1.tar": 1}
    assert not [*(cache / "locks").iterdir()]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_run_whose_server_goes_silent_still_saves_on_a_signal(server, tmp_path, workers):
    write_shards(tmp_path / "data", [12] * 40)
    run, faults = tmp_path / "run", server.faults
    location = f"{server.url}/data/"
    late = clips_in(loaded(location, range(20, 21), f"--download-cache {tmp_path / 'other'}"))
    faults |= {f"/data/{clip // 12}.tar": ["stall"] for clip in late if clip >= 12}
    extra = f"--max-steps 100 --save-frequency 0 --read-timeout 3000 --workers {workers}"
    with Job(flags(location, run, extra)) as job:
        job.until(lambda: steps_logged(run) >= 2)
        while steps_logged(run) != (time.sleep(1), steps_logged(run))[1]:
            pass
        job.signal(SIGTERM)
        step = json.loads(job.wait().stdout)["stopped_at_step"]
    assert saved_steps(run) == [step] == column(run, "step")[-1:] and step <= 20


@pytest.mark.parametrize(
    "name", ["0.tar; touch marker; true 0.tar", "$(touch marker)", "`>marker`"]
)
def test_a_name_in_the_list_of_shards_is_never_run(tmp_path, monkeypatch, name):
    monkeypatch.chdir(write_shards(tmp_path, [3]))
    Path("sizes.json").write_text(json.dumps({name: 3}))
    with pytest.raises(InputError, match="not a plain name"):
        open_source(f"pipe:cat {tmp_path}/", training=True)
    assert not Path("marker").exists()


@pytest.mark.parametrize(
    "form", ["{url}/{{a,b}}/{{0..1}}.tar", "{url}/{{a,b}}/", "pipe:cat {dir}/{{a,b}}/{{0..1}}.tar"]
)
def test_each_folder_has_its_own_sizes(server, tmp_path, form):
    write_shards(tmp_path / "a", [1, 2])
    write_shards(tmp_path / "b", [4, 5])
    location = form.format(url=server.url, dir=tmp_path)
    found = [
        int(one.annotations.captions[0]) for one in items(open_source(location, training=True))
    ]
    assert found == [*range(3), *range(9)] and len(open_source(location)) == 12
    assert len(open_source(location, "--literal-reading", training=True)) == (
        3 if form.endswith("/") else 6
    )
    (tmp_path / "b" / "sizes.json").unlink()
    with pytest.raises(InputError, match=r"b/sizes\.json"):
        open_source(location, training=True)


def test_a_remote_tables_audio_is_fetched_side_by_side(server, table, tmp_path):
    """Each request waits until eight are under way."""
    shutil.copytree(table.parent, tmp_path / "set")
    meeting = threading.Barrier(8, timeout=30)

    class Meeting(list):
        def append(self, request):
            super().append(request)
            if request[1].endswith(".wav") and len(self) <= 9:
                meeting.wait()

    server.requests = Meeting()
    assert len(open_source(f"{server.url}/set/{table.name}")) == 48 and not meeting.broken
    assert len(server.requests) == 49
