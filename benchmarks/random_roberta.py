"""RoBERTa-base without a download: random weights are just as fast.

This also runs in the peers' environments, so it imports nothing of ours.
"""

from pathlib import Path
from typing import Any

VOCABULARY = 50265
START, PAD, END = 0, 1, 2


def roberta_base() -> Any:
    from transformers import RobertaConfig

    return RobertaConfig(
        vocab_size=VOCABULARY, max_position_embeddings=514, type_vocab_size=1, layer_norm_eps=1e-5
    )


def save_random_roberta(folder: Path) -> None:
    """A folder for `--tmodel`, whose tokenizer makes one token of each letter."""
    from transformers import RobertaModel, RobertaTokenizer

    tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *"abcdefghijklmnopqrstuvwxyz"]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    RobertaTokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    RobertaModel(roberta_base()).save_pretrained(folder)
