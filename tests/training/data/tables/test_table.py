import json
import shutil
from unittest.mock import patch

import pyarrow as pa
import pytest
from pyarrow import parquet

from open_clap import InputError
from tests.support.sources import contents, items, open_source, write_files, write_tar
from training.data.source import Annotations

CLEAN = 'audio,caption,label\nclips/a.wav,"a café, far off",NA\nclips/b.wav,007,dog\n'
ROWS = [
    {"audio": "clips/a.wav", "caption": "a café, far off", "label": "NA"},
    {"audio": "clips/b.wav", "caption": "007", "label": "dog"},
]
EXPECTED = [("a", ["a café, far off"], ["NA"]), ("b", ["007"], ["dog"])]


@pytest.fixture
def read(tmp_path):
    write_files(tmp_path, {"clips/a.wav": "a", "clips/b.wav": "b"})

    def read(text, *flags, encoding="utf-8", name="table.csv", options=""):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return open_source(f"{tmp_path / name}{options}", *flags)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("é", "e\u0301"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "My clips\n\n" + CLEAN.replace("\n", "\n,,\n\n"),
        CLEAN.replace("audio,caption,label", ' Audio , "CAPTION",Label,'),
        CLEAN.replace("clips/", " .\\clips\\").replace(".wav,", ".wav , "),
        "sep=;\nlabel;caption;audio;notes\nNA;a café, far off;clips/a.wav;x\ndog;007;clips/b.wav",
        "audio\tcaption\tlabel\nclips/a.wav\ta café, far off\tNA\nclips/b.wav\t007\tdog\n",
    ],
)
def test_tables_as_people_save_them(read, text, encoding):
    table = read(text, encoding=encoding)
    assert contents(table) == EXPECTED
    assert table.fingerprint == read(CLEAN).fingerprint and not table.omissions.dropped


def test_a_caption_in_a_tsv_may_begin_with_a_quotation(read):
    table = read('audio\tcaption\nclips/a.wav\t"Hey" is shouted\nclips/b.wav\t"a\tb"\n')
    assert contents(table) == [("a", ['"Hey" is shouted'], []), ("b", ["a\tb"], [])]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.json", json.dumps(ROWS)),
        ("t.json", "\ufeff" + json.dumps({"version": 1, "data": ROWS}, indent=0)),
        ("t.json", "\n".join(map(json.dumps, ROWS))),
        ("t.jsonl", "\r\n\r\n".join(map(json.dumps, ROWS))),
    ],
)
def test_json_and_json_lines(read, name, text):
    assert contents(read(text, name=name)) == EXPECTED


def test_parquet_with_paths_or_with_audio_as_hugging_face_saves_it(read, tmp_path):
    parquet.write_table(pa.Table.from_pylist(ROWS), tmp_path / "paths.parquet")
    assert contents(open_source(tmp_path / "paths.parquet")) == EXPECTED

    features = {
        "audio": {"_type": "Audio"},
        "label": {"names": ["dog", "NA"], "_type": "ClassLabel"},
    }
    about = {"huggingface": json.dumps({"info": {"features": features}})}
    (tmp_path / "hub").mkdir()
    for part, (letter, row) in enumerate(zip("aba", [*ROWS, {"caption": "again"}], strict=True)):
        row = row | {"audio": {"bytes": letter.encode(), "path": None}, "label": int(letter == "a")}
        table = pa.Table.from_pylist([row], metadata=about)
        parquet.write_table(table, tmp_path / "hub" / f"train-{part}.parquet")
    expected = [("a", ["a café, far off", "again"], ["NA"]), EXPECTED[1]]
    flags = ["--index-folder", tmp_path / "index"]
    assert contents(open_source(tmp_path / "hub", *flags)) == expected
    next((tmp_path / "index").rglob("*.audio")).unlink()
    assert contents(open_source(tmp_path / "hub", *flags)) == expected
    assert contents(open_source(tmp_path / "hub" / "train-[01].parquet")) == EXPECTED


def test_rows_with_one_path_are_one_clip(read):
    table = read("audio,caption,label\nclips/b.wav,x,l\nclips/a.wav,,big_dog\n./clips/b.wav,y,l\n")
    first, second = table.annotations(0), table.annotations(1)
    assert (first, second) == (Annotations(["x", "y"], ["l"]), Annotations([], ["big_dog"]))
    assert first.texts(["a {}"]) == ["x", "y"]
    assert second.texts([]) == ["This is a sound of big dog."]
    assert second.texts(["{x} {}", "{}!"]) == ["{x} big dog", "big dog!"]


def test_flags_and_options_name_columns_and_a_template(read):
    text = "Dir,Name,Said,Also,Kinds\nclips,a,x,y,p|q\n"
    flags = ["--audio-template", "{Dir}/{name}.wav", "--caption-column", "Said", "also"]
    table = read(text, *flags, options="::label-column=kinds::label-separator=|")
    assert contents(table) == [("a", ["x", "y"], ["p", "q"])]
    assert contents(read(text, *flags, options="::caption-column=also")) == [("a", ["y"], [])]


@pytest.mark.parametrize(
    ("options", "kept"), [("::where=fold=1", "a"), ("::where=Fold!=1,3::where=ok=true", "b")]
)
def test_rows_are_selected_by_value(read, options, kept):
    table = read(
        "audio,label,fold,ok\nclips/a.wav,x,1.0,TRUE\nclips/b.wav,x,2,True", options=options
    )
    assert contents(table) == [(kept, [], ["x"])]


def test_stretches_of_one_file_are_clips_of_their_own(read):
    times = ["0;1,5", "1:00;1:02.5", "0.0;1.5", "7E+00;", "3;2", "soon;9", "1,500;2000"]
    table = read("audio;caption;start;end\n" + "".join(f"clips/a.wav;x;{t}\n" for t in times))
    found = [(i.audio.start, i.audio.end, len(i.annotations.captions)) for i in items(table)]
    assert found == [(0, 1.5, 2), (60, 62.5, 1), (7, None, 1)]
    for reason, words in zip(
        table.omissions.bad, ["not after", "'soon'", "thousands"], strict=True
    ):
        assert words in reason


def test_a_table_is_joined_to_files_or_shards_by_id(read, tmp_path):
    text = "id,caption\nb,second\na,first\n"
    assert contents(read(text)) == [("b", ["second"], []), ("a", ["first"], [])]
    members = [("x/a.flac", "A"), ("x/a.json", {"text": "old"}), ("7.mp3", "B")]
    write_tar(tmp_path / "tars" / "0.tar", [*members, ("7.json", {"id": "b", "text": "old"})])
    write_tar(tmp_path / "tars" / "1.tar", [("c.wav", "C")])
    for root in ("tars", "tars/{0..1}.tar"):
        table = read(text + "c,third\n", "--audio-root", tmp_path / root)
        assert contents(table) == [
            ("B", ["second"], []),
            ("A", ["first"], []),
            ("C", ["third"], []),
        ]
    assert len(read(CLEAN, "--audio-root", tmp_path / "tars")) == 2


def test_an_id_never_takes_another_folders_file(read, tmp_path):
    with pytest.raises(InputError, match="1 of the 1 audio files"):
        read("audio,caption\ntest/a.wav,x\n", "--audio-root", tmp_path)
    write_files(tmp_path, ["other/a.wav"])
    (reason,) = read("id,caption\na,x\nb,y\n").omissions.bad
    assert "clips/a.wav or" in reason and "other/a.wav" in reason


def test_holes_and_bad_rows_are_left_out_and_named(read):
    table = read(CLEAN + f"clips/gone.wav,x,y\nclips/a.wav,,\n,x,\nclips/a.wav,{'x' * 200_000},\n")
    assert contents(table) == EXPECTED
    (absent,), bad, lost = table.omissions
    assert absent.endswith("line 4: clips/gone.wav is absent") and lost == 3
    assert [reason.partition(", ")[2] for reason in bad] == [
        "line 5: has no caption or label",
        "line 6: names no audio",
        "line 7: has a text of more than 20000 characters",
    ]


@pytest.mark.parametrize(
    ("text", "how", "message"),
    [
        ("", {}, "is empty"),
        ("audio,caption\n", {}, "no row"),
        ("sound;words\na.wav;x\n", {}, "column named audio.*caption or label.*'sound', 'words'"),
        ("audio,caption,Caption\n", {}, "more than one column named caption"),
        ("audio,caption\nclips/a.wav,x\nclips/b.wav,a dog, far\n", {}, "line 3: 3 cells under 2"),
        ('audio,caption\nclips/a.wav,"x\nclips/b.wav,y\n', {}, "line 2: check the double quotes"),
        ("audio,caption\na.wav,x\nb.wav,y\n", {}, "2 of the 2 audio files.*--audio-root"),
        (CLEAN, {"encoding": "cp1252"}, "not UTF-8"),
        (CLEAN, {"name": "t.xls"}, "save it as CSV"),
        (CLEAN, {"name": "t.xlsx"}, "cannot read the workbook"),
        (CLEAN, {"name": "t.parquet"}, "cannot read the Parquet file"),
        (CLEAN, {"options": "::caption-column=said"}, "no column 'said' for --caption-column"),
        (CLEAN, {"options": "::where=label=cat"}, "no row with label=cat; it has label=dog"),
        (CLEAN, {"options": "::where=fold=1"}, "no column 'fold'"),
        (CLEAN, {"options": "::wieght=1"}, "unknown option 'wieght'"),
        (json.dumps(ROWS[0]) + '\n{"audio": "cl', {"name": "t.jsonl"}, "line 2: is not JSON"),
        ("[1, 2]", {"name": "t.json"}, "row 1: is not an object"),
    ],
)
def test_mistakes_are_named(read, text, how, message):
    with pytest.raises(InputError, match=message):
        read(text, **how)


def test_the_fingerprint_follows_the_content_and_not_the_place(read, tmp_path):
    original = read(CLEAN).fingerprint
    shutil.copytree(tmp_path / "clips", tmp_path / "moved" / "clips")
    (tmp_path / "clips" / "a.wav").write_text("another take")
    assert read(CLEAN, "--audio-root", tmp_path / "moved").fingerprint == original
    changed = read(CLEAN).fingerprint, read(CLEAN.replace("007", "7")).fingerprint
    assert len({original, *changed}) == 3


def test_a_large_table_is_indexed_once_until_a_hole_is_filled(read, tmp_path):
    write_files(tmp_path, ["a.wav"])
    rows = "".join(f"a.wav,x,{n},{n + 1}\n" for n in range(50_000))
    first = read(f"audio,caption,start,end\n{rows}clips/late.wav,y,,\n")
    (tmp_path / "runs").mkdir()
    with patch("training.data.sources.tables.build_table", None):
        assert len(open_source(tmp_path / "table.csv")) == 50_000
    write_files(tmp_path, ["clips/late.wav"])
    assert len(open_source(tmp_path / "table.csv")) == 50_001
    assert first.item(49_999).audio.start == 49_999
