"""Columns from files' names, and captions from columns, in every kind of source."""

import json
import re

import pytest

from open_clap import InputError
from tests.support.sounds import tone, write_wav
from tests.support.sources import items, open_source, write_files, write_tar
from training.cli.main import call
from training.data.sources.catalog import Catalog
from training.data.sources.metadata import name_cells
from training.data.sources.spec import Spec
from training.settings.flags import parse_settings

NAMES = ["flute_C5_very-quiet.wav", "oboe_G4_forte.wav"]
PATTERN = "--name-pattern={label}_{note}_{dynamic}"
TEMPLATES = ["--caption-template", "a {dynamic} {label} note", "a {Label} plays {note}"]
EXPECTED = [
    (["a very-quiet flute note", "a flute plays C5"], ["flute"]),
    (["a forte oboe note", "a oboe plays G4"], ["oboe"]),
]


def texts(source):
    return [([*one.annotations.captions], [*one.annotations.labels]) for one in items(source)]


@pytest.fixture
def notes(tmp_path):
    (folder := tmp_path / "notes" / "winds").mkdir(parents=True)
    for name in NAMES:
        write_wav(folder / name, tone(440, 0.2, 8000), 8000)
    write_files(tmp_path, {"t.csv": "audio\n" + "".join(f"notes/winds/{n}\n" for n in NAMES)})
    write_tar(tmp_path / "s.tar", [(name, (folder / name).read_bytes()) for name in NAMES])
    return tmp_path


@pytest.mark.parametrize("kind", ["notes", "notes/winds", "t.csv", "s.tar"])
def test_names_give_labels_captions_and_columns_to_select_by(notes, kind):
    assert texts(open_source(notes / kind, PATTERN, *TEMPLATES)) == EXPECTED
    chosen = f"{notes / kind}::{PATTERN[2:]}::where=note=G4::label-column=dynamic"
    assert texts(open_source(chosen)) == [([], ["forte"])]
    words = texts(open_source(notes / kind, "--caption-template={name}"))
    assert [captions for captions, _ in words] == [["flute C5 very quiet"], ["oboe G4 forte"]]


def test_a_pack_and_rows_in_python_have_the_same_captions(notes):
    call("pack", [f"{notes}/notes", PATTERN, *TEMPLATES, f"--output={notes}/p", "--workers=0"], "")
    assert texts(open_source(notes / "p")) == EXPECTED
    rows = [{"audio": str(notes / "notes/winds" / name)} for name in NAMES]
    catalog = Catalog.create(parse_settings([PATTERN, *TEMPLATES]).data, {"python:rows": rows})
    assert texts(catalog.open(Spec.parse("python:rows"))) == EXPECTED


def test_tags_become_one_caption_and_a_blank_cell_gives_none(tmp_path):
    fields = [{"tags": ["flute", "quiet"], "room": "hall"}, {"tags": ["bass_drum"]}]
    files = {"t.csv": 'audio,tags,room\nf/a.wav,"flute, quiet",hall\nf/b.wav,bass_drum,\n'}
    files |= {f"f/{name}.json": json.dumps(one) for name, one in zip("ab", fields, strict=True)}
    write_files(tmp_path, files | {"f/a.wav": "A", "f/b.wav": "B"})
    for kind in ("t.csv", "f"):
        source = open_source(tmp_path / kind, "--caption-template", "{labels}", "in a {room}")
        assert texts(source) == [
            (["flute, quiet", "in a hall"], ["flute", "quiet"]),
            (["bass drum"], ["bass_drum"]),
        ]


def test_a_stray_name_is_left_out_and_a_test_set_may_have_other_names(notes, table):
    write_files(notes, {"notes/winds/tuning.wav": "A"})
    source = open_source(notes / "notes", PATTERN, *TEMPLATES)
    assert texts(source) == EXPECTED and "tuning.wav: has a name that" in source.omissions.bad[0]
    run = "--train-data", notes / "notes", "--val-data", table
    assert texts(open_source(table, PATTERN, *TEMPLATES, *run)) == texts(open_source(table))
    with pytest.raises(InputError, match="fits no name in sounds"):
        open_source(table, PATTERN)


@pytest.mark.parametrize(
    ("pattern", "name", "cells"),
    [
        ("{label+}_{take}", "a/walk_long_grass_1.ogg", {"label": "walk_long_grass", "take": "1"}),
        ("{}-{label+}.wav", "12-car-horn.wav", {"label": "car-horn"}),
        ("{kind}/{label} ({})", "a/door/slam (2).flac", {"kind": "door", "label": "slam"}),
        ("{label}_{take}", "rain.wav", {}),
    ],
)
def test_patterns(pattern, name, cells):
    assert name_cells(pattern, name) == cells


@pytest.mark.parametrize("kind", ["notes", "t.csv", "s.tar"])
@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["--name-pattern={label}_{note}"], "in several ways"),
        (["--name-pattern={label}={note}"], "does not fit --name-pattern"),
        (["--name-pattern={label}{note}"], "needs text between"),
        (["--name-pattern={label"], "has a brace"),
        ([PATTERN, "--caption-template", "{label}", "{pitch}"], "no column 'pitch'"),
        (["--caption-template=a {}"], "needs columns"),
    ],
)
def test_a_mistake_is_named(notes, kind, given, message):
    with pytest.raises(InputError, match=re.escape(message)):
        open_source(notes / kind, *given)
