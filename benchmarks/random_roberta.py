"""RoBERTa-base without a download: random weights are just as fast.

This also runs in the peers' environments, so it imports nothing of ours.
"""

from pathlib import Path
from typing import Any

VOCABULARY = 50265
START, PAD, END = 0, 1, 2


def roberta_base(**changes: Any) -> Any:
    from transformers import RobertaConfig

    published = {"max_position_embeddings": 514, "type_vocab_size": 1, "layer_norm_eps": 1e-5}
    return RobertaConfig(**{"vocab_size": VOCABULARY, **published, **changes})


def save_random_roberta(folder: Path, **changes: Any) -> None:
    """Write a folder for `--tmodel`, whose tokenizer makes one token of each byte."""
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import RobertaModel, RobertaTokenizer

    tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *sorted(ByteLevel.alphabet())]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    RobertaTokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    RobertaModel(roberta_base(**changes)).save_pretrained(folder)
