"""The shortcuts that keep large jobs small give what the plain way gives."""

import io
import time

import numpy as np
import pytest
import torch
from scipy.ndimage import median_filter

from open_clap import Event, FrontEndConfig
from open_clap.audio import stored
from open_clap.audio.excerpt import Excerpt
from open_clap.audio.logmel import LogMel
from open_clap.events import EventArray, frame_edges, merge_events, runs_of, smoothed, within
from tests.support.evaluations import run
from tests.support.models import FRONT_END
from tests.support.sounds import tone, write_wav
from training.evaluation import bootstrap
from training.evaluation.event_metrics import Timeline, detection_metrics
from training.jobs import pack

CONFIG = FrontEndConfig(**FRONT_END)


def test_psds_of_a_crowded_recording_is_that_of_trying_each_threshold():
    random, edges = np.random.RandomState(0), frame_edges(300)
    truth = np.sort(random.choice(30000, 300, replace=False)).reshape(-1, 2) / 100

    def overlaps(spans):
        ends = np.minimum(spans[:, None, 1], truth[:, 1])
        return (ends - np.maximum(spans[:, None, 0], truth[:, 0])).clip(0)

    shares = 10 * overlaps(np.c_[edges[:-1], edges[1:]]).sum(1)
    scores = (0.3 * shares + 0.7 * random.beta(8, 8, 3000)).round(2)
    points = []
    for threshold in np.unique(scores):
        seconds = overlaps(spans := edges[runs_of(scores > threshold)])
        is_true = seconds.sum(1) >= 0.7 * np.diff(spans)[:, 0] - 1e-9
        found = seconds[is_true].sum(0) >= 0.7 * np.diff(truth)[:, 0] - 1e-9
        points.append((12 * (~is_true).sum(), found.mean()))
    best = [max(share for alarms, share in points if alarms <= rate) for rate in range(100)]
    timeline = Timeline(edges, scores[:, None], [Event(*one, "dog") for one in truth.tolist()])
    assert 0.2 < np.mean(best) < 0.95
    assert detection_metrics([timeline], ["dog"], 0.5)[0]["psds1"] == pytest.approx(np.mean(best))


def test_an_array_of_events_is_cut_as_a_list_is():
    onsets, seconds = np.random.RandomState(0).uniform(0, [60, 3], (90, 2)).round(1).T.tolist()
    events = merge_events(map(Event, onsets, np.add(onsets, seconds).tolist(), "abc" * 30))
    assert [*(array := EventArray(events))] == events
    for start in np.arange(0, 65, 0.3):
        assert within(array, start, 1.5) == within(events, start, 1.5)


@pytest.mark.parametrize("frames", [1, 2, 50])
def test_smoothing_is_a_median_filter(frames):
    scores = np.random.RandomState(0).rand(frames, 3).round(1).astype("f")
    assert np.array_equal(smoothed(scores), median_filter(scores, (3, 1), mode="nearest"))


def test_resamples_do_not_depend_on_how_many_are_drawn_at_once(monkeypatch):
    truth = torch.eye(3)[torch.arange(30) % 3].bool()
    statistics = {"map": bootstrap.mean_average_precision(torch.randn(30, 3) + truth, truth)}
    at_once = bootstrap.resampled(statistics, 30, 50)
    monkeypatch.setattr(bootstrap, "COUNTS_AT_ONCE", 1)
    torch.testing.assert_close(bootstrap.resampled(statistics, 30, 50), at_once)


@pytest.mark.parametrize("samples", [100, 16000, 61000])
def test_log_mels_that_are_written_in_blocks_are_numpys_file(monkeypatch, samples):
    monkeypatch.setattr(stored, "FRAMES_AT_ONCE", 16)
    chunks, log_mel = torch.randn(samples).split(7000), LogMel(CONFIG)
    stored.save_log_mel(chunks, log_mel, ours := io.BytesIO())
    np.save(theirs := io.BytesIO(), stored.log_mel_of_chunks(chunks, log_mel).numpy())
    assert ours.getvalue() == theirs.getvalue()


@pytest.mark.parametrize("whole_bytes", [200, 1 << 20])
@pytest.mark.parametrize(
    "layout", [np.array, np.asfortranarray, np.transpose, lambda x: x.T.copy()[None]]
)
def test_a_crop_of_stored_log_mels_is_read_alone(monkeypatch, tmp_path, layout, whole_bytes):
    monkeypatch.setattr(stored, "WHOLE_BYTES", whole_bytes)
    whole = torch.randn(500, CONFIG.mels).half()
    expected = stored.fit_log_mel(whole[100:], CONFIG, [0.3]).audio.clone()
    whole[-1] = torch.nan
    np.save(tmp_path / "a.npy", layout(whole.numpy()))
    stretch = Excerpt.of(tmp_path / "a.npy").cut(100 * CONFIG.hop_samples / 16000, None)
    assert stored.read_log_mel(stretch, CONFIG, 0.3).equal(expected)


def test_pack_waits_longer_for_a_longer_recording(monkeypatch, tmp_path):
    real_save = pack.save_log_mel
    monkeypatch.setattr(pack, "save_log_mel", lambda *given: (time.sleep(0.6), real_save(*given)))
    monkeypatch.setattr(pack, "SECONDS_IN_A_TIMEOUT", 0.1)
    write_wav(tmp_path / "a.wav", tone(440, 9, 8000), 8000)
    (table := tmp_path / "t.csv").write_text("audio,caption\na.wav,A tone")
    arguments = f"{table} --features --read-timeout 0.5 --output {tmp_path}/shards"
    assert run("pack", arguments)["num_samples"] == 1
