"""Towers in a user's own file, and a new text tower for trained weights."""

import json
import shutil

import pytest

import open_clap
from open_clap import InputError
from tests.support import evaluations
from tests.support.manual import write_plugins
from tests.support.models import FUSED
from tests.support.ranks import spawn
from tests.support.runs import assert_identical, column, flags, train, weights
from training.checkpoint.restore import starting_model
from training.settings.flags import parse_settings

MORE = """
from open_clap.towers.base import Tower


class Bag(Tower):
    dim = 24

    def __init__(self, config, vocabulary_size):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, self.dim)

    def forward(self, ids, mask):
        tokens = self.embedding(ids)
        return TowerOutput(tokens, mask, masked_mean(tokens, mask))


masked = nn.Identity
open(__file__ + ".ran", "w").close()
"""


@pytest.fixture(scope="module")
def run(table, tmp_path_factory):
    mine = write_plugins(folder := tmp_path_factory.mktemp("own"), MORE)
    towers = f"--amodel {mine}:MelMLP --tmodel {mine}:Bag --save-every 3 --lr 0.01"
    spawn(flags(table, folder / "run", f"{towers} --parallel fsdp"), 2)
    return folder / "run", towers


def test_they_train_on_two_ranks_as_on_one_and_resume(run, table, tmp_path):
    later = shutil.ignore_patterns("model", "step_000000006")
    train(table, shutil.copytree(run[0], tmp_path / "resumed", ignore=later), run[1])
    train(table, tmp_path / "alone", run[1])
    for name in ("resumed", "alone"):
        assert column(tmp_path / name, "loss") == pytest.approx(column(run[0], "loss"), abs=1e-4)
    assert weights(run[0])["text_tower.embedding.weight"].shape == (259, 24)


def test_their_model_runs_no_code_unless_it_is_trusted(run, table, tmp_path):
    from training.jobs import files

    folder, ran = run[0], run[0].with_name("mine.py.ran")
    probed = f"--pretrained {folder} --train-data {table} --val-data {table} --lp-freeze"
    evaluations.run("linear_probe", f"{probed} --max-steps 2 --output {tmp_path}/p --trust-code")
    sound, scoring = str(table.with_name("0.wav")), f"--pretrained {folder} --val-data {table}"
    rest = f"--train-data {table} --output {tmp_path}/new --batch-size 2 --max-steps 7"
    ran.unlink()
    for use in (
        lambda: open_clap.load(folder),
        lambda: open_clap.load(folder / "checkpoints/step_000000003"),
        lambda: open_clap.load_probe(tmp_path / "p"),
        lambda: files.classify(str(folder), "cpu", None, [sound], ["a"], [], False),
        lambda: evaluations.run("retrieval", scoring),
        lambda: evaluations.run("main", f"{rest} --fork-from {folder}"),
        lambda: evaluations.run("main", f"{rest} --pretrained-text {folder}"),
        lambda: train(table, tmp_path / "new", f"--teacher {folder}"),
    ):
        with pytest.raises(InputError, match=r"mine.py:\w+, and loading it runs that code"):
            use()
    assert not ran.exists()
    assert_identical(open_clap.load(folder, trust_code=True).state_dict(), weights(folder))
    assert evaluations.run("retrieval", f"{scoring} --trust-code")["sounds/num_samples"] == 48
    given = ["classify", f"--pretrained={tmp_path}/p", sound, "--trust-code"]
    assert len(json.loads(spawn(given, module="open_clap").stdout)["results"]) == 1


def test_their_file_may_move(run, tmp_path):
    moved = write_plugins(tmp_path, MORE)
    towers = {"amodel": f"{moved}:MelMLP", "tmodel": f"{moved}:Bag"}
    model = open_clap.load(run[0], trust_code=True, **towers)
    assert_identical(model.state_dict(), weights(run[0]))
    assert moved.with_name("mine.py.ran").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [("Bag", "cannot be created: missing"), ("masked", "must be a subclass of")],
)
def test_what_is_no_audio_tower_is_refused(tmp_path, name, message):
    config = open_clap.model_config(amodel=f"{write_plugins(tmp_path, MORE)}:{name}")
    with pytest.raises(InputError, match=message):
        open_clap.create_model(config)


def test_another_text_tower_keeps_the_audio_side_of_published_weights(fused):
    given = f"--pretrained {FUSED} --tmodel text-transformer --text-width 768 --text-depth 1"
    settings = parse_settings(given.split())
    ours, theirs = starting_model(settings.start, to_train=True).state_dict(), fused.state_dict()
    kept = [name for name in theirs if not name.startswith("text_")]
    assert_identical({name: ours[name] for name in kept}, {name: theirs[name] for name in kept})
    # Of the same shape, and yet new: nn.Linear draws within this bound.
    assert 0.9 < ours["text_projection.0.weight"].abs().max() * 768**0.5 <= 1
    with pytest.raises(InputError, match="was trained with --tmodel"):
        starting_model(settings.start)


def test_a_run_with_another_text_tower_saves_it(model_folder, roberta, table, tmp_path):
    given = f"--pretrained {model_folder} --tmodel {roberta} --freeze-audio --train-data {table}"
    evaluations.run("main", f"{given} --batch-size 4 --max-steps 1 --output {tmp_path}")
    model, start = open_clap.load(tmp_path), open_clap.load(model_folder)
    assert_identical(model.audio_tower.state_dict(), start.audio_tower.state_dict())
    assert model.text_tower.dim == 128
