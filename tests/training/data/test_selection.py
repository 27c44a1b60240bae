import json

import pytest

from tests.support.sources import catalog, items, open_source, write_files, write_shards
from training.data.sources.selection import Exclusions
from training.data.sources.spec import Spec


def left(source, *excluded):
    kept = Exclusions.read([*map(str, excluded)], catalog()).apply(open_source(source))
    return [item.annotations.captions[0] for item in items(kept)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("ids.txt", "\ufeffYaa\r\n\r\nclips/ b.flac\r\n"),
        ("blacklist.json", '{"AudioSet": ["Yaa.wav"], "FreeSound": ["b", 7]}'),
        ("test.csv", "audiocap_id,youtube_id,start_time,caption\n1,aa,30,x\n2,b,0,x\n"),
    ],
)
def test_ids_are_excluded_with_no_need_of_their_audio(tmp_path, name, text):
    write_files(tmp_path, ["Yaa.wav", " b.wav", "c.wav"])
    write_files(
        tmp_path, {"t.csv": "audio,caption\nYaa.wav,1\n b.wav,2\nc.wav,3", f"x/{name}": text}
    )
    assert left(tmp_path / "t.csv", tmp_path / "x" / name) == ["3"]


def test_a_test_set_excludes_its_audio_and_not_just_its_names(tmp_path):
    files = {
        "train/1.wav": "same",
        "test/1.wav": "same",
        "train/2.wav": "this",
        "test/2.wav": "that",
    }
    header = "audio,caption,start,end\n"
    files["train.csv"] = header + "train/1.wav,1\ntrain/2.wav,2\nl.wav,3,0,5\nl.wav,4,5,9"
    files["test.csv"] = header + "test/1.wav,x\ntest/2.wav,x\nl.wav,x,4,5"
    write_files(tmp_path, files | {"l.wav": "long"})
    assert left(tmp_path / "train.csv", tmp_path / "test.csv") == ["2", "4"]


def test_a_stream_skips_what_is_excluded(tmp_path):
    write_files(write_shards(tmp_path, [5]), {"ids.txt": "1\n3"})
    stream = open_source(f"pipe:cat {tmp_path}/0.tar", training=True)
    Exclusions.read([str(tmp_path / "ids.txt")], catalog()).apply(stream)
    assert {item.id for item in items(stream)} == {"0", "2", "4"}


def test_a_proportion_keeps_whole_shards_that_the_seed_chooses(tmp_path):
    whole = open_source(write_shards(tmp_path, [4] * 10))
    choices = [{item.audio.file for item in items(whole.share(0.3, seed))} for seed in (0, 0, 1)]
    assert len(whole.share(0.3, 0)) == 12 and len(choices[0]) == 3
    assert choices[0] == choices[1] != choices[2]
    stream = open_source(f"pipe:cat {tmp_path}/{{0..9}}.tar", training=True).share(0.3, 0)
    assert len(stream) == len({item.annotations.captions[0] for item in items(stream)}) == 12


def test_a_number_is_excluded_only_from_the_part_that_lists_it(tmp_path):
    table = json.dumps({"data": [{"id": one, "caption": one} for one in ("101", "102", "Ya")]})
    for part in ("FreeSound", "SoundBible", "mine"):
        write_files(tmp_path / part, {"t.json": table, "101.wav": "", "102.wav": "", "Ya.wav": ""})
    write_files(tmp_path, {"list.json": '{"AudioSet": ["Ya.wav"], "FreeSound": ["101"]}'})
    exclusions = Exclusions.read([str(tmp_path / "list.json")], catalog())
    specs = [
        Spec.parse(f"{tmp_path}/{part}/t.json") for part in ("FreeSound", "SoundBible", "mine")
    ]

    def kept(spec, others=()):
        return [item.id for item in items(exclusions.apply(open_source(spec), spec, others))]

    assert [kept(spec, specs) for spec in specs] == [["102"], ["101", "102"], ["101", "102"]]
    # Alone, a source of no known part may be all of them packed together.
    assert [*map(kept, specs)] == [["102"], ["101", "102"], ["102"]]
