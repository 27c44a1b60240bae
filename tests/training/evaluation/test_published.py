"""The published model on real recordings, against figures measured with transformers."""

import pytest
import torch

from open_clap.model import CLAP
from tests.support.evaluations import run
from tests.support.models import FUSED


@pytest.fixture(scope="module", autouse=True)
def each_clip_computed_once(published):
    """The three evaluations hear the same 240 clips, which takes minutes."""
    published(FUSED)
    real, known = CLAP.project_clips, {}

    def remembered(model, audio, lengths, views, stripes=None):
        assert views is None and stripes is None
        keys = [
            hash(row[:length].numpy().tobytes()) for row, length in zip(audio, lengths, strict=True)
        ]
        if not known.keys() >= set(keys):
            known.update(zip(keys, real(model, audio, lengths, None), strict=True))
        return torch.stack([known[key] for key in keys])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CLAP, "project_clips", remembered)
        yield


def test_zero_shot_against_ten_and_fifty_labels(recordings):
    table, classes = recordings / "esc10" / "all.csv", recordings / "esc10" / "esc50_classes.json"
    sets = f"{table} fifty={table}::class-label-path={classes}"
    result = run("zero_shot", f"--pretrained {FUSED} --val-data {sets}")
    assert (result["all/num_classes"], result["fifty/num_classes"]) == (10, 50)
    assert result["all/zero_shot_acc"] * 240 == pytest.approx(233, abs=2)
    assert result["fifty/zero_shot_acc"] * 240 == pytest.approx(214, abs=2)


def test_a_frozen_probe_converges_with_its_defaults(recordings, tmp_path):
    data = f"--train-data {recordings}/esc10/train.csv --val-data {recordings}/esc10/test.csv"
    result = run("linear_probe", f"--pretrained {FUSED} {data} --lp-freeze --output {tmp_path}")
    assert result["test/num_samples"] == 80 and result["test/acc"] >= 0.97
