import pytest
import torch

import open_clap
from tests.support.gradients_of_methods import first_gradient
from tests.support.models import tiny_model
from tests.support.ranks import spawn
from tests.support.runs import column, flags, prepare, train, weights
from training.train import compute_gradient


@pytest.fixture(scope="module")
def repeats(table):
    """Three captions in all, and each clip twice."""
    rows = (line.split(",") for line in table.read_text().splitlines()[1:13])
    path = table.with_name("repeats.csv")
    path.write_text("audio,label\n" + "".join(f"{audio},{label}\n" for audio, _, label in rows))
    return path


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Unlike its pupil, it has another rate, another clip length, and fusion."""
    torch.manual_seed(1)
    model = tiny_model(
        amodel="HTSAT-nano", enable_fusion=True, sample_rate=22050, clip_seconds=0.5, embed_dim=8
    )
    open_clap.save(model, folder := tmp_path_factory.mktemp("teacher") / "model")
    return folder


@pytest.mark.parametrize(
    "extra", ["", "--micro-batch-size 4", "--parallel fsdp --micro-batch-size 4"]
)
def test_two_ranks_give_the_gradient_of_one(repeats, teacher, tmp_path, extra):
    methods = ["", "--clap-mlploss --kappa 0.5", "--kappa 0.5", "--loss siglip", "--multi-positive"]
    methods += ["--hard-negatives 0.5", f"--teacher {teacher}", "--mixup", "--weight-noise 0.01"]
    methods += ["--loss siglip --mixup --multi-positive --gain-db 6 --noise-snr-db 10"]
    arguments, env = flags(repeats, tmp_path / "seen"), {"METHODS": "|".join(methods)}
    spawn([*arguments, *extra.split()], 2, "tests.support.gradients_of_methods", env=env)
    expected = {method: first_gradient([*arguments, *method.split()]) for method in methods}
    torch.testing.assert_close(torch.load(tmp_path / "seen"), expected, atol=1e-5, rtol=1e-5)
    assert len({one["loss"].item() for one in expected.values()}) == len(methods)
    assert expected["--loss siglip"]["logit_bias"].abs() > 1e-3
    assert expected[methods[1]]["logit_scale_t"].abs() > 1e-3


def test_a_mixture_is_of_the_two_clips_whose_captions_are_its_targets(table):
    plain, mixed = (next(prepare(flags(table, "unused", extra))[1]) for extra in ("", "--mixup"))
    partners, weights = torch.arange(12) + mixed.partner_offsets, mixed.weights[:, None]
    assert torch.equal(mixed.ids, plain.ids) and mixed.partner_offsets.all()
    expected = weights * plain.audio + (1 - weights) * plain.audio[partners]
    torch.testing.assert_close(mixed.audio, expected)


def test_a_file_in_two_sources_is_one_clip(repeats):
    extra = f"--train-data again={repeats} --global-batch-size 24"
    clips, captions = next(prepare(flags(repeats, "unused", extra))[1]).identities.T
    assert (len(clips.unique()), len(captions.unique())) == (12, 3)


def test_a_model_learns_nothing_from_itself_as_its_teacher(table, model_folder):
    extra = f"--pretrained {model_folder} --teacher {model_folder} --teacher-weight 1"
    norms = []
    for masks in ("--time-masks 0 --mel-masks 0", ""):
        state, batches, _ = prepare(flags(table, "unused", f"{extra} {masks}"))
        compute_gradient(state, next(batches))
        norms.append(state.optimizers.grad_norms()["all"])
    assert norms[0] < 1e-3 * norms[1]


def test_siglips_bias_is_learned_saved_and_left_alone_by_infonce(table, tmp_path):
    train(table, tmp_path / "a", "--loss siglip --lr 0.01")
    biases = column(tmp_path / "a", "logit_bias")
    assert biases[0] == pytest.approx(-2.485, abs=0.01) != biases[-1]
    train(table, tmp_path / "b", f"--pretrained {tmp_path / 'a'} --max-steps 2")
    assert weights(tmp_path / "b")["logit_bias"] == biases[-1]
    state, _, _ = prepare(flags(table, "unused", "--loss siglip --siglip-bias -10"))
    assert state.task.model.logit_bias == -10


def test_the_four_term_model_is_scored_by_the_mean_of_its_two_matrices(table, tmp_path):
    result = train(
        table,
        tmp_path,
        f"--clap-mlploss --val-data {table} --lr 2e-3",
    )
    model, rows = (
        open_clap.load(tmp_path),
        [r.split(",") for r in table.read_text().splitlines()[1:]],
    )
    files, captions = [table.parent / row[0] for row in rows], [row[1] for row in rows]
    a, t = model.embed_audio(files), model.embed_text(captions)
    scale_a, scale_t = model.logit_scale_a.exp(), model.logit_scale_t.exp()
    logits = (
        scale_a * a @ model.text_transform(t).T + scale_t * model.audio_transform(a) @ t.T
    ) / 2
    torch.testing.assert_close(scale_a * model.similarities(a, t), logits)
    assert model.logit_scale_t != tiny_model().logit_scale_t
    ranks = (logits >= logits.diag()[:, None]).sum(1)
    assert result["sounds/audio_to_text_mean_rank"] == pytest.approx(
        ranks.float().mean().item(), abs=0.1
    )
    labels = [row[2] for row in rows]
    firsts = [next(iter(scores)) for scores in model.classify(files, labels)]
    right = sum(first == label for first, label in zip(firsts, labels, strict=True))
    assert result["sounds/zero_shot_acc"] == pytest.approx(right / 48)
    assert not hasattr(open_clap.load(tmp_path, clap_mlploss=False), "audio_transform")
