"""A LoRA run's checkpoints hold what it changed, and name the rest."""

import shutil

import pytest
import torch

import open_clap
from open_clap import InputError
from open_clap.weights.checkpoint import read_state, stored_tensors
from tests.support.models import tiny_encoder, tiny_model
from tests.support.ranks import spawn
from tests.support.runs import assert_identical, flags, pretrain, train, unfinish, weights
from training.settings.flags import parse_settings

LAST = "checkpoints/step_000000006"
LORA = "--lora-rank 2 --save-every 3 --lr 0.01"


@pytest.fixture
def run(table, model_folder, tmp_path):
    shutil.copytree(model_folder, tmp_path / "start")
    train(table, tmp_path / "run", f"--pretrained {tmp_path / 'start'} {LORA}")
    return tmp_path / "run"


def test_the_frozen_weights_are_stored_once(run):
    (base,) = run.glob("base-*.safetensors")
    assert base.name[5:17] == read_state(run / LAST)["base"]["fingerprint"][:12]
    in_towers = [name for name in stored_tensors(run / LAST) if "_tower." in name]
    assert in_towers and all("lora_" in name for name in in_towers)
    assert_identical(open_clap.load(run / LAST).state_dict(), weights(run))


def test_a_moved_checkpoint_takes_its_base_only_if_that_is_unchanged(run, tmp_path):
    moved = shutil.copytree(run / LAST, tmp_path / "far" / "away" / "adapter")
    assert_identical(open_clap.load(moved).state_dict(), weights(run))

    shutil.rmtree(tmp_path / "start")
    torch.manual_seed(1)
    open_clap.save(tiny_model(), tmp_path / "start")
    with pytest.raises(InputError, match=r"unchanged in .*start: copy base-\w+\.safetensors"):
        open_clap.load(moved)
    shutil.copy(*run.glob("base-*"), moved)
    assert_identical(open_clap.load(moved).state_dict(), weights(run))


def test_a_base_in_another_format_is_found_too(table, published, tmp_path):
    """transformers splits HTS-AT's queries, keys and values."""
    published("roberta-base")
    text = {"tmodel": tiny_encoder(tmp_path / "roberta", "roberta"), "text_pooling": "pooler"}
    model = open_clap.create_model(open_clap.model_config(**text))
    open_clap.export_model(model, tmp_path / "start", "transformers")
    arguments = f"--pretrained {tmp_path}/start --train-data {table} --output {tmp_path}/run"
    steps = "--lora-rank 2 --max-steps 1 --warmup 1 --batch-size 2 --workers 0 --no-kernels"
    pretrain(parse_settings([*arguments.split(), *steps.split()]))
    next(tmp_path.glob("run/base-*")).unlink()
    loaded = open_clap.load(tmp_path / "run/checkpoints/step_000000001")
    assert_identical(loaded.state_dict(), weights(tmp_path / "run"))


@pytest.mark.parametrize("lost", ["start", "base"])
def test_a_resume_is_exact_with_either_copy_of_the_base(run, table, tmp_path, lost):
    expected, (base,) = weights(run), run.glob("base-*")
    content = base.read_bytes()
    unfinish(run, keep_step=3)
    if lost == "start":
        shutil.rmtree(tmp_path / "start")
    else:
        base.write_bytes(content[:-4] + b"\1\2\3\4")
    train(table, run, f"--pretrained {tmp_path / 'start'} {LORA}")
    assert_identical(weights(run), expected)
    assert base.read_bytes() == content


def test_a_sharded_fork_takes_the_base_and_not_its_own_start(table, tmp_path):
    # A fork with another seed draws other frozen weights, which the checkpoint's must replace.
    train(table, fresh := tmp_path / "fresh", f"{LORA} --max-steps 3")
    spawn(
        flags(table, fork := tmp_path / "fork", f"--fork-from {fresh} --seed 1 --parallel fsdp"), 2
    )
    name = "audio_tower.stem.0.weight"
    assert_identical(weights(fork)[name], weights(fresh)[name])
    assert [one.name for one in fork.glob("base-*")] == [one.name for one in fresh.glob("base-*")]
