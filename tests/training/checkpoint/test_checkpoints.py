import json
import pickle
import shutil
import sys

import pytest
import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import _MEM_FORMAT_ENCODING

import open_clap
from open_clap import InputError
from open_clap.weights.checkpoint import checksums, fill_from_checkpoint, stored_tensors
from tests.support.models import tiny_encoder
from tests.support.ranks import spawn
from tests.support.runs import (
    assert_identical,
    column,
    flags,
    pretrain,
    records,
    saved_steps,
    snapshot,
    train,
    weights,
)
from training.checkpoint.retention import _select
from training.settings.flags import parse_settings
from training.settings.sections import KeepingConfig

FAULTY = "tests.support.faulty_main"


def test_training_goes_on_while_a_checkpoint_is_written_and_does_not_leak_into_it(table, tmp_path):
    spawn(
        flags(table, tmp_path / "slow", "--save-every 3"), 1, FAULTY, env={"FAULT": "slow-disk@3"}
    )
    assert (tmp_path / "slow" / "went_on").read_text() == "True"
    spawn(flags(table, tmp_path / "stopped"), 1, FAULTY, env={"FAULT": "SIGTERM@3"})
    models = (open_clap.load(run / "checkpoints" / "step_000000003") for run in tmp_path.iterdir())
    assert_identical(*(model.state_dict() for model in models))


def test_elapsed_time_makes_all_ranks_save_but_not_for_good(table, tmp_path):
    spawn(flags(table, tmp_path, "--save-every 2 --save-minutes 1e-9 --parallel fsdp"), 2)
    assert saved_steps(tmp_path) == [2, 4, 5, 6]
    last = open_clap.load(tmp_path / "checkpoints" / "step_000000006")
    assert_identical(last.state_dict(), weights(tmp_path))


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_a_full_disk_stops_the_run_and_leaves_earlier_checkpoints_whole(table, tmp_path, parallel):
    if parallel == "fsdp" and sys.version_info >= (3, 13) and torch.__version__ < "2.12":
        pytest.skip("this torch cannot pass a writer's error between ranks on this Python")
    arguments = flags(table, tmp_path, f"--save-every 2 --keep-checkpoints 1 --parallel {parallel}")
    result = spawn(arguments, 2, FAULTY, status=2, env={"FAULT": "full-disk@6"})
    assert "cannot write" in result.stderr and "File too large" in result.stderr
    (left,) = (tmp_path / "checkpoints").iterdir()
    assert f"Resuming from step {left.name[-1]}" in spawn(arguments, 2).stderr


@pytest.mark.parametrize(
    ("choice", "sign"),
    [("loss", -1), ("loss --top-k-checkpoint-select-mode max", 1), ("text_to_audio_mAP@10", 1)],
)
def test_the_best_and_the_newest_are_kept_across_a_resume(table, tmp_path, choice, sign):
    extra = f"--val-data {table} --val-every 1 --max-steps 9 --save-every 4 --keep-checkpoints 2"
    extra += " --no-examples --eval-batch-size 48"
    extra += f" --lr 0.02 --save-top-performance 2 --top-k-checkpoint-select-metric {choice}"
    spawn(flags(table, tmp_path, extra), 1, FAULTY, env={"FAULT": "SIGTERM@5"})
    train(table, tmp_path, extra)
    scores = {
        r["step"]: sign * r[f"sounds/{choice.split()[0]}"] for r in records(tmp_path, "results")
    }
    best = sorted(scores, key=lambda step: -scores[step])[:2]
    assert len(scores) == 9 and saved_steps(tmp_path) == sorted({*best, 8, 9})
    assert (tmp_path / "checkpoints" / "best").resolve().name == f"step_{best[0]:09d}"


def test_the_score_is_an_exact_set_and_a_key_or_its_ending():
    metrics = ("text_to_audio_mAP@10", "audio_to_text_mAP@10", "audio_to_text_mAP@10_laion")
    keys = [f"{name}/{metric}" for name in ("a", "aa", "all") for metric in metrics]
    keys += ["a/zero_shot_acc", "aa/zero_shot_acc"]

    def select(name, metric):
        choice = {"top_k_checkpoint_select_dataset": name, "top_k_checkpoint_select_metric": metric}
        return _select(KeepingConfig(**choice), keys)

    assert select("a", "mAP@10") == keys[:2] and select("all", "_mAP@10") == keys[6:8]
    assert select("all", "acc") == keys[-2:] and select("aa", metrics[1]) == [keys[4]]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("", "need --val-data"),
        ("--top-k-checkpoint-select-dataset sound", "sound is not all, nor one of sounds"),
        ("--top-k-checkpoint-select-metric AP@10", "AP@10 is none of the metrics of all"),
    ],
)
def test_a_score_that_will_not_exist_is_refused_at_the_start(table, tmp_path, extra, message):
    with pytest.raises(InputError, match=message):
        train(
            table, tmp_path, f"--save-top-performance 1 {extra and f'{extra} --val-data {table}'}"
        )
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def parent(table, tmp_path_factory):
    run = tmp_path_factory.mktemp("parent")
    train(table, run, "--save-every 3 --lr 3e-3")
    return run


def fork(source, output, extra=""):
    return pretrain(parse_settings(f"--fork-from {source} --output {output} {extra}".split()))


def test_a_fork_with_no_changes_repeats_its_parent_and_leaves_it_alone(parent, tmp_path):
    before = snapshot(parent)
    fork(parent / "checkpoints" / "step_000000003", tmp_path, "--device cpu")
    assert column(tmp_path, "step") == [4, 5, 6] and snapshot(parent) == before
    assert_identical(weights(tmp_path), weights(parent))


def test_a_fork_takes_any_settings_and_outlives_its_parent(parent, tmp_path):
    source, run = shutil.copytree(parent, tmp_path / "source"), tmp_path / "fork"
    extra = "--epochs 2 --batch-size 8 --optimizer sgd --momentum 0.9 --split-opt --device cpu"
    arguments = f"--fork-from {source} --output {run} {extra}".split()
    assert "start from zero" in spawn(arguments, 1, FAULTY, env={"FAULT": "SIGTERM@8"}).stderr
    shutil.rmtree(source)
    fork(source, run, extra)
    assert column(run, "step") == list(range(7, 13)) and "lr/new" in records(run)[0]


@pytest.mark.parametrize(
    ("extra", "message"),
    [("", "is at step 6, and this run ends at 6"), ("--embed-dim 8", "holds another model")],
)
def test_a_fork_that_cannot_work_is_refused(parent, tmp_path, extra, message):
    with pytest.raises(InputError, match=message):
        fork(parent, tmp_path, extra)
    with pytest.raises(InputError, match="is not a checkpoint"):
        fork(tmp_path / "absent", tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "tensor"),
    [
        ({"num_hidden_layers": 3}, "layer.2."),
        ({"num_hidden_layers": 1}, "layer.1."),
        ({"type_vocab_size": 3}, "token_type_embeddings"),
    ],
)
def test_a_resume_is_refused_if_its_encoder_has_changed(published, table, tmp_path, change, tensor):
    published("bert-base-uncased")
    encoder, run = tmp_path / "encoder", tmp_path / "run"
    extra = f"--tmodel {tiny_encoder(encoder, 'bert')} --max-steps 2"
    train(table, run, extra)
    # As if it had been killed after its last checkpoint.
    shutil.rmtree(run / "model")
    before = snapshot(run / "checkpoints")
    tiny_encoder(encoder, "bert", **change)
    with pytest.raises(InputError, match=f"step_000000002 holds another model.*{tensor}"):
        train(table, run, extra)
    assert snapshot(run / "checkpoints") == before and not (run / "model").exists()


@pytest.mark.parametrize("through_getattr", [False, True])
def test_loading_a_checkpoint_runs_nothing_that_it_names(parent, tmp_path, through_getattr):
    class Payload:
        def __reduce__(self):
            if through_getattr:
                return getattr, (torch.Size, "__subclasses__")
            return open, (str(tmp_path / "ran"), "w")

    copy = shutil.copytree(parent / "checkpoints" / "step_000000003", tmp_path / "copy")
    (copy / ".metadata").write_bytes(pickle.dumps(Payload()))
    state = json.loads((copy / "state.json").read_text()) | {"checksums": checksums(copy)}
    (copy / "state.json").write_text(json.dumps(state))
    with pytest.raises(InputError, match="which will not be run"):
        open_clap.load(copy)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "reduce",
    [lambda x, _: (getattr, (type(x), x.name)), lambda x, _: (type(x), (x.value,))],
    ids=["as Python 3.11.2 does", "as later ones do"],
)
def test_a_checkpoint_opens_however_its_python_pickled_enums(table, tmp_path, monkeypatch, reduce):
    monkeypatch.setattr(_MEM_FORMAT_ENCODING, "__reduce_ex__", reduce)
    train(table, tmp_path, "--max-steps 1")
    loaded = open_clap.load(tmp_path / "checkpoints" / "step_000000001")
    assert_identical(loaded.state_dict(), weights(tmp_path))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.complex64, torch.float8_e5m2])
def test_a_checkpoint_gives_back_a_plugins_tensor_of_any_type(tmp_path, dtype):
    tensor = torch.arange(4).to(dtype)
    dcp.save({"codes": tensor}, checkpoint_id=tmp_path, no_dist=True)
    found = {"codes": torch.empty_like(stored_tensors(tmp_path)["codes"], device="cpu")}
    fill_from_checkpoint(found, tmp_path)
    assert (found["codes"].dtype, found["codes"].tolist()) == (dtype, [0, 1, 2, 3])
