"""Annotations from the field: each is read rightly, or refused with what settles it."""

import io
import json
import logging
import tarfile
from contextlib import nullcontext

import numpy as np
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet

from open_clap import InputError
from open_clap.audio.decode import read_audio
from tests.support.runs import column, flags, train, unfinish
from tests.support.sounds import write_wav
from tests.support.sources import catalog, items, write_files, write_tar
from training.cli.main import call
from training.data.data import Data
from training.data.source import Needs, warn_of_omissions
from training.data.sources.spec import Spec
from training.distributed.world import World
from training.settings.config_file import FORMER_DEFAULTS
from training.settings.flags import parse_settings

RATE = 1000


def wav(seconds, *levels):
    write_wav(file := io.BytesIO(), np.tile(levels or [0.5], (round(seconds * RATE), 1)), RATE)
    return file.getvalue()


TEN, TWO, STEREO = wav(10), wav(2), wav(10, 0.25, -0.5)
AUDIO = {"a.wav": TEN, "b.wav": TEN, "cut.wav": TWO, "two.wav": STEREO}


@pytest.fixture
def read(tmp_path):
    """Open a location among some files, and spell each clip as `name start-end #channel texts`."""

    def read(files, location="t.csv", *given, **needs):
        if isinstance(files, str):
            files = AUDIO | {location.partition("::")[0]: files}
        write_files(tmp_path, files)
        spec = Spec.parse(f"{tmp_path}/{location}")
        read.source = catalog(*given).open(spec, needs=Needs(**{"events": True} | needs))
        return [spelt(item) for item in items(read.source)]

    def spelt(item):
        audio, about = item.audio, item.annotations
        parts = [item.file_name.removeprefix(f"{tmp_path}/").rpartition(".")[0]]
        parts += [f"{audio.start:g}-{audio.end or 0:g}"] * bool(audio.start or audio.end)
        parts += [f"#{audio.channel}"] * (audio.channel is not None)
        events = [f"{one.label}@{one.onset:g}-{one.offset:g}" for one in about.events or ()]
        return " ".join([*parts, *about.captions, *(events or about.labels)])

    return read


# ---- Columns that place a row in its recording.

PLACED = ["a 1-2.5 wren", "a 3-6 thrush"]


@pytest.mark.parametrize(
    ("header", "first", "second"),
    [
        ("Start (s),End (s)", "1.0,2.5", "3.0,6.0"),
        ("start_timestamp,stop_timestamp", "00:00:01.000,00:00:02.500", "00:00:03,00:00:06"),
        ("start_time,end_time", "1,2.5", "3,6"),
        ("start,stop", "1,2.5", "3,6"),
        ("begin,end", "1,2.5", "3,6"),
        ("StartTime,Duration", "1,1.5", "3,3"),
        ("start_ms,end_ms", "1000,2500", "3000,6000"),
        ("t_min,t_max", "1 s,2.5 s", "3s,6s"),
        ("From,To", "0:01,0:02.5", "0:03,0:06"),
        ("onset,offset", "1,2.5", "3,6"),
    ],
)
def test_times_under_their_usual_names(read, header, first, second):
    assert read(f"{header},caption,File\n{first},wren,a.wav\n{second},thrush,a.wav") == PLACED


def test_birdnet_and_epic_sounds_need_only_the_labels_flag(read):
    rows = "1.0,2.5,T. t.,wren,0.8,a.wav\n3.0,6.0,T. p.,thrush,0.4,a.wav"
    header = "Start (s),End (s),Scientific name,Common name,Confidence,File"
    assert read(f"{header}\n{rows}", "t.csv", "--label-column", "Common name") == PLACED
    header = "annotation_id,video_id,start_timestamp,stop_timestamp,start_sample,stop_sample,class"
    rows = "a_0,a,00:00:01.000,00:00:02.500,24000,60000,wren\n"
    rows += "a_1,a,00:00:03.000,00:00:06.000,72000,144000,thrush"
    assert read(f"{header}\n{rows}") == PLACED


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("start_time,end_time", "30,32"),
        ("start_time,end_time", "0.5,2.5"),
        ("start_time,end_time", "0,2"),
        ("start_time,end_time", "2024-05-01 05:00:00,2024-05-01 05:00:02"),
        ("start,end", "130,132"),
        ("start_sample,end_sample", "3000,5000"),
        ("start_time,views", "30,7"),
        ("from,to", "Paris,Rome"),
        ("duration,channel", "1,1"),
    ],
)
def test_times_of_what_a_file_was_cut_from_leave_it_whole(read, header, cells):
    assert read(f"audio,caption,{header}\ncut.wav,x,{cells}") == ["cut x"]


@pytest.mark.parametrize(
    ("header", "first", "second", "message"),
    [
        ("von,bis", "1,2", "3,6", "differ in 'von' .'1' and '3'.*--start-column"),
        ("sekunde,ort", "1.5,x", "3,x", "differ in 'sekunde'"),
        ("start_sample,end_sample", "0,2000", "3000,6000", "'start_sample' and 'end_sample'"),
        ("t0,t1", "0,1", "1,2", "'t0' and 't1'"),
        ("label_start,label_end", "2,3", "5,6", "'label_start' and 'label_end'"),
        ("at,ort", "3,x", "6,x", "differ in 'at'"),
        ("when,ort", "0:01-0:02,x", "0:03-0:06,x", "differ in 'when'"),
        ("start_time,end_time", "1000,2500", "3000,6000", "column 'start_time'.*_ms"),
        ("start_time,ort", "1,x", "3,x", "column 'start_time'.*--end-column"),
    ],
)
def test_rows_that_differ_in_what_nothing_read_are_refused(read, header, first, second, message):
    text = f"audio,label,{header}\na.wav,wren,{first}\na.wav,thrush,{second}"
    with pytest.raises(InputError, match=message):
        read(text)
    assert read(text, "t.csv", "--start-column=") == ["a wren thrush"]
    assert read(text, "t.csv", "--literal-reading") == ["a wren thrush"]


def test_columns_of_samples_are_read_on_request(read):
    text = "audio,label,start_sample,end_sample\na.wav,wren,1000,2500\na.wav,thrush,3000,6000"
    assert read(text, "t.csv::start-column=start_sample::end-column=end_sample") == PLACED


def test_starts_beside_a_column_that_may_hold_their_ends(read):
    text = "audio,label,start,fin\na.wav,wren,1,2.5\na.wav,thrush,3,6"
    with pytest.raises(InputError, match=r"column 'fin' may hold.*--end-column"):
        read(text)
    assert read(text, "t.csv", "--end-column=fin") == PLACED


@pytest.mark.parametrize(
    ("header", "first", "second", "message"),
    [
        ("start,len", "0,2", "3,1.5", "column 'len' may hold"),
        ("start,end", "0,2000", "3000,5000", "column 'start'.*_ms"),
    ],
)
def test_plain_starts_can_be_in_doubt_too(read, header, first, second, message):
    with pytest.raises(InputError, match=message):
        read(f"audio,label,{header}\na.wav,wren,{first}\na.wav,thrush,{second}")


def test_what_tells_annotators_apart_does_not_part_a_clip(read):
    header = "audio,caption,audiocap_id,who,take,score,lead_time,said_at"
    rows = "a.wav,x,91139,ann,1,0.3,12.5,2024-05-01\na.wav,y,58146,bo,2,0.7,31,2024-05-02"
    assert read(f"{header}\n{rows}") == ["a x y"]


def test_a_nemo_duration_with_no_offset_cuts_only_a_longer_file(read):
    def manifest(*rows):
        rows = ({"audio_filepath": name, "duration": time, "text": "x"} for name, time in rows)
        return "\n".join(map(json.dumps, rows))

    assert read(manifest(("a.wav", 2), ("b.wav", 9.96)), "m.jsonl") == ["a 0-2 x", "b x"]
    late = read(manifest(*[("b.wav", 10)] * 1500, ("a.wav", 9)), "m.jsonl")
    assert late[1:] == ["a 0-9 x"]


def test_kaldis_and_lhotses_channels_are_clips_of_their_own_also_once_packed(read, tmp_path):
    files = {"wav.scp": "r two.wav\nm a.wav", "text": "u left\nv right\nw mono"}
    files |= AUDIO | {"segments": "u r 1 2 0\nv r 1 2 1\nw m 1 2 0"}
    assert read(files, "") == ["two 1-2 #0 left", "two 1-2 #1 right", "a 1-2 mono"]
    call("pack", [str(tmp_path), f"--output={tmp_path}/out", "--workers=0"], "open-clap pack")
    assert len(read({}, "out")) == 3
    heard = [read_audio(item.audio, RATE) for item in items(read.source)]
    np.testing.assert_allclose(heard, np.repeat([[0.25], [-0.5], [0.5]], RATE, 1), atol=1e-4)

    recording = {"sources": [{"channels": [4, 5], "source": "two.wav"}]}
    cuts = (
        {"start": 1, "duration": 1, "channel": channel, "recording": recording}
        | {"supervisions": [{"text": "x"}]}
        for channel in (5, [4, 5])
    )
    assert read("\n".join(map(json.dumps, cuts)), "c.jsonl") == ["two 1-2 #1 x", "two 1-2 x"]


@pytest.mark.parametrize("cells", [("0", "1"), ("1", "2"), ("L", "R")])
def test_a_column_of_channels(read, cells):
    text = "audio,caption,{}\ntwo.wav,x,{}\ntwo.wav,y,{}"
    assert read(text.format("Channel", *cells)) == ["two #0 x", "two #1 y"]
    with pytest.raises(InputError, match="--channel-column 'mic'"):
        read(text.format("mic", *cells))
    assert read(text.format("mic", *cells), "t.csv::channel-column=mic") == ["two #0 x", "two #1 y"]


def test_a_channel_that_may_count_from_0_or_1_or_be_a_count(read):
    with pytest.raises(InputError, match="from 0 or from 1"):
        read("audio,caption,channel\ntwo.wav,x,1")
    assert read("audio,caption,channel\ntwo.wav,x,2\na.wav,y,1") == ["two x", "a y"]


# ---- Cells that encode labels.


@pytest.mark.parametrize(("no", "yes"), [("0", "1"), ("0.0", "1.0"), ("FALSE", "True"), ("", "x")])
def test_a_column_for_each_class(read, no, yes):
    rows = ["0,3,1,0", "3,6,1,1", "6,9,0,0"]
    rows = [row[:4] + ",".join(yes if one == "1" else no for one in row[4::2]) for row in rows]
    text = "file,start_time,end_time,Wren,thrush\n" + "".join(f"a.wav,{row}\n" for row in rows)
    found = read(text, "t.csv", "--label-column", "Wren", "thrush")
    assert found == ["a 0-3 Wren", "a 3-6 Wren thrush"] and not read.source.omissions.dropped


def test_one_column_of_flags_is_a_class_unless_its_name_says_nothing(read):
    text = "audio,wren,label\na.wav,1,1\nb.wav,0,0"
    assert read(text, "t.csv", "--label-column=wren") == ["a wren"]
    with pytest.raises(InputError, match=r"in 'label' are ids, flags or numbers.*--label-names"):
        read(text)
    assert read(text, words=False) == ["a 1", "b 0"]


REGIONS = [
    {"start": 0.1, "end": 0.3, "channel": 0, "labels": ["dog"]},
    {"start": 1, "end": 2, "channel": 0, "labels": ["rain", "wind"]},
]
TASK = {
    "data": {"audio": "/data/local-files/?d=a.wav"},
    "annotations": [{"result": [{"from_name": "label", "value": one} for one in REGIONS]}],
}


def quoted(cell):
    return '"' + cell.replace('"', '""') + '"'


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv", f"audio,label\n/data/upload/3/0a1b2c3d-a.wav,{quoted(json.dumps(REGIONS))}"),
        ("t.csv", f"audio,labels\na.wav,{quoted(str(REGIONS))}"),
        ("t.json", json.dumps([{"audio": "a.wav", "label": REGIONS}])),
        ("t.json", json.dumps([TASK])),
    ],
)
def test_label_studios_regions(read, name, text):
    assert read(text, name) == ["a dog@0.1-0.3 rain@1-2 wind@1-2"]
    assert read(text, name, events=False) == ["a dog rain wind"]


@pytest.mark.parametrize(
    ("cells", "names"),
    [
        (
            ("/m/0aaa,/m/0bbb", "/m/0bbb"),
            {"class_labels_indices.csv": "index,mid,display_name\n0,/m/0aaa,dog\n1,/m/0bbb,rain"},
        ),
        (("0,1", "1"), {"classes.csv": "class_id,class_name\n0,dog\n1,rain"}),
        (([1, 1], [0, 1]), {"label_map.json": '{"dog": 0, "rain": 1}'}),
        (("[1. 1. 0.]", "[0. 1. 0.]"), {"id2label.json": '{"0": "dog", "1": "rain"}'}),
    ],
)
def test_ids_need_their_names_which_may_lie_beside_them(read, cells, names):
    rows = [{"wav": f"{name}.wav", "labels": cell} for name, cell in zip("ab", cells, strict=True)]
    with pytest.raises(InputError, match="--label-names"):
        read(json.dumps({"data": rows}), "t.json")
    assert read(names, "t.json") == ["a dog rain", "b rain"]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (("3", "7"), "--label-column 'label' takes them for words"),
        (("0.25", "1e-05"), "ids, flags or numbers"),
        (('{"dog": 1}', '{"rain": 0.5}'), "are JSON"),
        (("dog;rain", "dog", "rain"), "--label-separator ';'"),
    ],
)
def test_labels_that_are_not_words_are_refused(read, cells, message):
    with pytest.raises(InputError, match=message):
        read("audio,label\n" + "".join(f"a.wav,{quoted(cell)}\n" for cell in cells))


def test_numbers_are_words_on_request(read):
    assert read("audio,label\na.wav,3\nb.wav,7", "t.csv", "--label-column=label") == ["a 3", "b 7"]


@pytest.mark.parametrize(
    ("name", "yes", "no"),
    [("present", "PRESENT", "NOT_PRESENT"), ("Status", "present", "absent"), ("absent", "0", "1")],
)
def test_only_what_is_present_is_a_label(read, name, yes, no):
    rows = f"a\t0\t1\tdog\t{yes}\na\t1\t2\train\t{no}\nb\t0\t1\train\t{no}"
    text = f"segment_id\tstart_time_seconds\tend_time_seconds\tlabel\t{name}\n{rows}"
    assert read(text, "t.tsv") == ["a dog@0-1"]
    assert read(text, "t.tsv", events=False) == ["a dog"]


def test_flags_that_differ_among_a_clips_labels_must_be_selected_by(read):
    text = "audio,label,vorhanden\na.wav,dog,1\na.wav,rain,0"
    with pytest.raises(InputError, match="::where=vorhanden=1"):
        read(text)
    assert read(text, "t.csv::where=vorhanden=1") == ["a dog"]
    assert read(text, "t.csv::where=vorhanden=0,1") == ["a dog rain"]


def test_a_list_of_rows_in_python_is_read_like_a_table(tmp_path):
    path = str(write_files(tmp_path, AUDIO) / "a.wav")

    def opened(start, end):
        rows = [{"audio": path, "caption": "x", start: n, end: n + 1} for n in (1, 3)]
        (found := catalog()).datasets["python:rows"] = rows
        return found.open(Spec.parse("python:rows"))

    assert [item.audio.part for item in items(opened("start_time", "end_time"))] == [(1, 2), (3, 4)]
    with pytest.raises(InputError, match="differ in 'von'"):
        opened("von", "bis")


# ---- Annotations below a folder's top.

URBAN = {"audio/fold1/1-3.wav": TWO, "audio/fold2/2-8.wav": TWO, "README.txt": "1-3.wav is by me"}
URBAN_TABLE = "slice_file_name,start,end,fold,classID,class\n"
URBAN_TABLE += "1-3.wav,58,60,1,3,dog\n2-8.wav,1,3,2,8,siren"
PARTS = {f"part{n}/a.wav": TEN for n in (1, 2)}
SITES = {f"{site}/a.wav": TEN for site in ("north", "south")}
SITES_READ = ["north/a wren@1-2.5", "south/a thrush@3-6"]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            PARTS | {f"part{n}/metadata.csv": f"file_name,text\na.wav,x{n}" for n in (1, 2)},
            ["part1/a x1", "part2/a x2"],
        ),
        (
            URBAN | {"metadata/UrbanSound8K.csv": URBAN_TABLE},
            ["audio/fold1/1-3 dog", "audio/fold2/2-8 siren"],
        ),
        (SITES | {"north/a.txt": "1\t2.5\twren", "south/a.txt": "3\t6\tthrush"}, SITES_READ),
        (SITES | {"north/a.txt": "1.0 2.5 wren", "south/a.txt": "3.0  6.0  thrush"}, SITES_READ),
        (SITES | {"z/north/a.txt": "1\t2.5\twren", "z/south/a.txt": "3\t6\tthrush"}, SITES_READ),
        (
            {"fold1/dog/a.wav": TWO, "fold2/rain/a.wav": TWO},
            ["fold1/dog/a dog", "fold2/rain/a rain"],
        ),
        # Other files that agree with the subfolders, or say nothing of the sounds.
        (
            {"dog/a.wav": TWO, "rain/b.wav": TWO, "features.csv": "file,label\nb.wav,rain"}
            | {"list.txt": "dog/a.wav", "LICENSES.csv": "a.wav,CC0", "dog/a.png": b"\x89PNG\0"},
            ["dog/a dog", "rain/b rain"],
        ),
        (
            {"a.wav": TWO, "a.txt": "2 3 dogs", "b.wav": TWO, "b.txt": "rain"},
            ["a 2 3 dogs", "b rain"],
        ),
    ],
)
def test_a_folder_is_read_by_its_annotations_at_any_depth(read, files, expected):
    assert read(files, "") == expected


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (URBAN, "fold2 is no label"),
        (SITES | {"meta/birds.csv": "audio,label\nnorth/a.wav,wren"}, r"birds\.csv seems to"),
        (SITES | {"meta/birds.csv": "datei;art\nnorth/a.wav;wren"}, r"birds\.csv seems to"),
        (SITES | {"captions.json": '{"a.wav": "a wren"}'}, r"captions\.json seems to"),
        (SITES | {"north/a.TextGrid": "xmin = 0"}, r"a\.TextGrid seems to"),
        (URBAN | {"test.csv": "fname,label\n1-3,dog"}, r"2-8\.wav is in no test\.csv"),
        (SITES | {"captions/a.txt": "a wren"}, r"a\.txt seems to"),
        (PARTS | {"part1/metadata.csv": "file_name,text\na.wav,x"}, r"part2/a\.wav is in no meta"),
        (SITES | {"north/a.txt": "1.0,2.5,wren", "south/a.txt": "3.0,6.0,owl"}, "have times"),
        (SITES | {"north/a.txt": "a wren", "south/a.txt": "from\tto\n3\t6"}, "have times"),
    ],
)
def test_annotations_that_nothing_would_read_are_refused(read, files, message):
    with pytest.raises(InputError, match=message):
        read(files, "")
    assert len({clip.split()[1] for clip in read({}, "", "--label-column=folder")}) == 2


# ---- Raven's tables.

RAVEN = "Selection\tView\tChannel\tBegin Time (s)\tEnd Time (s)"


@pytest.mark.parametrize("given", [[], ["--label-column=Species"]])
@pytest.mark.parametrize("note", ["", "faint"])
def test_ravens_label_is_in_the_column_that_is_filled(read, caplog, given, note):
    rows = f"1\tS\t1\t1\t2\twren\t{note}\n2\tS\t1\t3\t4\towl\t"
    text = f"{RAVEN}\tSpecies\tAnnotation\n{rows}"
    assert read(text, "a.Table.1.selections.txt", *given) == ["a wren@1-2 owl@3-4"]
    assert read(text, "a.Table.1.selections.txt", *given, events=False) == ["a wren owl"]
    assert not caplog.records


@pytest.mark.parametrize("there", ["{}", "D:\\survey"])
def test_raven_over_recorders_whose_files_are_named_alike(read, tmp_path, there):
    there = there.format(tmp_path)
    rows = [
        f"1\tS\t1\t1\t2.5\t{there}/north/a.wav\ta.wav\t1\twren",
        f"2\tS\t1\t13\t16\t{there}/south/a.wav\ta.wav\t3\tthrush",
    ]
    files = {
        "t.txt": "\n".join([f"{RAVEN}\tBegin Path\tBegin File\tFile Offset (s)\tSpecies", *rows])
    }
    assert read(SITES | files, "t.txt") == SITES_READ
    assert read({}, "t.txt", f"--audio-root={tmp_path}/south") == SITES_READ[1:]


# ---- Audio that was left out.


def test_any_file_that_decodes_is_a_clip_unless_it_is_a_copy(read):
    files = {f"dog/{name}": TWO for name in ("a.wav", "a.mov", "a.wav.bak", "b.bwf", "c.rec")}
    files |= {"dog/d.pk": bytes(range(256))}
    assert read(files, "") == ["dog/a dog", "dog/b dog", "dog/c dog"]


@pytest.mark.parametrize("kind", [tarfile.LNKTYPE, tarfile.SYMTYPE])
def test_a_link_in_a_tar_is_a_clip(read, tmp_path, kind):
    members = [("0.wav", TWO), ("0.txt", "x"), ("2.txt", "y")]
    with tarfile.open(write_tar(tmp_path / "0.tar", members), "a") as archive:
        for name, target in {"1.wav": "0.wav", "1.txt": "0.txt", "2.wav": "0.wav"}.items():
            link = tarfile.TarInfo(name)
            link.type, link.linkname = kind, target
            archive.addfile(link)
    assert read({}, "0.tar") == ["0 x", "2 y", "1 x"]
    assert [item.audio.content() for item in items(read.source)] == [TWO] * 3


# ---- Splits, and absent files.


def captioned(*folders):
    return {
        f"{one}/a{end}": text for one in folders for end, text in {".wav": TWO, ".txt": "x"}.items()
    }


@pytest.mark.parametrize(
    "folders",
    [
        ("train", "test"),
        ("Train", "Test", "extra"),
        ("audio/train", "audio/valid"),
        ("dog/train", "dog/test", "rain/train"),
        ("train-clean-100", "dev-clean"),
    ],
)
def test_a_folder_of_several_splits_is_refused_unless_one_is_selected(read, folders):
    with pytest.raises(InputError, match=r"holds splits.*::where=split=train"):
        read(captioned(*folders), "")
    chosen = [clip.partition("/a ")[0] for clip in read({}, "::where=split=train")]
    assert chosen == [one for one in folders if "train" in one.lower()]
    assert len(read({}, "", texts=False)) == len(read({}, "", everything=True)) == len(folders)


def test_classes_may_be_named_like_splits(read):
    assert (
        len(read({f"{name}/a.wav": TWO for name in ("train", "train_horn", "test_tone")}, "")) == 3
    )


@pytest.mark.parametrize("suffix", ["tar", "parquet"])
def test_files_of_several_splits_are_refused_unless_spelt_out(read, tmp_path, suffix):
    for split in ("train", "test"):
        path = tmp_path / f"{split}-00000-of-00001.{suffix}"
        if suffix == "tar":
            write_tar(path, [("0.wav", TWO), ("0.txt", split)])
        else:
            cells = {"audio": [{"bytes": wav(len(split)), "path": "0.wav"}], "text": [split]}
            parquet.write_table(pa.table(cells), path)
    for location in ("", f"*.{suffix}"):
        with pytest.raises(InputError, match=rf"holds splits.*/train-\*\.{suffix}'"):
            read({}, location)
    assert read({}, f"train-*.{suffix}") == ["0 train"]
    assert read({}, f"{{train,test}}-*.{suffix}") == ["0 train", "0 test"]


def test_a_folders_table_over_several_splits_is_refused(read):
    files = {"train/a.wav": TWO, "test/a.wav": TWO}
    files["metadata.csv"] = "file_name,text\ntrain/a.wav,x\ntest/a.wav,y"
    with pytest.raises(InputError, match=r"holds splits.*give the table"):
        read(files, "")
    assert len(read({}, "metadata.csv")) == 2


def holed(present, absent, name="gone{}.wav", header="audio"):
    names = [*(f"{n}.wav" for n in range(present)), *map(name.format, range(absent))]
    table = f"{header},caption\n" + "".join(f"{one},x\n" for one in names)
    return dict.fromkeys(names[:present], TWO) | {"t.csv": table}


def test_the_limit_on_bad_clips_holds_for_absent_files(read, tmp_path):
    with pytest.raises(InputError, match=r"9 of the 20 rows of t have no file.*--allow-missing"):
        read(holed(11, 9))
    with pytest.raises(InputError, match="9 of the 20 rows"):
        call("pack", [f"{tmp_path}/t.csv", f"--output={tmp_path}/out"], "open-clap pack")
    for flag in ("--allow-missing", "--max-bad-fraction=0.5", "--literal-reading"):
        assert len(read({}, "t.csv", flag)) == 11
    assert len(read(holed(4, 2))) == 4 and len(read(holed(30, 3))) == 30
    assert len(read(holed(11, 9, header="youtube_id"))) == 11
    assert len(read(holed(11, 9, "Yabcdefghij{}_30.000_40.000.wav"))) == 11


# ---- Showing how a source was read.


def test_check_and_a_runs_first_lines_show_the_reading(read, tmp_path, capsys, caplog):
    rows = ["a.wav,0,1,dog,me", "a.wav,1,2,dog,me", "a.wav,2,3,DOG.,me", "b.wav,3,4,sea_waves,you"]
    read("\n".join(["File,Start (s),End (s),class,who", *rows]))
    figures = call("check", [f"{tmp_path}/t.csv", "--workers=0"], "open-clap check")
    columns = {"file": "audio", "start (s)": "start", "end (s)": "end", "class": "labels"}
    assert (figures["columns"], figures["unused_columns"]) == (columns, ["who"])
    assert figures["commonest_labels"] == {"dog": 2, "DOG.": 1, "sea_waves": 1}
    assert figures["similar_labels"] == [["DOG.", "dog"]]
    shown = capsys.readouterr().err
    assert "b.wav from 3 s to 4 s\n    'This is a sound of sea waves.'" in shown
    with caplog.at_level(logging.INFO, "training"):
        warn_of_omissions(read.source)
    for words in ("start from 'start (s)'", "not used: 'who'", "classes: 'DOG.' and 'dog'"):
        assert words in shown and words in caplog.text


# ---- Training.


def tones(folder, splits):
    rows = [f"{n}.wav,tone {n},{split},{n % 2}" for n, split in enumerate(splits)]
    write_files(folder, {f"{n}.wav": wav(0.5, n / 50) for n in range(len(splits))})
    return write_files(folder, {"t.csv": "\n".join(["audio,caption,set,fold", *rows])}) / "t.csv"


@pytest.mark.parametrize(
    ("selection", "clips"),
    [
        ("", None),
        ("--train-where fold=0", None),
        ("--train-where set=train", 4),
        ("--train-where set=train,test", 6),
        ("--train-where fold=0 --val-where fold=1", 3),
        ("--exclude {}::where=set=test", 4),
    ],
)
def test_held_out_rows_are_trained_on_only_if_they_are_chosen(tmp_path, selection, clips):
    table = tones(tmp_path, ["Train"] * 4 + ["Test"] * 2)
    given = flags(table, tmp_path / "run", f"--global-batch-size 2 {selection.format(table)}")
    with nullcontext() if clips else pytest.raises(InputError, match="--train-where set=train"):
        assert (
            len(Data(parse_settings(given), World(device=torch.device("cpu"))).sources[0]) == clips
        )


def test_a_run_that_began_on_what_is_now_refused_goes_on_by_the_same_command(tmp_path):
    table, run = tones(tmp_path, ["train", "test"] * 10), tmp_path / "run"
    for clip in range(6):
        (tmp_path / f"{clip}.wav").unlink()
    extra = "--max-steps 2 --save-every 1"
    train(table, run, f"{extra} --literal-reading")
    losses, record = column(run, "loss"), json.loads((run / "run.json").read_text())
    record["settings"] = {k: v for k, v in record["settings"].items() if k not in FORMER_DEFAULTS}
    (run / "run.json").write_text(json.dumps(record))
    unfinish(run, keep_step=1)
    train(table, run, extra)
    assert column(run, "loss") == losses and "Resuming" in (run / "out.log").read_text()
    with pytest.raises(InputError, match="6 of the 20 rows"):
        train(table, tmp_path / "new", extra)


def test_a_scored_table_keeps_its_channels_and_splits(read, tmp_path, model_folder):
    read("audio,caption,channel\ntwo.wav,x,R")
    write_files(tmp_path / "set", captioned("train", "test"))
    for name in ("t.csv", "set"):
        output = f"--output={tmp_path}/scored-{name[0]}.csv"
        call("score", [f"{tmp_path}/{name}", f"--pretrained={model_folder}", output], "open-clap")
    assert read({}, "scored-t.csv") == ["two #1 x"]
    assert read({}, "scored-s.csv::where=split=test") == ["set/test/a x"]
