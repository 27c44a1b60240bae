"""LAION-CLAP's command lines."""

import io
import json
import os
from pathlib import Path

import pytest
import torch

import open_clap
from open_clap import InputError
from open_clap.errors import flag
from open_clap.weights.laion_import import laion_name
from tests.support.evaluations import run
from tests.support.models import tiny_encoder
from tests.support.ranks import spawn
from tests.support.runs import column, flags, launch, records, saved_steps, train
from tests.support.sounds import tone, write_wav
from tests.support.sources import write_files, write_tar
from training.settings.flags import parse_command, parse_settings
from training.settings.laion import NOT_NEEDED, NOT_NEEDED_WITH_VALUE
from training.settings.parser import Parser
from training.settings.sections import flatten

TRAINING = """--save-frequency 5 --save-top-performance 3 --save-most-recent
--dataset-type=webdataset --precision=fp32 --batch-size=96 --lr=1e-4 --wd=0.0 --epochs=45
--workers=6 --use-bn-sync --amodel HTSAT-tiny --tmodel roberta --warmup 3200 --report-to wandb
--wandb-notes N --datasetnames Clotho audiocaps BBCSoundEffects MACS
--full-train-dataset BBCSoundEffects --exclude-eval-dataset MACS
--datasetinfos train unbalanced_train --top-k-checkpoint-select-dataset=Clotho-test
--top-k-checkpoint-select-metric=mAP@10 --openai-model-cache-dir C --logs L --seed 3407
--remotedata --gather-with-grad --optimizer adam --data-filling repeatpad --data-truncating fusion
--enable-fusion --fusion-type aff_2d --pretrained-audio HTSAT-fullset-imagenet-map=0.467.ckpt"""
PROBE = """--save-frequency 50 --save-top-performance 3 --save-most-recent
--dataset-type=webdataset --precision=fp32 --warmup 0 --batch-size=160 --lr=1e-4 --wd=0.1
--epochs=100 --workers=4 --use-bn-sync --freeze-text --amodel PANN-14 --tmodel roberta
--report-to wandb --wandb-notes N --datasetnames esc50 --datasetinfos train --seed 3407
--remotedata --logs L --gather-with-grad --lp-loss=ce --lp-metrics=acc --lp-lr=1e-4 --lp-mlp
--class-label-path=ESC50_class_labels_indices_space.json --openai-model-cache-dir C
--pretrained=RUN/checkpoints --data-filling repeatpad --data-truncating rand_trunc
--optimizer adam"""
EVERY_FLAG = """--dataset-type=webdataset --datasetpath=D --datasetnames=a --datasetinfos=train
--full-train-dataset=a --exclude-eval-dataset=a --dataset-proportion=0.5 --remotedata
--class-label-path=c.json --train-num-samples=9 --val-num-samples=9 --workers=2 --prefetch-factor=2
--train-data=t --val-data=v --train-ipc=i --val-ipc=i --data-filling=repeat --data-truncating=fusion
--text-augment-selection=all --amodel=PANN-14 --tmodel=transformer --enable-fusion
--fusion-type=None --pretrained= --pretrained-audio= --freeze-text --freeze-text-after=-1
--force-quick-gelu --openai-model-cache-dir=C --optimizer=sgd --lr=1 --beta1=0.5 --beta2=0.5 --eps=1
--wd=1 --momentum=0.5 --warmup=1 --epochs=1 --batch-size=2 --precision=fp16 --seed=1 --split-opt
--lr-new=1 --beta1-new=0.5 --beta2-new=0.5 --eps-new=1 --wd-new=1 --momentum-new=0.5
--lr-pretrained=1 --beta1-pretrained=0.5 --beta2-pretrained=0.5 --eps-pretrained=1 --wd-pretrained=1
--momentum-pretrained=0.5 --clap-mlploss --kappa=1 --local-loss --gather-with-grad --dist-url=env://
--dist-backend=nccl --use-bn-sync --ddp-static-graph --no-set-device-rank --horovod --logs=L
--name=n --resume= --save-frequency=2 --save-most-recent --save-top-performance=1
--top-k-checkpoint-select-dataset=a --top-k-checkpoint-select-metric=m --copy-codebase
--report-to=all --wandb-notes=N --wandb-id=i --log-local --debug --val-frequency=2 --no-eval
--parallel-eval --lp-mlp --lp-freeze --lp-act=None --lp-loss=ce --lp-metrics=acc --lp-lr=1 --mixup
--sleep=1 --skip-scheduler --pretrained-text= --csv-separator=, --csv-img-key=k --csv-caption-key=k
--imagenet-val=p --imagenet-v2=p --zeroshot-frequency=1 --pretrained-image --lock-image
--lock-image-unlocked-groups=1 --lock-image-freeze-bn-stats --C=1 --trace --torchscript"""


def test_all_105_flags_parse_and_each_has_an_effect_or_a_note(capsys):
    assert len({word.partition("=")[0] for word in EVERY_FLAG.split()}) == 105
    changed, defaults = flatten(parse_settings(EVERY_FLAG.split())), flatten(parse_settings([]))
    notes = capsys.readouterr().err
    for name in (*NOT_NEEDED, *NOT_NEEDED_WITH_VALUE):
        assert notes.count(f"note: {flag(name)} is not needed: ") == 1
    idle = {"--fusion-type", "--freeze-text-after", "--dist-url", "--resume"}
    for word in EVERY_FLAG.split():
        given = word.partition("=")[0]
        name = {"--no-eval": "eval", "--horovod": "parallel"}.get(
            given, given[2:].replace("-", "_")
        )
        assert given in idle or given in notes or changed[name] != defaults[name], given
    # A command with no settings at all still takes them.
    assert parse_command(EVERY_FLAG.split(), Parser(), ())[1] == {}


def test_help_shows_none_of_the_flags_that_are_not_needed(capsys):
    with pytest.raises(SystemExit):
        parse_settings(["--help-all"])
    words = set(capsys.readouterr().out.split())
    assert "--kappa" in words and not words & {*map(flag, NOT_NEEDED), "--C", "--lp-mlp"}
    assert not Path(open_clap.__file__).parents[1].joinpath("evaluate").exists()


def test_help_leads_with_twenty_flags(capsys):
    with pytest.raises(SystemExit):
        parse_settings(["--help"])
    lines = capsys.readouterr().out.splitlines()
    shown = [line.split()[0] for line in lines if line.startswith("  --")]
    assert shown[:4] == ["--help-all", "--config", "--train-data", "--val-data"]
    assert len(shown[2:]) == 20


def test_the_flags_that_stand_for_settings(table, tmp_path, monkeypatch):
    extra = f"--val-data {table} --no-eval --copy-codebase --save-most-recent --save-frequency 0"
    train(table, folder := tmp_path / "run", f"{extra} --max-steps 14")
    assert not records(folder, "results") and saved_steps(folder) == [12, 14]
    assert (folder / "code" / "training" / "main.py").is_file()
    assert parse_settings(["--resume", str(folder)]).run.output == str(folder)
    checkpoint = str(folder / "checkpoints" / "step_000000012")
    arguments = flags(table, tmp_path / "again", f"--resume {checkpoint} --max-steps 14")
    spawn(arguments)
    assert column(tmp_path / "again", "loss") == column(folder, "loss")[12:]
    assert parse_settings(["--logs", "none"]).loop.save_frequency == 0
    monkeypatch.setattr(os, "environ", {})
    parse_settings(["--dist-url", "tcp://first:2345"])
    assert os.environ == {"MASTER_ADDR": "first", "MASTER_PORT": "2345"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"--resume {__file__}", "--pretrained starts a new run"),
        ("--resume nowhere", "no such run folder"),
        ("--dist-url file:///shared", "env:// or tcp"),
        ("--pretrained openai", "CLIP weights"),
    ],
)
def test_what_cannot_carry_over_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        parse_settings(arguments.split())


@pytest.fixture
def bucket(s3, tmp_path, monkeypatch, published):
    """Shards in LAION's layout in a local S3 bucket, offline W&B, and a narrow RoBERTa."""
    published("roberta-base")
    # A folder of that name wins over the Hub.
    tiny_encoder(tmp_path / "roberta-base", "roberta")
    splits = {"Clotho": ("train", "valid", "test"), "audiocaps": ("train", "valid", "test")}
    splits |= dict.fromkeys(("BBCSoundEffects", "MACS", "esc50"), ("train", "test"))
    for dataset, split in [(name, split) for name in splits for split in splits[name]]:
        members, count = [], 2 if dataset == "esc50" else 1 + (split != "train")
        for clip in range(count):
            write_wav(
                audio := io.BytesIO(), tone(300 + 900 * clip, 1 + 10 * (clip == 1), 8000), 8000
            )
            notes = {"text": [f"{dataset} {clip}"], "tag": [("dog", "sea waves")[clip % 2]]}
            members += [(f"{clip}.wav", audio.getvalue()), (f"{clip}.json", notes)]
        write_tar(tmp_path / "bucket" / dataset / split / "0.tar", members)
        write_files(
            tmp_path / "bucket" / dataset / split, {"sizes.json": json.dumps({"0.tar": count})}
        )
    s3(tmp_path / "bucket", "s3://s-laion-audio/webdataset_tar")
    monkeypatch.setenv("PYTHONPATH", str(Path(open_clap.__file__).parents[1]))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.big
def test_the_published_training_script_runs_on_two_processes(bucket):
    tower = open_clap.create_model(open_clap.model_config(tmodel="text-transformer")).audio_tower
    names = {
        name: laion_name(f"audio_tower.{name}", "HTSAT-tiny", None) for name in tower.state_dict()
    }
    state = {
        names[n].replace("audio_branch", "sed_model"): t for n, t in tower.state_dict().items()
    }
    torch.save({"state_dict": state}, "HTSAT-fullset-imagenet-map=0.467.ckpt")
    smaller = ["--batch-size=2", "--epochs=1", "--workers=1"]
    ended = launch(["--", *TRAINING.split(), *smaller], processes=2, cwd=bucket)
    result, (folder,) = json.loads(ended.stdout), bucket.glob("L/*")
    assert ended.stderr.count("note: --gather-with-grad is not needed") == 1
    sets = {key.split("/")[0] for key in result if "/" in key}
    assert sets == {"Clotho-valid", "Clotho-test", "audiocaps-valid", "audiocaps-test", "all"}
    assert (folder / "checkpoints" / "best").is_dir() and len([*folder.glob("wandb/*/*.wandb")])
    assert {key for key in records(folder)[0] if key.startswith("share/")} == {
        *(f"share/{name}-train" for name in ("Clotho", "audiocaps", "BBCSoundEffects", "MACS")),
        "share/BBCSoundEffects-test",
    }
    tuned = open_clap.load(folder).audio_tower.patch_embedding.weight
    torch.testing.assert_close(tuned, tower.patch_embedding.weight, atol=1e-6, rtol=0)


@pytest.mark.big
def test_the_published_probe_script_runs_on_two_processes(bucket):
    model = open_clap.create_model(open_clap.model_config(amodel="PANN-14"))
    open_clap.export_model(model, "RUN/checkpoints", "laion")
    Path("RUN/checkpoints/model.pt").rename("RUN/checkpoints/epoch_5.pt")
    Path("ESC50_class_labels_indices_space.json").write_text('{"sea waves": 1, "dog": 0}')
    arguments = [*PROBE.split(), "--batch-size=1", "--epochs=1", "--workers=1"]
    result = json.loads(spawn(arguments, 2, "training.lp_main").stdout)
    assert [row["checkpoint"] for row in result["checkpoints"]] == ["epoch_5.pt"]
    assert result["esc50-test/num_samples"] == 2 and "esc50-test/map" not in result
    (folder,) = bucket.glob("L/*/epoch_5")
    assert open_clap.load_probe(folder).classes == ("dog", "sea waves")
    assert column(folder, "lr/head") == [1e-4] and len([*folder.glob("wandb/*/*.wandb")])


def test_an_evaluation_takes_training_flags_and_logs_to_a_named_run(
    table, model_folder, tmp_path, capsys
):
    arguments = f"--pretrained {model_folder} --val-data {table} --lr 1 --epochs 3 --local-loss"
    run("zero_shot", f"{arguments} --logs {tmp_path} --name mine --report-to tensorboard")
    assert "this command has no use for --lr, --epochs" in capsys.readouterr().err
    assert (tmp_path / "mine" / "zero_shot.json").exists()
    assert (
        b"sounds/zero_shot_acc" in next((tmp_path / "mine" / "tensorboard").iterdir()).read_bytes()
    )
