"""The published model on real recordings, against figures measured with transformers."""

import pytest

from tests.support.evaluations import run
from tests.support.models import FUSED


@pytest.fixture(scope="module", autouse=True)
def downloaded(published):
    published(FUSED)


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
