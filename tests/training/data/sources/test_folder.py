import os

import pytest

from open_clap import InputError
from tests.support.sources import contents, open_source, write_files


def test_audio_beside_captions(tmp_path):
    files = {
        **{"a.wav": "a", "a.txt": "café\r\n\r\nsecond\r\n".encode("utf-16"), "._a.wav": ""},
        **{"b.v2.MP3": "b", "b.v2.MP3.txt": "\ufeffbee", "b.v2.npy": "an embedding"},
        **{"deep/c.ogg": "c", "deep/c.json": '{"caption": "sea", "labels": ["x", 7]}'},
        **{"d.wav": "d", "e.wav": "e", "e.txt": "café".encode("cp1252"), "README.txt": "notes"},
        **{
            "f.wav": "f",
            "f.json": "{",
            os.fsdecode(b"\xff.wav"): "g",
            os.fsdecode(b"\xff.txt"): "odd",
        },
    }
    source = open_source(write_files(tmp_path, files))
    assert contents(source) == [
        ("a", ["café", "second"], []),
        ("b", ["bee"], []),
        ("g", ["odd"], []),
        ("c", ["sea"], ["x", "7"]),
    ]
    reasons = ["d.wav: has no caption", "e.wav: has a caption file that is not UTF", "f.wav: has a"]
    assert all(map(str.__contains__, source.omissions.bad, reasons)) and source.omissions.lost == 3


def test_a_subfolder_for_each_label(tmp_path):
    write_files(tmp_path, ["dog/1.wav", "dog/more/2.wav", "sea_waves/1.wav", "stray.wav"])
    (tmp_path / "dog" / "loop").symlink_to(tmp_path)
    assert contents(source := open_source(tmp_path)) == [
        ("dog/1.wav", [], ["dog"]),
        ("dog/more/2.wav", [], ["dog"]),
        ("sea_waves/1.wav", [], ["sea_waves"]),
    ]
    assert "stray.wav" in source.omissions.bad[0]


def test_a_folder_with_a_metadata_table_is_that_table(tmp_path):
    write_files(tmp_path, {"x/a.wav": "a", "metadata.csv": "file_name,text\nx/a.wav,rain\n"})
    assert contents(open_source(tmp_path)) == [("a", ["rain"], [])]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["a.wav"], "no captions or labels"),
        (["audio/a.wav", "all.csv"], "give a table, as .*all.csv"),
        (["train/0.tar"], "not looked for in subfolders"),
    ],
)
def test_mistakes_are_named(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        open_source(write_files(tmp_path, files))


def test_splits_are_never_labels(tmp_path):
    clips = [f"{split}/{label}/1.wav" for split in ("train", "test") for label in ("dog", "rain")]
    with pytest.raises(InputError, match=f"holds splits.*{tmp_path}/test or {tmp_path}/train"):
        open_source(write_files(tmp_path, clips))
    assert [labels for *_, labels in contents(open_source(tmp_path / "train"))] == [
        ["dog"],
        ["rain"],
    ]
    write_files(tmp_path, {clip.replace("wav", "txt"): "a caption" for clip in clips})
    both = open_source(f"{tmp_path}::where=split=train,test")
    assert [labels for *_, labels in contents(both)] == [["dog"], ["rain"]] * 2


@pytest.mark.parametrize(
    ("clips", "labels"),
    [
        (["audio/dog/1.wav", "audio/rain/1.wav"], ["dog", "rain"]),
        (["train/dog/1.wav", "train/rain/1.wav"], ["dog", "rain"]),
        (["dog/1.wav", "train/1.wav"], ["dog", "train"]),
        (["dog/far/1.wav", "dog/near/1.wav"], ["dog", "dog"]),
    ],
)
def test_a_folder_that_only_wraps_the_others_is_no_label(tmp_path, clips, labels):
    assert [found[0] for *_, found in contents(open_source(write_files(tmp_path, clips)))] == labels


def test_splits_with_a_table_each_ask_which_is_meant(tmp_path):
    for split in ("train", "test"):
        write_files(tmp_path / split, {"a.wav": split, "metadata.csv": "file_name,text\na.wav,x"})
    with pytest.raises(InputError, match="holds splits"):
        open_source(tmp_path)
    assert contents(open_source(tmp_path / "test")) == [("test", ["x"], [])]
    assert len(open_source(tmp_path / "{train,test}")) == 2
