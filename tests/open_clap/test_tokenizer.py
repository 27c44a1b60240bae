import pytest

from open_clap import InputError, ModelConfig
from open_clap.towers.tokenizer import ByteTokenizer, create_tokenizer


def test_bytes_are_padded_to_the_longest_and_cut_before_the_end_token():
    ids, mask = ByteTokenizer(max_length=6)(["é", "abcdefgh"])
    assert ids.tolist() == [[256, 0xC3, 0xA9, 257, 258, 258], [256, 97, 98, 99, 100, 257]]
    assert mask.sum(1).tolist() == [4, 6]
    assert ByteTokenizer(max_length=77)("ab")[0].shape == (1, 4)


def test_a_pretrained_encoder_takes_no_other_tokenizer():
    with pytest.raises(InputError, match="roberta brings its own"):
        create_tokenizer(ModelConfig(tokenizer="bert"))


def test_a_hugging_face_tokenizer_keeps_its_end_token(published):
    name = published("roberta-base")
    config = ModelConfig(tmodel="text-transformer", tokenizer=name, text_max_length=5)
    ids, mask = create_tokenizer(config)(["Hello", "Hello world world world world"])
    assert ids.tolist() == [[0, 31414, 2, 1, 1], [0, 31414, 232, 232, 2]]
    assert mask.sum(1).tolist() == [3, 5]


def test_each_tower_has_its_own_tokenizer(published):
    published("bert-base-uncased")
    assert create_tokenizer(ModelConfig(tmodel="bert"))("a dog")[0].tolist() == [
        [101, 1037, 3899, 102]
    ]
