"""The released flags learn what they did in the release. Change the code, not the curves."""

import json
from pathlib import Path

import pytest
import torch

from tests.formats import curves

RELEASED = json.loads((Path(__file__).parent / "released_curves.json").read_text())


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return curves.write_inputs(tmp_path_factory.mktemp("inputs"))


@pytest.mark.parametrize("name", curves.NAMES)
def test_a_short_run_gives_the_released_curve_and_model(name, inputs, tmp_path):
    torch.manual_seed(0)
    found = curves.record(name, *inputs, tmp_path / "run", "--long-clips=centre")
    expected = RELEASED[name]
    assert found["loss"] == pytest.approx(expected["loss"], abs=1e-5)
    assert found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-3)
    assert found["outputs"] == pytest.approx(expected["outputs"], abs=1e-4)
