"""Manifests, workbooks and saved data sets, and the ways in which people's tables go wrong."""

import bz2
import datetime
import gzip
import json
import lzma

import datasets
import numpy as np
import openpyxl
import pyarrow as pa
import pytest
from pyarrow import feather

from open_clap import InputError
from open_clap.audio.decode import read_audio
from tests.support.evaluations import run
from tests.support.sounds import write_sounds
from tests.support.sources import contents, items, open_source, write_files
from training.data.sources.formats import compressed


@pytest.fixture
def read(tmp_path):
    write_files(tmp_path, {f"{name}.wav": name for name in "abc"})
    return lambda name, text, *flags: open_source(
        write_files(tmp_path, {name: text}) / name, *flags
    )


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def stretches(source):
    return [
        (
            item.audio.content().decode(),
            item.audio.start,
            item.audio.end,
            *item.annotations.captions,
        )
        for item in items(source)
    ]


def test_a_nemo_manifest(read):
    rows = [
        {"audio_filepath": "a.wav", "offset": 3 * n, "duration": 3.0, "text": f"{n}"}
        for n in range(3)
    ]
    whole = {"audio_filepath": "b.wav", "duration": 1.5, "text": "whole"}
    expected = [("a", 0, 3, "0"), ("a", 3, 6, "1"), ("a", 6, 9, "2"), ("b", 0, None, "whole")]
    assert stretches(read("manifests/m.json", lines(*rows, whole))) == expected
    late = read("late.jsonl", lines(*[whole] * 1500, *rows))
    assert [found[:3] for found in stretches(late)[1:]] == [one[:3] for one in expected[:3]]


def test_a_start_with_a_duration_and_columns_that_only_look_like_times(read):
    assert stretches(read("t.csv", "audio,start,duration,text\na.wav,0.1,0.2,x")) == [
        ("a", 0.1, 0.3, "x")
    ]
    text = "audio,onset,offset,duration,text\na.wav,1,2,9,x"
    with pytest.raises(InputError, match=r"has the column 'onset'.*--start-column ''"):
        read("t.csv", text)
    assert stretches(read("t.csv", text, "--start-column=")) == [("a", 0, None, "x")]
    named = read("t.csv", text, "--start-column=onset", "--end-column=offset")
    assert stretches(named) == [("a", 1, 2, "x")]


def cut(start, duration, *supervisions, source="a.wav", **recording):
    sources = [{"type": "file", "channels": [0], "source": source}]
    return {
        **{"id": f"cut-{start}", "start": start, "duration": duration, "channel": 0},
        "supervisions": [
            {"id": text, "start": first, "duration": length, "text": text, "speaker": "me"}
            for first, length, text in supervisions
        ],
        "recording": {"id": "r", "sources": sources, "sampling_rate": 16000, **recording},
        "type": "MonoCut",
    }


def test_lhotse_cuts(read):
    cuts = [cut(0.5, 1.5, (0, 1.5, "one")), cut(3, 4, (-0.5, 1.5, "two"), (2, 9, "three"))]
    cuts += [
        cut(0, 1, (0, 1, "x"), transforms=[{"name": "Speed"}]),
        {"tracks": [], "type": "MixedCut"},
    ]
    source = read("cuts.jsonl.gz", gzip.compress(lines(*cuts).encode()), "--train-where=speaker=me")
    assert stretches(source) == [("a", 0.5, 2, "one"), ("a", 3, 4, "two"), ("a", 5, 7, "three")]
    assert source.name == "cuts" and [item.id for item in items(source)] == [
        "cut-0.5",
        "two",
        "three",
    ]
    assert "line 3: has transforms" in source.omissions.bad[0]
    assert "line 4: is a MixedCut" in source.omissions.bad[1]


def test_a_kaldi_folder(tmp_path):
    files = {
        "wav.scp": f"rec1 audio/a b.wav\nrec2\t{tmp_path}/b.wav\r\nrec3 x.ark:12\n",
        "segments": "utt1 rec1 0.50 2.00\nutt2 rec2 2 -1\nutt3 rec3 0 1\nutt4 rec9 0 1\n",
        "text": 'utt2 it\'s  "rain"\nutt1 a dog\nutt3 x\nutt4 x\n',
        "utt2spk": "utt1 s1\nutt2 s2\n",
    }
    folder = write_files(tmp_path / "data" / "train", files)
    write_files(tmp_path, {"audio/a b.wav": "a", "b.wav": "b"})
    source = open_source(folder)
    assert stretches(source) == [("a", 0.5, 2, "a dog"), ("b", 2, None, 'it\'s  "rain"')]
    assert (
        "Kaldi archive" in source.omissions.bad[0] and "rec9 is not in" in source.omissions.bad[1]
    )
    assert contents(open_source(f"{folder}::where=spk=s1::label-column=spk")) == [
        ("a", ["a dog"], ["s1"])
    ]
    write_files(folder, {"segments": "utt1 rec1 1 2\n"})
    assert stretches(open_source(folder)) == [("a", 1, 2, "a dog")]


def test_a_command_in_a_manifest_is_run_only_on_request_and_once(tmp_path):
    files = {"wav.scp": f"r echo ran >>{tmp_path}/marker; printf audio |\n", "text": "u x\nv y\n"}
    write_files(tmp_path, files | {"segments": "u r 0 1\nv r 1 2\n"})
    with pytest.raises(InputError, match="--run-commands"):
        open_source(tmp_path)
    assert not (tmp_path / "marker").exists()
    for _ in range(2):
        found = stretches(open_source(tmp_path, "--run-commands"))
        assert found == [("audio", 0, 1, "x"), ("audio", 1, 2, "y")]
    assert (tmp_path / "marker").read_text() == "ran\n"


@pytest.mark.parametrize("last", ["it stops", 'he says stop"', '"so', 'a "b" c'])
def test_stray_quotes_in_a_tsv_are_text(read, last):
    source = read("t.tsv", f'audio\tcaption\na.wav\t"Wait for me\nb.wav\train\nc.wav\t{last}\n')
    assert contents(source) == [("a", ['"Wait for me'], []), ("b", ["rain"], []), ("c", [last], [])]


def test_a_quoted_cell_may_hold_lines_but_not_rows(read):
    for mark in ",\t":
        source = read(
            "t.csv", f'audio{mark}caption\na.wav{mark}"one, two\nthree"\ngone.wav{mark}x\n'
        )
        assert contents(source) == [("a", ["one, two\nthree"], [])]
        assert "line 4" in source.omissions.absent[0]
    with pytest.raises(InputError, match="line 2: check the double quotes"):
        read("t.csv", 'audio,caption\na.wav,"Wait for me\nb.wav,rain\nc.wav,he says stop"\n')


@pytest.mark.parametrize(
    ("cell", "texts"),
    [
        (str(["A dog barks, twice", "It's a dog"]), ["A dog barks, twice", "It's a dog"]),
        (json.dumps(["café 🐕", 'a "b"']), ["café 🐕", 'a "b"']),
        (str(np.array(["dog", "animal"])), ["dog", "animal"]),
        ("[np.str_('dog'), np.str_('it\\'s')]", ["dog", "it's"]),
        ("[laughter] and rain", ["[laughter] and rain"]),
        ("[laughter]", ["[laughter]"]),
        ("['so'] he says", ["['so'] he says"]),
    ],
)
def test_a_list_in_a_cell(read, cell, texts):
    quoted = '"' + cell.replace('"', '""') + '"'
    source = read("t.csv", f"audio,caption,labels\na.wav,{quoted},{quoted}\n")
    assert contents(source) == [("a", texts, texts)]


def test_numbers_in_brackets_are_labels_but_one_caption(read):
    source = read("t.csv", 'audio,caption,label\na.wav,[1],"[1, 20]"\nb.wav,x,[]')
    assert contents(source) == [("a", ["[1]"], ["1", "20"]), ("b", ["x"], [])]


def test_mtg_jamendos_tags_go_on_past_the_header(read):
    text = "TRACK_ID\tARTIST_ID\tALBUM_ID\tPATH\tDURATION\tTAGS\n"
    text += (
        "t1\tr\tl\ta.wav\t212.7\tgenre---folk\tmood/theme---calm\nt2\tr\tl\tb.wav\t9\tgenre---pop\n"
    )
    source = read("t.tsv", text)
    assert contents(source) == [
        ("a", [], ["genre---folk", "mood/theme---calm"]),
        ("b", [], ["genre---pop"]),
    ]
    assert source.item(0).audio.is_whole


@pytest.mark.parametrize("there", ["/elsewhere/AudioCaps/waveforms", "D:\\sets\\waveforms"])
def test_paths_of_another_machine_are_found_under_the_root(read, tmp_path, there):
    def table(*names):
        rows = [{"audio": f"{there}/{name}", "caption": name} for name in names]
        return read("test.json", json.dumps({"data": rows}), "--audio-root", tmp_path / "here")

    write_files(tmp_path / "here", ["Ya.wav", "Yb.flac", "train/1.wav", "test/1.wav", "val/2.wav"])
    source = table("test/Ya.wav", "test/Yb.wav", "test/1.wav", "train/1.wav", "test/2.wav")
    assert [found[0] for found in contents(source)] == [
        "Ya.wav",
        "Yb.flac",
        "test/1.wav",
        "train/1.wav",
    ]
    assert source.omissions.missing == 1
    with pytest.raises(InputError, match="would both be"):
        table("test/Ya.wav", "train/Ya.wav")


def test_a_data_set_that_hugging_face_saved(tmp_path):
    write_files(tmp_path, {"a.wav": "a", "b.wav": "b"})
    cells = [{"bytes": name.encode(), "path": f"{name}.wav"} for name in "ab"]
    kinds = {
        "audio": datasets.Audio(decode=False),
        "label": datasets.ClassLabel(names=["dog", "rain"]),
    }
    info = datasets.DatasetInfo(features=datasets.Features(kinds))
    data = datasets.Dataset(pa.table({"audio": cells, "label": [1, 0]}), info)
    datasets.DatasetDict(train=data, test=data).save_to_disk(
        tmp_path / "set", num_shards={"train": 2, "test": 1}
    )
    assert contents(open_source(tmp_path / "set" / "train")) == [
        ("a", [], ["rain"]),
        ("b", [], ["dog"]),
    ]
    with pytest.raises(InputError, match=r"holds splits.*set/test or .*set/train"):
        open_source(tmp_path / "set")


def test_samples_in_a_cell_of_a_feather_file(tmp_path):
    samples = np.random.RandomState(0).uniform(-1, 1, 500).astype("f")
    row = {"audio": {"array": samples.tolist(), "sampling_rate": 8000}, "text": "x"}
    feather.write_feather(pa.Table.from_pylist([row]), tmp_path / "t.feather")
    found = read_audio(open_source(tmp_path / "t.feather").item(0).audio, 8000)
    np.testing.assert_array_equal(found, samples)


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        *[("gz", gzip.compress), ("bz2", bz2.compress), ("xz", lzma.compress), ("gz", bytes)],
        ("zst", lambda content: pa.compress(content, "zstd", asbytes=True)),
    ],
)
def test_a_compressed_table_is_as_the_plain_one(read, suffix, compress):
    tables = {"jsonl": lines({"audio": "a.wav", "text": "é"}), "csv": "audio,text\na.wav,é"}
    for kind, text in tables.items():
        content = compress(text.encode("utf-16" if kind == "csv" else "utf-8"))
        assert contents(read(f"t.{kind}.{suffix}", content)) == [("a", ["é"], [])]
    if compress is not bytes:
        with pytest.raises(InputError, match=r"cut off|damaged"):
            read(f"t.csv.{suffix}", content[:-6])


def test_a_table_that_expands_without_end_is_refused(read, monkeypatch):
    monkeypatch.setattr(compressed, "BYTES_ALWAYS_ALLOWED", 1000)
    with pytest.raises(InputError, match="expands to over"):
        read("t.json.bz2", bz2.compress(b" " * 1_000_000))


def test_an_excel_workbook(read, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes, and no table"])
    sheet = book.create_sheet("Clips")
    for row in (
        ["My clips"],
        ["Audio", "Caption", "Label", "Start", "End"],
        ["a.wav", "a café", 7.0, datetime.time(0, 1, 30), 91.5],
        [],
        ["b.wav", "007", True],
    ):
        sheet.append(row)
    book.save(path := tmp_path / "t.xlsx")
    assert contents(open_source(path)) == [("a", ["a café"], ["7"]), ("b", ["007"], ["True"])]
    assert stretches(open_source(path))[0] == ("a", 90, 91.5, "a café")
    book.copy_worksheet(sheet)["B3"] = "other"
    book.save(path)
    with pytest.raises(InputError, match="'Clips', 'Clips Copy': --sheet"):
        open_source(path)
    assert contents(open_source(f"{path}::sheet=clips copy"))[0][1] == ["other"]


def test_a_copy_that_lacks_most_clips_is_scored_on_request(model_folder, tmp_path):
    table = write_sounds(tmp_path, clips=9)
    table.write_text(table.read_text() + "8.wav,a second caption,low_hum\n")
    for number in range(4, 9):
        (tmp_path / f"{number}.wav").unlink()
    arguments = f"--pretrained {model_folder} --val-data {table}"
    with pytest.raises(InputError, match=r"5 of the 9 audio files.*--allow-missing"):
        run("retrieval", arguments)
    result = run("retrieval", f"{arguments} --allow-missing")
    assert (result["sounds/num_samples"], result["sounds/num_missing"]) == (4, 5)


def test_a_blank_offset_is_the_start_and_an_array_may_be_called_jsonl(read):
    rows = [{"audio_filepath": "a.wav", "offset": None, "duration": 2, "text": "x"}]
    assert stretches(read("m.jsonl", json.dumps(rows, indent=1))) == [("a", 0, 2, "x")]


def test_label_names_as_pandas_saves_them(read, tmp_path):
    write_files(tmp_path, {"names.csv": "index,name\n1.0,dog \n", "none.csv": "index,name\n"})
    table = "t.csv", "audio,label\na.wav,1", "--label-names"
    assert contents(read(*table, tmp_path / "names.csv")) == [("a", [], ["dog"])]
    with pytest.raises(InputError, match="names no label"):
        read(*table, tmp_path / "none.csv")
