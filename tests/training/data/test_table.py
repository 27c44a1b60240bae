import shutil

import pytest
from training.data.table import Table

from open_clap import InputError
from training.data.catalog import absolute_spec, open_named_sources, split_spec
from training.data.source import Annotations

CLEAN = 'audio,caption,label\nclips/a.wav,"a café, far off",NA\nclips/b.wav,007,dog\n'


@pytest.fixture
def read(tmp_path):
    (tmp_path / "clips").mkdir()
    for name in "ab":
        (tmp_path / "clips" / f"{name}.wav").write_text(name)

    def read(text, encoding="utf-8"):
        (tmp_path / "table.csv").write_bytes(text.encode(encoding))
        return Table(tmp_path / "table.csv")

    return read


def annotations(table):
    return [table.annotations(index) for index in range(len(table))]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("é", "e\u0301"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "My clips\n\n" + CLEAN.replace("\n", "\n,,\n\n"),
        CLEAN.replace("audio,caption,label", ' Audio , "CAPTION",Label,'),
        CLEAN.replace("clips/", ".\\clips\\"),
        "label;caption;audio;notes\nNA;a café, far off;clips/a.wav;x\ndog;007;clips/b.wav",
        "audio\tcaption\tlabel\nclips/a.wav\ta café, far off\tNA\nclips/b.wav\t007\tdog\n",
    ],
)
def test_tables_as_people_save_them(read, text):
    table = read(text)
    assert annotations(table) == [
        Annotations(["a café, far off"], ["NA"]),
        Annotations(["007"], ["dog"]),
    ]
    assert table.fingerprint == read(CLEAN).fingerprint and not table.notes


def test_rows_with_one_path_are_one_clip(read):
    table = read("audio,caption,label\nclips/a.wav,x,l\nclips/b.wav,,big_dog\nclips/a.wav,y,l\n")
    assert annotations(table) == [Annotations(["x", "y"], ["l"]), Annotations([], ["big_dog"])]
    assert table.annotations(0).texts(["a {}"]) == ["x", "y"]
    assert table.annotations(1).texts([]) == ["This is a sound of big dog."]
    assert table.annotations(1).texts(["{x} {}", "{}!"]) == ["{x} big dog", "big dog!"]


def test_holes_are_left_out_and_counted(read):
    table = read(CLEAN + "clips/gone.wav,x,y\nclips/a.wav,,\n")
    assert len(table) == 2
    assert "1 clips" in table.notes[0] and "gone.wav" in table.notes[0]
    assert "1 rows" in table.notes[1] and "line 5" in table.notes[1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("audio,caption\n", "no row"),
        ("file,text\na.wav,x\n", "column named audio.*'file,text'"),
        ("audio,caption,Caption\n", "more than one column named caption"),
        ("audio,caption\nclips/a.wav,x\nclips/b.wav,a dog, far\n", "line 3: 3 cells under 2"),
        ('audio,caption\nclips/a.wav,"x\nclips/b.wav,y\n', "line 2: check the double quotes"),
        ("audio,caption\na.wav,x\nb.wav,y\n", "2 of its 2 audio files.*--audio-root"),
    ],
)
def test_mistakes_are_named(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_another_encoding_is_never_garbled(read):
    with pytest.raises(InputError, match="not UTF-8"):
        read(CLEAN, "cp1252")


def test_the_fingerprint_follows_the_content_and_not_the_place(read, tmp_path):
    original = read(CLEAN).fingerprint
    shutil.copytree(tmp_path / "clips", tmp_path / "moved" / "clips")
    (tmp_path / "clips" / "a.wav").write_text("another take")
    assert Table(tmp_path / "table.csv", tmp_path / "moved").fingerprint == original
    assert (
        len({original, read(CLEAN).fingerprint, read(CLEAN.replace("007", "7")).fingerprint}) == 3
    )


@pytest.mark.parametrize(
    ("spec", "name", "location"),
    [
        ("data/test.csv", "test", "data/test.csv"),
        ("dev=data/test.csv", "dev", "data/test.csv"),
        ("data/lang=en/test.csv", "test", "data/lang=en/test.csv"),
    ],
)
def test_source_names(spec, name, location):
    assert split_spec(spec) == (name, location)
    assert split_spec(absolute_spec(spec))[0] == name


def test_two_sets_cannot_share_a_name(table):
    with pytest.raises(InputError, match="NAME=PATH"):
        open_named_sources([str(table)] * 2, None)
