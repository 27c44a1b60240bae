"""Downloads, tokens, buckets and remote tables, all on servers of our own."""

import gzip
import json
import sys
import time
from email.utils import formatdate
from pathlib import Path
from types import SimpleNamespace

import pytest

from open_clap import InputError
from open_clap.io import remote
from tests.support.ranks import spawn
from tests.support.runs import assert_identical, column, flags, train, unfinish, weights
from tests.support.sounds import write_sounds
from tests.support.sources import contents, items, open_source, write_files, write_shards


def clips(location, *extra, training=False):
    source = open_source(location, *extra, training=training)
    assert not source.omissions.dropped
    return sorted(int(item.annotations.captions[0]) for item in items(source))


both_ways = pytest.mark.parametrize("training", [False, True])


@both_ways
def test_a_folders_query_goes_with_each_request(server, tmp_path, training):
    write_shards(tmp_path / "set", [2, 3])
    server.token = "abc"
    assert clips(f"{server.url}/set/?token=abc", training=training) == [*range(5)]


@both_ways
def test_shards_that_differ_in_their_query_are_different(server, tmp_path, training):
    write_shards(tmp_path, [2, 3])
    assert clips(f"{server.url}/get?shard={{0..1}}.tar", training=training) == [*range(5)]


@pytest.mark.parametrize(("form", "fault"), [("pipe:curl -s {}", "busy"), ("{}", "half")])
def test_a_bad_download_is_never_kept(server, tmp_path, form, fault):
    write_shards(tmp_path, [10])
    location, index = form.format(f"{server.url}/0.tar"), tmp_path / "index"
    server.faults["/0.tar"] = [fault] * 3
    with pytest.raises(InputError, match="not a whole tar file"):
        open_source(location, "--index-folder", index)
    assert not [*index.rglob("*.tar*")]
    server.faults["/0.tar"] = [fault]
    assert clips(location, "--index-folder", index) == [*range(10)]


@both_ways
@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_honoured(server, tmp_path, monkeypatch, training, as_date):
    waits = []
    clock = SimpleNamespace(sleep=lambda seconds: waits.append((seconds, len(server.requests))))
    clock.monotonic = time.monotonic
    monkeypatch.setattr(remote, "time", clock)
    write_shards(tmp_path, [4])
    when = formatdate(time.time() + 3600 / 10, usegmt=True) if as_date else 15
    server.faults["/0.tar"] = [{"Retry-After": when}]
    assert clips(f"{server.url}/0.tar", "--train-num-samples=4", training=training) == [*range(4)]
    ((seconds, requests_before),) = waits
    assert requests_before == 1 and (200 < seconds <= 360 if as_date else seconds == 15)


@both_ways
def test_a_broken_connection_is_resumed_with_a_range(server, tmp_path, training):
    size = (write_shards(tmp_path, [20]) / "0.tar").stat().st_size
    server.faults["/0.tar"] = ["most"] * 100
    assert clips(f"{server.url}/0.tar", training=training) == [*range(20)]
    assert f"bytes={int(0.6 * size)}-" in [wanted for *_, wanted in server.requests]


def test_a_server_without_ranges_is_read_up_to_the_break_again(server, tmp_path):
    write_shards(tmp_path, [20])
    server.ranges, server.faults["/0.tar"] = False, ["cut", "most"]
    assert clips(f"{server.url}/0.tar") == [*range(20)]


def test_a_file_that_changes_between_two_connections_is_refused(server, tmp_path):
    write_shards(tmp_path, [20])
    server.faults["/0.tar"] = ["cut"]
    with remote.RemoteFile(f"{server.url}/0.tar", 60) as file:
        file.read(100)
        write_shards(tmp_path, [21])
        with pytest.raises(remote.RemoteError, match="changed while"):
            file.readall()


def test_a_copy_is_kept_unchanged_or_offline_and_renewed_for_a_change(server, tmp_path):
    write_shards(tmp_path, [3])
    first = open_source(f"{server.url}/0.tar").item(0).audio.file
    written = Path(first).stat().st_mtime_ns
    assert open_source(f"{server.url}/0.tar").item(0).audio.file == first
    assert Path(first).stat().st_mtime_ns == written
    write_shards(tmp_path, [5])
    assert clips(f"{server.url}/0.tar") == [*range(5)]
    write_shards(tmp_path, [6])
    server.faults["/0.tar"] = ["busy"]
    assert clips(f"{server.url}/0.tar") == [*range(6)]
    server.shutdown()
    server.server_close()
    assert clips(f"{server.url}/0.tar") == [*range(6)]


@pytest.mark.parametrize(
    "form",
    [
        "{url}/{{0..1}}.tar?token={}",
        "pipe:curl -sf -H 'Authorization: Bearer {}' {url}/{{0..1}}.tar",
    ],
)
def test_a_token_reaches_no_file_and_may_be_renewed(server, tmp_path, form):
    write_shards(tmp_path / "data", [12, 12])
    run, said = tmp_path / "run", ""
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    for server.token in ("SECRET-one", "SECRET-two"):
        location = form.format(server.token, url=f"{server.url}/data")
        arguments = flags("DATA", run, f"--report-to all --save-every 3 --index-folder {run}-index")
        arguments[arguments.index("DATA")] = location
        result = spawn([*arguments, "--examples", "--val-data", location], env=env)
        said += result.stdout + result.stderr
        written = [path for path in tmp_path.glob("run*/**/*") if path.is_file()]
        assert not [path for path in written if b"SECRET" in path.read_bytes()]
        unfinish(run, keep_step=3)
    assert "Resuming from step 3" in said and "SECRET" not in said
    assert column(run, "step") == [1, 2, 3, 4, 5, 6] and any(run.glob("wandb/*/*.wandb"))
    refused = spawn(["--config", run / "config.yaml"], status=2).stderr
    assert "give it again in full" in refused


def test_a_table_and_its_audio_on_a_web_server(server, tmp_path):
    text = "audio,caption\nclips/a b#1.wav,x\nclips/gone.wav,y\n"
    text += f"{server.url}/other/c.wav?token=abc&path=/x,z\n"
    table = {"set/t.csv.gz": gzip.compress(text.encode())}
    write_files(tmp_path, table | {"set/clips/a b#1.wav": "a", "other/c.wav": "c"})
    server.token, expected = "abc", [("a", ["x"], []), ("c", ["z"], [])]
    source = open_source(f"{server.url}/set/t.csv.gz?token=abc")
    assert (source.name, contents(source), source.omissions.missing) == ("t", expected, 1)
    assert (
        contents(open_source(f"{server.url}/set/t.csv.gz?token=abc::audio-root={tmp_path}/set"))
        == expected
    )
    assert (
        contents(open_source(f"{tmp_path}/set/t.csv.gz::audio-root={server.url}/set/?token=abc"))
        == expected
    )


def test_shards_in_a_bucket(s3, tmp_path):
    s3(write_shards(tmp_path / "listed", [2, 3]), "s3://shards/listed")
    s3(write_shards(tmp_path / "bare", [2, 3], listed=False), "s3://shards/bare")
    for location in ("listed/", "listed/{0..1}.tar", "listed/*.tar", "bare/"):
        assert clips(f"s3://shards/{location}") == [*range(5)]
    assert clips("s3://shards/listed/", training=True) == [*range(5)]
    assert clips("s3://shards/bare/", "--train-num-samples=5", training=True) == [*range(5)]
    for location, message in {"bare/": "--train-num-samples", "none/*.tar": "matches no"}.items():
        with pytest.raises(InputError, match=message):
            open_source(f"s3://shards/{location}", training=True)
    s3(write_shards(tmp_path / "bare", [2, 4], listed=False), "s3://shards/bare")
    assert clips("s3://shards/bare/") == [*range(6)]


def test_a_table_in_a_bucket_trains_like_the_one_on_disk(s3, tmp_path):
    table = write_sounds(tmp_path / "set", clips=12, name="metadata")
    s3(table.parent, "s3://tables/set")
    train(table, tmp_path / "local", "--max-steps 2")
    train("s3://tables/set/", tmp_path / "remote", "--max-steps 2")
    assert_identical(weights(tmp_path / "remote"), weights(tmp_path / "local"))


def test_google_storage_is_read_through_gcsfs(server, tmp_path, monkeypatch):
    """The server answers the two requests of Google's JSON API that reading a file takes."""
    import fsspec.config

    content = (write_shards(tmp_path, [3]) / "0.tar").read_bytes()
    about = {
        "name": "0.tar",
        "bucket": "b",
        "size": len(content),
        "etag": "1",
        "kind": "storage#object",
    }
    api = {"storage/v1/b/b/o/0.tar": json.dumps(about), "download/storage/v1/b/b/o/0.tar": content}
    write_files(tmp_path, api)
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon"})
    assert clips("gs://b/0.tar") == [0, 1, 2]


def test_a_file_on_the_hub(published):
    expected = Path(published("roberta-base"), "config.json").read_bytes()
    assert (
        remote.fetch("hf://FacebookAI/roberta-base/config.json", 60, lambda file: file.readall())
        == expected
    )


def test_a_lacking_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match="pip install gcsfs"):
        open_source("gs://bucket/0.tar")
