import os
import sys

import pytest

from open_clap import InputError
from tests.support.sources import open_source, write_files, write_shards
from training.data.sources.spec import Spec, training_specs, validation_specs
from training.settings.flags import parse_settings


@pytest.mark.parametrize(
    ("text", "name", "location"),
    [
        ("data/test.csv", "test", "data/test.csv"),
        ("dev=data/test.csv::weight=2::where=a=b", "dev", "data/test.csv"),
        ("data/lang=en/test.csv", "test", "data/lang=en/test.csv"),
        ("data/valid-{000..009}.tar", "valid", "data/valid-{000..009}.tar"),
        ("pipe:dd if=x/0.tar", "x", "pipe:dd if=x/0.tar"),
        ("web=https://example.org/a/0.tar?b=c", "web", "https://example.org/a/0.tar?b=c"),
    ],
)
def test_names_and_locations(text, name, location):
    spec = Spec.parse(text)
    assert (spec.name, spec.location) == (name, location)
    assert Spec.parse(str(spec.absolute())) == spec.absolute()


def names(arguments):
    config = parse_settings(arguments.split()).data
    return [" ".join(s.name for s in specs(config)) for specs in (training_specs, validation_specs)]


def test_laions_layout_and_its_split_rules(tmp_path):
    splits = "A/train A/valid A/test B/train B/test C/balanced_train C/unbalanced_train C/eval"
    write_files(tmp_path, [f"{split}/0.tar" for split in splits.split()])
    common = f"--datasetpath {tmp_path} --datasetnames A B C"
    assert names(common) == [
        "A-train B-train C-unbalanced_train C-balanced_train",
        "A-valid A-test B-test C-eval",
    ]
    rules = "--datasetinfos train --full-train-dataset B --exclude-eval-dataset C"
    assert names(f"{common} {rules}") == ["A-train B-train B-test", "A-valid A-test"]
    with pytest.raises(InputError, match="D has no shards"):
        names(f"{common} D")


def test_without_s3fs_remote_data_comes_through_the_aws_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    for split in ("train", "test"):
        write_shards(tmp_path / "webdataset_tar" / "esc50" / split, [2, 3])
    script = f'#!/bin/sh\nexec cat "{tmp_path}/${{3#s3://s-laion-audio/}}"\n'
    (write_files(tmp_path, {"aws": script}) / "aws").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    config = parse_settings(["--remotedata", "--datasetnames", "esc50"]).data
    (train,), (test,) = training_specs(config), validation_specs(config)
    assert len(open_source(train, training=True)) == len(open_source(test)) == 5
    assert names("--remotedata --datasetnames Clotho") == [
        "Clotho-train",
        "Clotho-valid Clotho-test",
    ]


def test_the_toy_set_needs_no_data():
    assert names("--dataset-type toy") == ["train", "test"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--val-data a/test.csv b/test.csv", "NAME=PATH"),
        ("--val-data a.csv::weight=2", "a weight has no effect"),
        ("--val-data a.csv::weight=-1", "above 0"),
        ("--dataset-type toy --train-data a.csv", "its own sounds"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        names(arguments)


@pytest.mark.parametrize("name", ["data [2024]", "set {a,b}", "what?*"])
def test_a_folder_that_exists_is_no_pattern(tmp_path, monkeypatch, name):
    write_shards(tmp_path / name, [2, 3])
    write_shards(tmp_path / "whatever", [7])
    monkeypatch.chdir(tmp_path)
    assert len(open_source(f"{name}/*.tar")) == 5
    monkeypatch.chdir(name)
    assert len(open_source("*.tar")) == len(open_source("{0..1}.tar")) == 5
