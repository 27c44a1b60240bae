import json
import pickle

import pytest

from open_clap import InputError
from training.data.classes import Classes, read_descriptions
from training.data.source import Annotations
from training.evaluation.classification import class_texts

NAMES = ("sea waves", "Café, busy", "007")
INDEXED = {"007": 2, "sea waves": 0, "Café, busy": 1}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps(INDEXED).encode()),
        ("a.json", json.dumps(NAMES).encode("utf-16")),
        ("a.json", json.dumps({index: name for name, index in INDEXED.items()}).encode()),
        ("a.txt", json.dumps(INDEXED).encode()),
        ("a.txt", "sea waves \r\n\r\nCafe\u0301, busy\r\n007\r\n".encode("utf-8-sig")),
        ("a.pkl", pickle.dumps(INDEXED)),
        ("a.csv", 'index,mid,display_name\n2.0,c,007\n0,a,sea waves\n1,b,"Café, busy"\n'.encode()),
        ("a.csv", "Label;note\nsea waves;\nCafé, busy;\n007;\n".encode()),
    ],
)
def test_classes_come_in_the_order_of_their_indices(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert Classes.read(tmp_path / name).names == NAMES


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'{"a": 0, "b": 0}', "gives the index 0 twice"),
        ("a.json", b'{"a": 0, "a": 1}', "gives 'a' twice"),
        ("a.json", b'["a b", "a_b"]', "gives the class 'a b' twice"),
        ("a.json", b'{"a": "first"}', "expected a label and its index"),
        ("a.json", b"{", "is not JSON"),
        ("a.json", b"3", "must hold a list"),
        ("a.txt", b"", "lists no class"),
        ("a.csv", b"dog\ncat\n", "needs a column named"),
        ("a.pkl", pickle.dumps(print), "which will not be run"),
    ],
)
def test_a_bad_list_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        Classes.read(tmp_path / name)


def test_underscores_are_spaces_and_other_labels_are_dropped():
    truth = Classes(NAMES).multi_hot([["sea_waves", "007", "7"], ["gull"]])
    assert truth.tolist() == [[1, 0, 1], [0, 0, 0]]
    assert Classes.among(["b", "a_c", "a c", "B"]).names == ("B", "a c", "b")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", '{"heavy_rain": ["wet", "loud"], "dog": ""}'),
        ("a.json", '[{"name": "heavy rain", "description": ["wet", "loud"]}]'),
        ("a.csv", "label,description\nheavy rain,wet\ndog,\nheavy_rain,loud\n"),
    ],
)
def test_descriptions_join_the_prompts(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    texts = class_texts(
        Classes(("dog", "heavy_rain")), [], ["a {}"], read_descriptions(tmp_path / name)
    )
    assert texts == {"dog": ["a dog"], "heavy_rain": ["a heavy rain", "wet", "loud"]}


def test_a_file_with_no_description_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text("label,description\ndog,\n")
    with pytest.raises(InputError, match="describes no class"):
        read_descriptions(tmp_path / "a.csv")


def test_a_labels_only_caption_is_its_prompt_unless_one_is_given():
    classes = Classes(("dog", "heavy_rain"))
    clips = [Annotations(["it barks"], ["dog"]), Annotations(["it pours"], ["heavy_rain"])] * 2
    assert class_texts(classes, clips, (), {}) == {"dog": ["it barks"], "heavy_rain": ["it pours"]}
    assert class_texts(classes, clips, ["a {}"], {})["dog"] == ["a dog"]
    varied = [*clips, Annotations(["it growls"], ["dog"])]
    assert class_texts(classes, varied, (), {})["heavy_rain"] == ["This is a sound of heavy rain."]
