import pytest
import torch
from torch.nn import functional as F

from open_clap.audio.decode import read_audio
from tests.support.runs import flags, prepare
from tests.support.sounds import PITCHES, write_sounds
from training.train import evaluate, train_step


@torch.no_grad()
def scores_one_by_one(model, paths, texts):
    def embed(clip):
        """A long one is heard at both ends."""
        windows = [clip[None, :16000], clip[None, -16000:]]
        return F.normalize(sum(model.encode_audio(torch.from_numpy(one)) for one in windows))

    audio = torch.cat([embed(read_audio(path, 16000)) for path in paths])
    return audio @ torch.cat([model.encode_text(*model.tokenizer(text)) for text in texts]).T


def test_metrics_match_a_plain_computation_that_leaves_out_the_bad_clip(table, tmp_path):
    held_out = write_sounds(tmp_path, clips=20, name="dev")
    (tmp_path / "0.wav").write_text("not audio")
    extra = f"--val-data {held_out} --eval-batch-size 7 --amodel HTSAT-nano --max-steps 1"
    state, batches, _ = prepare(flags(table, tmp_path, extra))
    for batch in batches:
        train_step(state, batch)
    metrics = evaluate(state, state.task.validation)
    assert state.task.model.training and evaluate(state, state.task.validation) == metrics

    rows = [line.split(",") for line in held_out.read_text().splitlines()[2:]]
    prompts = [f"This is a sound of {label.replace('_', ' ')}." for label in PITCHES]
    texts = [row[1] for row in rows] + prompts
    scores = scores_one_by_one(state.task.model.eval(), [tmp_path / r[0] for r in rows], texts)
    pairs, labels = scores[:, :19], torch.tensor([list(PITCHES).index(row[2]) for row in rows])
    expected = {
        "dev/num_samples": 19,
        "dev/num_bad": 1,
        "dev/text_to_audio_mean_rank": (pairs >= pairs.diag()).sum().item() / 19,
        "dev/audio_to_text_mean_rank": (pairs.diag() <= pairs.T).sum().item() / 19,
        "dev/zero_shot_acc": (scores[:, 19:].argmax(1) == labels).sum().item() / 19,
    }
    assert {key: metrics[key] for key in expected} == pytest.approx(expected)


def test_nan_embeddings_earn_no_metrics(table, tmp_path):
    state, _, _ = prepare(flags(table, tmp_path, f"--val-data {table}"))
    state.task.model.audio_projection[2].bias.data.fill_(torch.nan)
    counts = {"sounds/num_samples": 48, "sounds/num_bad": 0, "sounds/num_missing": 0}
    assert evaluate(state, state.task.validation) == counts
