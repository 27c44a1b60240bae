import numpy as np
from training.data.synthetic import Synthetic


def test_held_out_sounds_are_new_takes_with_captions_of_their_own():
    train, test = Synthetic("train"), Synthetic("test")
    captions = [text for index in range(len(test)) for text in test.annotations(index).captions]
    assert len(set(captions)) == len(captions) == 4 * 240
    assert train.annotations(7) == test.annotations(7)
    assert np.array_equal(test.read(7, 16000), test.read(7, 16000))
    assert not np.allclose(test.read(7, 16000), train.read(7, 16000), atol=0.05)
