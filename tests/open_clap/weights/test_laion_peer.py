"""Opt-in: LAION_CLAP_PYTHON names an interpreter that has the laion-clap package."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import open_clap
from tests.support import laion_peer

PYTHON = os.environ.get("LAION_CLAP_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="opt-in: set LAION_CLAP_PYTHON")


def peer(*arguments):
    return json.loads(subprocess.check_output([PYTHON, "-P", laion_peer.__file__, *arguments]))


@pytest.mark.parametrize(
    "case",
    ["HTSAT-tiny", "HTSAT-base", "PANN-14", "HTSAT-tiny aff_2d bert", "HTSAT-tiny-win-1536 - bart"],
)
def test_its_checkpoints_load_here_and_ours_load_there(case, tmp_path):
    theirs = peer("save", case, tmp_path / "theirs.pt")
    module = open_clap.CLAP_Module(device="cpu")
    module.load_ckpt(tmp_path / "theirs.pt")
    audio = module.get_audio_embedding_from_data(laion_peer.waveforms().numpy()[:, :150000])
    np.testing.assert_allclose(audio, theirs["audio"], atol=1e-5)
    np.testing.assert_allclose(
        module.get_text_embedding(laion_peer.TEXTS), theirs["text"], atol=1e-5
    )

    open_clap.export_model(module.model, tmp_path / "ours", "laion")
    again = peer("load", case, tmp_path / "ours" / "model.pt")
    for side in ("audio", "text"):
        np.testing.assert_allclose(again[side], theirs[side], atol=1e-5)


def test_the_recorded_outputs_are_its_own():
    recorded = json.loads(Path(laion_peer.__file__).with_name("laion_outputs.json").read_text())
    now = peer("record")
    assert now["layouts"] == recorded["layouts"]
    assert now["audio"] == {k: pytest.approx(v, abs=2e-3) for k, v in recorded["audio"].items()}
