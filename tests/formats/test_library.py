"""A library and its marks, as version 1 wrote them with `version_1/model` from three tones."""

import json
import shutil
from pathlib import Path

import pytest

from open_clap import InputError, Library
from training.cli.main import call

MODEL = Path(__file__).with_name("version_1") / "model"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).with_name("library_1"), tmp_path / "library")


def test_it_gives_the_hits_and_the_marks_that_it_did(folder):
    library = Library(folder, MODEL)
    hits = library.search("a hum", where={"site": "north"}, moments=True)
    expected = json.loads((folder / "expected.json").read_text())
    assert [[hit.onset, hit.offset, hit.columns] for hit in hits] == expected["hits"]
    assert [hit.score for hit in hits] == pytest.approx(expected["scores"], abs=1e-4)
    right, wrong = (library.window_of(hit.key) for hit in hits[:2])
    assert library.marks("=hum") == {right: True, wrong: False}


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [("library.json", 'version": 1', 'version": 99'), ("marks.csv", ',"1"', ',"99"')],
)
def test_a_newer_version_is_refused_and_left_alone(folder, file, old, new):
    (folder / file).write_bytes((folder / file).read_bytes().replace(old.encode(), new.encode()))
    before, given = (folder / file).read_bytes(), [f"--pretrained={MODEL}", f"--output={folder}"]
    actions = [lambda: Library(folder).mark(Library(folder).hit(0), "dog")]
    if file == "library.json":
        actions.append(lambda: call("index", ["synthetic:test", *given], "open-clap index"))
    for action in actions:
        with pytest.raises(InputError, match="format version 99, and this open_clap reads up to 1"):
            action()
    assert (folder / file).read_bytes() == before
