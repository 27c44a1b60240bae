import shutil

import pytest
import torch

import open_clap
from open_clap import InputError
from tests.support.evaluations import run
from tests.support.ranks import spawn
from tests.support.runs import assert_identical, column, flags, prepare, train, weights
from training.cli.main import main
from training.train import train_step

PLAIN_STEPS = "--optimizer sgd --wd 0 --warmup 0 --schedule constant"


def flat(state):
    return torch.cat([one.detach().flatten() for one in state.optimizers.parameters().values()])


def test_the_average_is_evaluated_saved_and_exported(table, tmp_path):
    extra = f"--ema-decay 0.3 --lr 0.01 --save-every 1 --val-data {table}"
    result = train(table, run_folder := tmp_path / "run", extra)
    expected = prepare(flags(table, "unused"))[0].task.model.state_dict()
    for step, path in enumerate(sorted(run_folder.glob("checkpoints/step_*"))):
        decay = min(0.3, (1 + step) / (10 + step))
        for name, one in open_clap.load(path).state_dict().items():
            expected[name] = decay * expected[name] + (1 - decay) * one
    main(
        f"export --pretrained {run_folder} --ema --format open_clap --output {tmp_path}/ema".split()
    )
    for model in (open_clap.load(path, ema=True), open_clap.load(tmp_path / "ema")):
        torch.testing.assert_close(model.state_dict(), expected)
    alone = run("retrieval", f"--pretrained {run_folder}/model-ema --val-data {table}")
    assert result["sounds-ema/loss"] == pytest.approx(alone["sounds/loss"]) != result["sounds/loss"]

    train(table, plain := tmp_path / "plain", "--lr 0.01")
    assert_identical(weights(run_folder), weights(plain))
    for source in (plain, plain / "checkpoints" / "step_000000006"):
        with pytest.raises(InputError, match="--ema-decay"):
            open_clap.load(source, ema=True)


def test_a_fork_that_adds_an_average_starts_it_from_its_weights(table, tmp_path):
    train(table, tmp_path / "a", "--lr 0.01")
    train(table, tmp_path / "b", f"--fork-from {tmp_path}/a --max-steps 7 --lr 0 --ema-decay 0.9")
    assert_identical(open_clap.load(tmp_path / "b", ema=True).state_dict(), weights(tmp_path / "a"))


def test_weight_noise_is_there_for_the_gradient_alone(table):
    state, batches, _ = prepare(flags(table, "unused", "--weight-noise 0.05 --lr 0"))
    before, seen = flat(state), []
    state.task.model.register_forward_pre_hook(lambda *_: seen.append(flat(state) - before))
    for _ in range(2):
        train_step(state, next(batches))
    assert [one[one != 0].std().item() for one in seen] == pytest.approx([0.05] * 2, rel=0.02)
    assert not torch.equal(*seen) and torch.equal(flat(state), before)


def test_gradient_noise_is_annealed_and_not_clipped(table):
    extra = f"{PLAIN_STEPS} --lr 1e-3 --gradient-noise 4 --grad-clip-norm 1e-3"
    state, batches, _ = prepare(flags(table, "unused", extra))
    for step in range(3):
        before = flat(state)
        train_step(state, next(batches))
        variance = ((flat(state) - before) / 1e-3).var()
        assert variance == pytest.approx(4 / (1 + step) ** 0.55, rel=0.03)


def test_a_resume_is_exact_with_every_method_on(table, tmp_path, parallel):
    """An epoch has four steps, so the runs go on from before the freeze and from after it."""
    extra = f"--parallel {parallel} --max-steps 8 --save-every 3 --freeze-text-after 1 --mixup"
    extra += " --ema-decay 0.9 --weight-noise 1e-3 --gradient-noise 1e-6 --optimizer muon"
    extra += f" --gain-db 3 --noise-snr-db 20 --multi-positive --val-data {table} --val-every 5"
    extra += " --bootstrap 0 --clip-seconds 0.3"
    spawn(flags(table, whole := tmp_path / "whole", extra), processes=2)
    for lost in (["8"], ["8", "6"]):
        resumed = shutil.copytree(whole, tmp_path / str(len(lost)))
        for name in ["model", "model-ema", *(f"checkpoints/step_00000000{step}" for step in lost)]:
            shutil.rmtree(resumed / name)
        spawn(flags(table, resumed, extra), processes=2)
        assert column(resumed, "loss") == column(whole, "loss")
        for ema in (False, True):
            assert_identical(
                *(open_clap.load(one, ema=ema).state_dict() for one in (resumed, whole))
            )
    states = [
        open_clap.load(path).state_dict() for path in sorted(whole.glob("checkpoints/step_*"))
    ]
    for name, moving in (
        ("text_tower.embedding.weight", False),
        ("text_projection.0.weight", True),
    ):
        assert not torch.equal(states[0][name], states[1][name])
        assert torch.equal(states[1][name], states[2][name]) != moving
