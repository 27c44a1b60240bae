"""A signal to any rank breaks off the long parts of an evaluation, and the run is saved."""

import json
import multiprocessing
import signal
import time

import pytest

from tests.support.events import write_events
from tests.support.ranks import Job
from tests.support.runs import flags, saved_steps
from training.distributed import stopping


@pytest.mark.parametrize(
    ("work", "processes"),
    [
        # The first rank has all the recordings, and the signal goes to the other.
        ("detection:recording_of", 2),
        ("detection:detection_metrics", 1),
        ("retrieval:rank", 1),
        ("classification:intervals", 1),
    ],
)
def test_a_run_is_saved_in_the_middle_of_endless_work(tmp_path, work, processes):
    events, run, begun = write_events(tmp_path / "events", 4), tmp_path / "run", tmp_path / "begun"
    extra = f"--loss frames --val-data {events} --global-batch-size 4 --max-steps 2"
    env = {"ENDLESS": f"training.evaluation.{work}", "BEGUN": str(begun)}
    with Job(flags(events, run, extra), processes, "tests.support.endless_work", env) as job:
        job.until(begun.exists)
        job.signal(signal.SIGTERM, [processes - 1])
        assert json.loads(job.wait().stdout) == {"stopped_at_step": 1}
    assert saved_steps(run) == [1]


def test_a_signal_to_a_forked_child_is_not_the_runs(monkeypatch):
    monkeypatch.setattr(stopping, "STALLED_SECONDS", 0.04)
    stop, forks = stopping.StopRequest(), multiprocessing.get_context("fork")
    with stop.handling_signals():
        (child := forks.Process(target=signal.raise_signal, args=[signal.SIGTERM])).start()
        child.join()
        time.sleep(0.1)
        assert not stop.has_signal
        signal.raise_signal(signal.SIGTERM)
        assert any(time.sleep(0.01) or stop.has_signal for _ in range(3000))
