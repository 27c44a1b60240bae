"""A resume notices other code, weights and audio under the same names."""

import shutil

import pytest
import torch

import open_clap
from open_clap import InputError
from tests.support.models import tiny_model
from tests.support.runs import assert_identical, snapshot, train, unfinish, weights
from tests.support.sounds import write_sounds
from training.checkpoint.identity import of_code

LOSS = """
POWER = 2

def distance(pairs):
    audio, text = pairs.embeddings.audio, pairs.embeddings.text
    return (audio - text)[pairs.rows].abs() ** POWER

def closeness(pairs, config):
    return distance(pairs).sum(1)

def unrelated():
    return 1
"""


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        (".sum(1)", ".mean(1)", True),
        (".abs()", ".relu()", True),
        ("POWER = 2", "POWER = 3", True),
        ("return 1", "return 2", False),
        (".sum(1)", ".sum( 1 )  # over the embedding", False),
    ],
)
def test_only_the_code_that_a_term_uses_counts(tmp_path, old, new, counts):
    (tmp_path / "a.py").write_text(LOSS)
    (tmp_path / "b.py").write_text(LOSS.replace(old, new))
    one, other = (of_code(f"{tmp_path}/{name}.py:closeness") for name in "ab")
    assert (one != other) == counts


def edit_loss(folder):
    (folder / "mine.py").write_text(LOSS.replace(".sum(1)", ".mean(1)"))


def retrain_teacher(folder):
    shutil.rmtree(folder / "teacher")
    torch.manual_seed(1)
    open_clap.save(tiny_model(), folder / "teacher")


def rewrite_audio(folder):
    for clip in folder.glob("*.wav"):
        content = clip.read_bytes()
        clip.write_bytes(content[:44] + content[44:][::-1])


@pytest.mark.parametrize(
    ("extra", "change", "message"),
    [
        ("--loss {}/mine.py:closeness", edit_loss, "the code of a loss term has changed"),
        ("--teacher {}/teacher", retrain_teacher, "the weights in --teacher have changed"),
        ("", rewrite_audio, "the audio in --train-data has changed"),
    ],
)
def test_a_changed_input_is_refused_and_a_copy_of_it_resumes(
    model_folder, tmp_path, extra, change, message
):
    inputs, run = tmp_path / "inputs", tmp_path / "run"
    table, extra = write_sounds(inputs, clips=12), extra.format(inputs) + " --save-every 3"
    (inputs / "mine.py").write_text(LOSS)
    shutil.copytree(model_folder, inputs / "teacher")
    train(table, run, extra)
    expected = weights(run)
    unfinish(run, keep_step=3)
    copy = shutil.copytree(inputs, tmp_path / "copy", copy_function=shutil.copy)
    change(inputs)
    before = snapshot(run)
    with pytest.raises(InputError, match=message):
        train(table, run, extra)
    assert snapshot(run) == before

    shutil.rmtree(inputs)
    copy.rename(inputs)
    moved = shutil.copytree(run, tmp_path / "moved", copy_function=shutil.copy)
    train(table, moved, extra)
    assert_identical(weights(moved), expected)
