import bz2
import gzip
import lzma
import pickle

import numpy as np
import pytest
import webdataset

from open_clap import InputError
from tests.support.runs import snapshot
from tests.support.sources import (
    catalog,
    contents,
    items,
    open_source,
    write_files,
    write_shards,
    write_tar,
)
from training.data.sources.spec import Spec


def captions(source):
    return [int(item.annotations.captions[0]) for item in items(source)]


def test_members_are_paired_in_any_order_and_halves_are_named(tmp_path):
    members = [("x/b.json", {"text": ["bee"], "tag": ["t"]}), ("a.1.flac", "A"), ("lone.txt", "?")]
    members += [("x/b.mp3", "B"), ("x/._b.mp3", ""), ("a.1.txt", "ay"), ("mute.wav", "M")]
    members += [("a.1.flac", "A again"), ("a.1.txt", "the key repeats")]
    source = open_source(write_tar(tmp_path / "0.tar", members))
    assert contents(source) == [
        ("B", ["bee"], ["t"]),
        ("A", ["ay"], []),
        ("A again", ["the key repeats"], []),
    ]
    assert [reason.partition("0.tar: ")[2] for reason in source.omissions.bad] == [
        "lone: has no audio",
        "mute: has no caption or label",
    ]


@pytest.mark.parametrize(
    ("location", "clips"),
    [("", range(9)), ("{1..2}.tar", range(2, 9)), ("[01].tar", range(5)), ("2.tar", range(5, 9))],
)
def test_folders_patterns_and_files(tmp_path, location, clips):
    source = open_source(write_shards(tmp_path / "train", [2, 3, 4]) / location)
    assert captions(source) == list(clips) and not source.omissions.dropped
    assert source.name == ("2" if location == "2.tar" else "train")


def test_shards_are_indexed_once_in_parallel_and_their_folder_is_left_alone(tmp_path):
    data, index = write_shards(tmp_path / "data", [2, 3, 4]), tmp_path / "index"
    before, opener = snapshot(data), catalog("--index-folder", index, workers=2)
    assert captions(opener.open(Spec.parse(str(data)))) == list(range(9))
    written = {path: time for path, time in snapshot(index).items() if path.suffix == ".json"}
    assert len(opener.open(Spec.parse(str(data)))) == 9 and snapshot(data) == before
    assert len(written) == 4 and written.items() <= snapshot(index).items()

    write_tar(data / "1.tar", [("a.wav", "a"), ("a.txt", "77")])
    assert captions(opener.open(Spec.parse(str(data)))) == [0, 1, 77, 5, 6, 7, 8]
    assert len(written.items() & snapshot(index).items()) == 2
    for path in index.rglob("*.arrow"):
        path.write_bytes(b"damaged")
    assert len(opener.open(Spec.parse(str(data)))) == 7


def test_samples_with_one_key_in_two_shards_stay_apart(tmp_path):
    for name in "ab":
        write_tar(tmp_path / f"{name}.tar", [("0.wav", name), ("0.txt", name.upper())])
    assert contents(open_source(tmp_path)) == [("a", ["A"], []), ("b", ["B"], [])]


def test_a_worker_gets_the_indexs_path_and_no_copy_of_its_rows(tmp_path):
    sent = pickle.dumps(open_source(write_shards(tmp_path, [500])))
    assert len(sent) < 1000 and captions(pickle.loads(sent)) == list(range(500))


@pytest.mark.parametrize("extra", [0, 100, 1000, 2560, 2700])
def test_a_cut_off_shard_keeps_its_beginning_and_counts_the_rest(tmp_path, extra):
    shard = write_shards(tmp_path, [10, 2]) / "0.tar"
    # A clip takes 7 blocks.
    shard.write_bytes(shard.read_bytes()[: 4 * 7 * 512 + extra])
    source = open_source(tmp_path)
    assert captions(source) == [0, 1, 2, 3, 10, 11] and source.omissions.lost == 6
    assert "0.tar: is cut off or damaged after 4 of 10 clips" in source.omissions.bad[0]


def test_an_absent_shard_is_counted(tmp_path):
    (write_shards(tmp_path, [2, 3, 4]) / "1.tar").unlink()
    for location in ("", "{0..2}.tar"):
        source = open_source(tmp_path / location)
        assert (len(source), source.omissions.lost) == (6, 3) and "1.tar" in source.omissions.bad[0]


@pytest.mark.parametrize(
    ("selection", "expected"),
    [("none", "aaaa"), ("all", "abba"), ("augment_only", "aaca")],
)
def test_augmented_captions_are_chosen_for_training_alone(tmp_path, selection, expected):
    extras = [{}, {"all": ["b"], "t5": None}, {"all": ["b"], "t5": ["c"]}, {"t5": ["c"]}]
    members = []
    for key, extra in enumerate(extras):
        fields = {"text": ["a"], **{f"text_augment_{name}": extra[name] for name in extra}}
        members += [(f"{key}.flac", "x"), (f"{key}.json", fields)]
    shard = write_tar(tmp_path / "0.tar", members)
    for training in (True, False):
        source = open_source(shard, "--text-augment-selection", selection, training=training)
        found = "".join(texts[0] for _, texts, _ in contents(source))
        assert found == (expected if training else "aaaa")


def test_mistakes_are_named(tmp_path):
    for name, message in {
        "a.tar.gz": "a.tar.gz: is cut off",
        "b.tar": "no usable clip.*b.tar",
    }.items():
        (tmp_path / name).write_text("<html>" * 200)
        with pytest.raises(InputError, match=message):
            open_source(tmp_path / name)
    with pytest.raises(InputError, match="no such file or folder"):
        open_source(tmp_path / "{0..3}.tar")
    with pytest.raises(InputError, match="--index-folder"):
        open_source(tmp_path / "b.tar", "--index-folder", tmp_path / "b.tar" / "index")


def test_a_shard_that_is_replaced_in_a_run_never_gives_other_clips_captions(tmp_path):
    clips = [[(f"{key}.wav", key.upper()), (f"{key}.txt", key)] for key in "ab"]
    source = open_source(shard := write_tar(tmp_path / "0.tar", clips[0] + clips[1]))
    write_tar(tmp_path / "new", clips[1] + clips[0]).replace(shard)
    with pytest.raises(InputError, match="has changed since it was indexed"):
        contents(source)
    assert contents(open_source(shard)) == [("B", ["b"], []), ("A", ["a"], [])]


def test_a_damaged_index_is_built_again(tmp_path):
    shard = write_tar(tmp_path / "0.tar", [("a.wav", "A"), ("a.txt", "a dog barks")])
    open_source(shard, "--index-folder", folder := tmp_path / "index")
    indexes = [path for path in folder.rglob("*.arrow") if b"a dog" in path.read_bytes()]
    for path in indexes:
        path.write_bytes(path.read_bytes().replace(b"a dog", b"a hog"))
    assert indexes
    assert contents(open_source(shard, "--index-folder", folder)) == [("A", ["a dog barks"], [])]


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_shards_are_as_plain_ones(tmp_path, suffix, module):
    plain = write_shards(tmp_path / "plain", [2, 3], listed=False)
    packed = {f"{one.name}.{suffix}": module.compress(one.read_bytes()) for one in plain.iterdir()}
    folder, index = write_files(tmp_path / "packed", packed), tmp_path / "index"
    for location in (folder / f"{{0..1}}.tar.{suffix}", folder):
        source = open_source(location, "--index-folder", index)
        assert source.fingerprint == open_source(plain).fingerprint
        assert [i.audio.content() for i in items(source)] == [
            i.audio.content() for i in items(open_source(plain))
        ]
        next(index.rglob("0.tar")).unlink()


def test_a_compressed_shard_that_is_cut_off_or_damaged_is_named(tmp_path):
    noise = [np.random.RandomState(key).bytes(30000) for key in range(4)]
    members = [
        m for key in range(4) for m in [(f"{key}.wav", noise[key]), (f"{key}.txt", str(key))]
    ]
    whole = gzip.compress(write_tar(tmp_path / "plain", members).read_bytes())
    changed = whole[:9000] + b"?" + whole[9001:]
    source = open_source(write_files(tmp_path / "set", {"0.tgz": whole[:80000], "1.tgz": changed}))
    assert captions(source) == [0, 1]
    assert "0.tgz: is cut off" in source.omissions.bad[0]
    assert "1.tgz is damaged" in source.omissions.bad[1]


def test_an_archive_beside_a_folders_clips_is_no_shard(tmp_path):
    write_files(tmp_path, {"dog/a.wav": "a", "sounds.tar.gz": gzip.compress(b"")})
    assert contents(open_source(tmp_path)) == [("a", [], ["dog"])]


@pytest.mark.parametrize("streamed", [False, True])
def test_webdatasets_conventions(tmp_path, streamed):
    with webdataset.TarWriter(str(tmp_path / "0.tar")) as writer:
        for key, fields in enumerate(
            [
                {"audio.wav": b"A", "caption.txt": "first"},
                {"wav": b"B", "cls": 1},
                {"wav": b"C", "json": {"speaker": 3}, "caption_1.txt": "x", "caption_2.txt": "y"},
                {"speech.flac": b"D", "about.txt": "no", "text.txt": "yes", "label.txt": "0"},
                {"left.wav": b"E", "left.txt": "e", "right.wav": b"F", "right.txt": "f"},
            ]
        ):
            writer.write({"__key__": f"v1.0/{key}", **fields})
    write_files(tmp_path, {"names.csv": "index,name\n0,dog\n1,rain\n"})
    location = f"{'pipe:cat ' * streamed}{tmp_path}/0.tar::train-num-samples=6"
    for names, (zero, one) in {
        "": "01",
        f"::label-names={tmp_path}/names.csv": ("dog", "rain"),
    }.items():
        source = open_source(location + names, training=streamed)
        assert not source.omissions.dropped and sorted(contents(source)) == [
            ("A", ["first"], []),
            ("B", [], [one]),
            ("C", ["x", "y"], []),
            ("D", ["yes"], [zero]),
            ("E", ["e"], []),
            ("F", ["f"], []),
        ]
        assert sorted(item.id for item in items(source)) == [*"0123", "4.left", "4.right"]
