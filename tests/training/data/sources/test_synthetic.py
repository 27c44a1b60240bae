import numpy as np

from training.data.sources.synthetic import Synthetic


def test_held_out_sounds_are_new_takes_with_captions_of_their_own():
    train, test = Synthetic("a", "train"), Synthetic("b", "test")
    captions = [text for index in range(len(test)) for text in test.annotations(index).captions]
    assert len(set(captions)) == len(captions) == 4 * 240
    assert train.annotations(7) == test.annotations(7)
    first, again, other = (source.item(7).audio.waveform for source in (test, test, train))
    assert np.array_equal(first, again) and not np.allclose(first, other, atol=0.05)
