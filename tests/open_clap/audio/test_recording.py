import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from open_clap.audio import recording as module
from open_clap.audio.decode import read_audio
from open_clap.audio.recording import Recording
from tests.support.sounds import write_wav


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(1, 60), st.lists(st.tuples(st.integers(0, 49), st.integers(1, 30))))
def test_spans_do_not_depend_on_the_chunks(chunk, spans):
    whole = torch.arange(50)
    bounds = [(start, start + size) for start, size in sorted(spans)]
    found = Recording(50, lambda: whole.split(chunk)).spans(bounds)
    assert [span.tolist() for span in found] == [whole[a:b].tolist() for a, b in bounds]


def test_a_long_file_is_read_again_instead_of_held(tmp_path, monkeypatch):
    path = write_wav(tmp_path / "a.wav", np.random.RandomState(0).uniform(-0.5, 0.5, 30000), 8000)
    expected, held = read_audio(path, 16000), Recording.open(path, 16000)
    monkeypatch.setattr(module, "HELD_SECONDS", 1)
    streamed = Recording.open(path, 16000)
    assert held.length == streamed.length == 60000
    for recording in (held, streamed):
        np.testing.assert_array_equal(next(recording.spans([(100, 70000)])), expected[100:])

    write_wav(path, np.zeros(30000), 8000)
    assert next(held.spans([(0, 100)])).any() and not next(streamed.spans([(0, 100)])).any()
