import json
import math

import numpy as np
import pytest
from scipy.linalg import sqrtm
from scipy.spatial.distance import pdist
from sklearn.metrics.pairwise import rbf_kernel

import open_clap
from open_clap import InputError, fad, kad
from training.cli.main import main


def frechet(a, b):
    first, second = np.cov(a.T), np.cov(b.T)
    spreads = np.trace(first + second - 2 * sqrtm(first @ second).real)
    return np.square(a.mean(0) - b.mean(0)).sum() + spreads


@pytest.mark.parametrize(("clips", "warns"), [(200, False), (12, True)])
def test_fad_is_scipys(clips, warns, caplog):
    random = np.random.RandomState(0)
    a, b = random.randn(300, 16) @ random.randn(16, 16), random.randn(clips, 16) + 0.3
    assert fad(a, b) == pytest.approx(frechet(a, b), rel=1e-6)
    assert ("too few for FAD" in caplog.text) == warns
    assert fad(a, a) == pytest.approx(0, abs=1e-9)


def test_kad_of_a_case_worked_by_hand():
    """The reference's one distance is 1. Across the sets, the distances are 1, 3, 0 and 2."""
    k = [math.exp(-(distance**2) / 2) for distance in range(4)]
    assert kad([[0], [1]], [[1], [3]]) == pytest.approx(100 * (k[1] + k[2] - sum(k) / 2))


@pytest.mark.parametrize("bandwidth", [None, 2.0])
def test_kad_in_blocks_is_that_of_whole_kernel_matrices(bandwidth, monkeypatch):
    monkeypatch.setattr("open_clap.scores.AT_ONCE", 32)
    random = np.random.RandomState(0)
    a, b = random.randn(70, 8), 1.5 * random.randn(50, 8)
    gamma = 0.5 / (bandwidth or np.median(pdist(a))) ** 2
    within = sum(rbf_kernel(x, gamma=gamma)[~np.eye(len(x), dtype=bool)].mean() for x in (a, b))
    expected = 100 * (within - 2 * rbf_kernel(a, b, gamma=gamma).mean())
    assert kad(a, b, bandwidth) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("a", "message"),
    [
        (np.ones((1, 2)), "with 2 clips"),
        (np.ones((3, 5)), "different models"),
        (np.full((3, 2), np.nan), "finite"),
        (np.ones((3, 2)), "are the same"),
    ],
)
def test_what_has_no_distance_is_named(a, message):
    with pytest.raises(InputError, match=message):
        kad(a, np.eye(2))


def test_the_command_takes_folders_and_files_from_embed(table, model_folder, tmp_path, capsys):
    def command(*words):
        main([*map(str, words)])
        return json.loads(capsys.readouterr().out)

    model, files = f"--pretrained={model_folder}", sorted(table.parent.glob("*.wav"))
    for name in ("some.npz", "some.parquet"):
        command("embed", *files[:20], model, "--output", tmp_path / name)
    rows = open_clap.load(model_folder).embed_audio(files).double().numpy()
    result = command("distance", model, table.parent, tmp_path / "some.npz")
    assert result["fad"] == pytest.approx(frechet(rows, rows[:20]), rel=1e-3)
    assert result["kad"] == pytest.approx(kad(rows, rows[:20]), rel=1e-3)
    assert (result["num_reference"], result["too_small_for_fad"]) == (48, False)
    assert command("distance", tmp_path / "some.npz", tmp_path / "some.parquet")["fad"] < 1e-9

    (tmp_path / "bad.npz").write_text("no arrays")
    command("embed", *files[:2], model, "--window=0.1", "--output", tmp_path / "windows.npz")
    for other, message in {
        "bad.npz": "not a file from",
        "windows.npz": "each window",
        "": "has no",
    }.items():
        with pytest.raises(SystemExit, match="2"):
            command("distance", tmp_path / "some.npz", tmp_path / other)
        assert message in capsys.readouterr().err
