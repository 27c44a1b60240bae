"""The loss terms `frames` and `order`."""

import json

import pytest
import torch
from torch.nn import functional as F

import open_clap
from open_clap import InputError
from tests.support.events import RATE, with_tones, write_events
from tests.support.gradients_of_methods import first_gradient
from tests.support.models import tiny_model
from tests.support.ranks import spawn
from tests.support.runs import (
    assert_identical,
    flags,
    keywords,
    prepare,
    records,
    train,
    unfinish,
    weights,
)
from training import Trainer
from training.train import compute_gradient

LOSSES = ["infonce", {"name": "frames", "weight": 3}, {"name": "order", "weight": 0.5}]


@pytest.fixture(scope="module")
def events(tmp_path_factory):
    return write_events(tmp_path_factory.mktemp("events"))


@pytest.fixture(scope="module")
def mixed(table, events):
    """Scenes, events and clips with no times, and then the flag for all three terms."""
    (config := events.with_name("terms.yaml")).write_text(json.dumps({"losses": LOSSES}))
    return f"scenes:{table} {events}::weight=1 {table} --config {config}"


def test_the_gradient_is_that_of_the_terms_written_out(mixed):
    state, batches, _ = prepare(flags(mixed, "unused", "--micro-batch-size 5"))
    batch, model = next(batches), state.task.model
    torch.nn.init.normal_(model.frame_head.output.weight, std=0.1)
    losses, trained = compute_gradient(state, batch), [*state.optimizers.parameters().values()]
    assert len(set(batch.sources.tolist())) == 3 and 0 < batch.has_swapped.sum() < 12

    audio, text, scale = model(*state.task.inputs(batch))
    logits, pairs = scale * audio @ text.T, torch.arange(12)
    expected = (F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)) / 2
    frames = model._run_with_frames(
        model.audio_input(batch.audio, batch.lengths, None, batch.stripes)
    )[1]
    for row, (phrases, swapped) in enumerate(zip(batch.phrases, batch.swapped, strict=True)):
        if phrases:
            heard = -(-batch.lengths[row] // 1600)
            cosines = frames.embeddings[row] @ model.encode_text(*model.tokenizer(phrases)).T
            chances = (frames.scale * cosines + frames.biases[row]).sigmoid()[:heard]
            truth = batch.frame_targets[row, :heard, : len(phrases)].float()
            expected += 3 * F.binary_cross_entropy(chances, truth) / 12
        if swapped:
            both = torch.cat([text[row, None], model.encode_text(*model.tokenizer([swapped]))])
            expected += 0.5 * F.cross_entropy(scale[row] * both @ audio[row], pairs[0]) / 12
    torch.testing.assert_close(losses.mean(), expected)
    gradients = [*torch.autograd.grad(expected, trained)]
    torch.testing.assert_close([one.grad for one in trained], gradients, atol=1e-5, rtol=1e-4)


def test_ranks_and_micro_batches_give_the_gradient_of_one_batch(mixed, tmp_path, parallel):
    """With micro-batches of one clip, some have no phrase and no swapped caption."""
    arguments, sizes = flags(mixed, tmp_path / "seen"), ["", "--micro-batch-size 1"]
    env = {"METHODS": "|".join(sizes)}
    spawn([*arguments, f"--parallel={parallel}"], 2, "tests.support.gradients_of_methods", env=env)
    expected = first_gradient(arguments)
    assert expected["frame_head.anchors"].norm() > 1e-3
    seen = torch.load(tmp_path / "seen")
    torch.testing.assert_close(seen, dict.fromkeys(sizes, expected), atol=1e-5, rtol=1e-4)


def test_a_run_evaluates_shows_timelines_and_resumes_bit_for_bit(mixed, events, tmp_path):
    extra = f"--examples --val-data {events} --save-every 3 --speed-factor 0.8 1.2 --bootstrap 0"
    result = train(mixed, tmp_path, extra)
    whole = weights(tmp_path)
    assert 0 < result["events/frame_map"] < 1 and "events/text_to_audio_R@1" in result
    assert {"term/frames", "term/order"} <= records(tmp_path)[0].keys()
    page = (tmp_path / "report.html").read_text()
    assert page.count('<figure class="timeline">') == 4 and "psds1" in page
    unfinish(tmp_path, keep_step=3)
    assert train(mixed, tmp_path, extra) == result
    assert_identical(weights(tmp_path), whole)


def test_order_is_learned(table, tmp_path):
    model = tiny_model()
    clips = [
        {
            "audio": with_tones(1, [(0.1, 0.4, one), (0.6, 0.9, other)], seed=seed),
            "sample_rate": RATE,
            "caption": caption,
        }
        for seed in range(8)
        for one, other, caption in (
            ("low_hum", "high_whistle", "a, then z"),
            ("high_whistle", "low_hum", "z, then a"),
        )
    ]
    steps = {"max_steps": 60, "lr": 3e-3, "save_frequency": 0}
    Trainer(**keywords(clips, tmp_path, model=model, losses=["order"], **steps)).fit()
    first, *_, last = records(tmp_path)
    assert first["loss"] > 0.6 and last["loss"] < 0.1


def test_the_detect_config_trains_the_head_alone(table, model_folder, tmp_path):
    data = {"train_data": f"scenes:{table}", "output": tmp_path / "run", "report_to": ""}
    trainer = Trainer(
        config="detect", pretrained=model_folder, max_steps=3, warmup=1, workers=0, **data
    )
    trainer.fit()
    base, tuned = open_clap.load(model_folder).state_dict(), weights(tmp_path / "run")
    assert_identical({name: tuned[name] for name in base}, base)
    assert tuned["frame_head.output.weight"].norm() > 0

    # Tuned further without its term, the head stays.
    Trainer(**keywords(table, tmp_path / "more", model=trainer.model, max_steps=1)).fit()
    assert_identical(weights(tmp_path / "more")["frame_head.anchors"], tuned["frame_head.anchors"])
    assert "no loss term trains the frame head" in (tmp_path / "more" / "out.log").read_text()
    with pytest.raises(InputError, match="no loss term would train the new frame head"):
        Trainer(**keywords(table, tmp_path / "new", frame_head=True)).fit()


def test_a_users_term_can_read_frames(table, tmp_path):
    def steady(pairs, config):
        return pairs.frame_embeddings.diff(dim=1).square().mean((1, 2))

    steady.reads = "frames"
    with pytest.raises(InputError, match="reads frames: add --frame-head"):
        Trainer(**keywords(f"scenes:{table}", tmp_path, losses=[steady])).fit()
    Trainer(
        **keywords(f"scenes:{table}", tmp_path, model=tiny_model(), losses=[steady, "frames"])
    ).fit()
    assert records(tmp_path)[0]["term/steady"] > 0
