"""Streams from a server of our own on the loopback interface, and from commands."""

import json
import shutil
import time
from collections import Counter
from pathlib import Path
from signal import SIGTERM

import pytest
import torch

from open_clap import AudioError, InputError
from tests.support.ranks import Job, spawn
from tests.support.runs import column, flags, prepare, records, saved_steps, steps_logged
from tests.support.sources import numbers, open_source, write_shards
from training.distributed.world import World


def drawn(stream, count):
    found = []
    for _ in range(count):
        try:
            found.append(int(stream.item(0).annotations.captions[0]))
        except AudioError as error:
            found.append(str(error))
    return found


@pytest.mark.parametrize(
    "form", ["{url}/{{0..2}}.tar", "{url}/", "pipe:cat {dir}/{{0..2}}.tar | gzip"]
)
def test_each_round_gives_every_clip_once_in_a_new_order(server, tmp_path, form):
    location = form.format(url=server.url, dir=write_shards(tmp_path, [5, 1, 14]))
    counted = ["--train-num-samples", 20] if "gzip" in form else []
    stream = open_source(location, *counted, training=True)
    first, second = drawn(stream, 20), drawn(stream, 20)
    assert len(stream) == 20 and sorted(first) == sorted(second) == list(range(20))
    assert first != second


def test_a_broken_or_stalled_connection_is_taken_up_where_it_ended(server, tmp_path):
    write_shards(tmp_path, [10, 10])
    stream = open_source(f"{server.url}/{{0,1}}.tar", "--read-timeout", 1, training=True)
    server.faults |= {"/0.tar": ["cut", "cut"], "/1.tar": ["stall"]}
    assert sorted(drawn(stream, 20)) == list(range(20))
    assert not any(server.faults.values())


def test_lost_shards_are_named_until_they_are_too_many(server, tmp_path):
    write_shards(tmp_path, [200, 10, 50])
    (tmp_path / "1.tar").write_bytes((tmp_path / "1.tar").read_bytes()[:12000])
    stream = open_source(f"{server.url}/{{0..2}}.tar?key=secret", training=True)
    (problem,) = (one for one in drawn(stream, 254) if isinstance(one, str))
    assert "1.tar?key=REDACTED: gave up after" in problem and "secret" not in problem
    (tmp_path / "2.tar").unlink()
    with pytest.raises(InputError, match=r"(?s)--max-bad-fraction.*2.tar.*404"):
        drawn(stream, 600)


@pytest.mark.parametrize(
    ("location", "extra", "message"),
    [
        ("pipe:cat {dir}/0.tar", "", "give --train-num-samples"),
        ("pipe:echo denied >&2; exit 3", "--train-num-samples 9", "exit code 3: denied"),
        ("pipe:sleep 600", "--train-num-samples 9 --read-timeout 0.2", "timed out"),
        ("{url}/absent.tar", "--train-num-samples 9", "404"),
    ],
)
def test_a_stream_that_cannot_start_says_why(server, tmp_path, location, extra, message):
    write_shards(tmp_path, [3], listed=False)
    with pytest.raises(InputError, match=message):
        open_source(location.format(url=server.url, dir=tmp_path), *extra.split(), training=True)


@pytest.mark.parametrize("sizes", [[48], [12, 12, 12, 12], [24, 24]])
def test_ranks_and_workers_share_out_the_shards_or_their_clips(server, tmp_path, sizes):
    write_shards(tmp_path, sizes)
    arguments = flags(f"{server.url}/", "unused", "--max-steps 4 --workers 2")
    state, _, data = prepare(arguments)
    seen = Counter()
    for rank in range(2):
        data._world = World(device=torch.device("cpu"), rank=rank, size=2)
        seen.update(
            n for b in data.training_batches(state.task.model, range(4)) for n in numbers(b)
        )
    assert seen == Counter(range(48))


def test_two_processes_train_on_a_stream_evaluate_on_it_whole_and_resume(server, tmp_path):
    write_shards(tmp_path / "data", [3, 20, 1])
    url, run = f"{server.url}/data/{{0..2}}.tar", tmp_path / "run"
    arguments = flags(url, run, f"--examples --val-data {url} --workers 1")
    spawn(arguments, processes=2)
    assert records(run, "results")[-1]["data/num_samples"] == 24
    shutil.rmtree(run / "model")
    shutil.rmtree(max(Path(run, "checkpoints").iterdir()))
    spawn(arguments)
    assert column(run, "step") == [1, 2, 3, 4, 5, 6] and not any(column(run, "bad_clips"))


def test_a_shard_that_arrives_again_no_longer_counts_as_lost(server, tmp_path):
    write_shards(tmp_path, [12] * 20)
    stream = open_source(f"{server.url}/", training=True)
    drawn(stream, 240)
    for shard in range(6):
        (path := tmp_path / f"{shard}.tar").rename(away := tmp_path / "away")
        (problem,) = (one for one in drawn(stream, 229) if isinstance(one, str))
        assert f"/{shard}.tar" in problem
        away.rename(path)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_run_whose_server_goes_silent_still_saves_on_a_signal(server, tmp_path, workers):
    write_shards(tmp_path / "data", [24])
    run, faults = tmp_path / "run", server.faults
    extra = f"--max-steps 100000 --save-frequency 0 --read-timeout 3000 --workers {workers}"
    with Job(flags(f"{server.url}/data/", run, extra)) as job:
        job.until(lambda: steps_logged(run) >= 2)
        faults["/data/0.tar"] = ["stall"]
        job.until(lambda: not faults["/data/0.tar"])
        # What was read before is used up by then.
        while steps_logged(run) != (time.sleep(1), steps_logged(run))[1]:
            pass
        job.signal(SIGTERM)
        step = json.loads(job.wait().stdout)["stopped_at_step"]
    assert saved_steps(run) == [step] == column(run, "step")[-1:]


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
    stream = open_source(location, training=True)
    assert len(stream) == len(open_source(location)) == 12
    assert sorted(drawn(stream, 12)) == sorted([*range(3), *range(9)])
    assert len(open_source(location, "--literal-reading", training=True)) == (
        3 if form.endswith("/") else 6
    )
    (tmp_path / "b" / "sizes.json").unlink()
    with pytest.raises(InputError, match=r"b/sizes\.json"):
        open_source(location, training=True)
