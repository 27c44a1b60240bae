"""Models that are small enough to test quickly."""

from functools import partial

import torch

from benchmarks.random_roberta import save_random_roberta
from open_clap import create_model, model_config
from open_clap.towers.htsat import HTSAT
from open_clap.towers.pann import PANN
from open_clap.towers.registry import AUDIO_TOWERS

# Has all that HTS-AT has: shifted windows, batch norm and drop path.
AUDIO_TOWERS["HTSAT-nano"] = partial(HTSAT, width=16, depths=(2, 1, 1, 1))
# Has dropout, and batch norm within its blocks.
AUDIO_TOWERS["PANN-nano"] = partial(PANN, depth=3, kernels=(3,))

FUSED = "laion/clap-htsat-fused"
FRONT_END = {"sample_rate": 16000, "clip_seconds": 1, "fft_samples": 512, "fmax": 8000}
TOWERS = {
    "amodel": "spectrogram-transformer",
    "tmodel": "text-transformer",
    **{"audio_width": 32, "audio_depth": 1, "text_width": 32, "text_depth": 1, "embed_dim": 16},
}
FUSION_TYPES = [f"{m}_{n}d" for n in (1, 2) for m in ("daf", "aff", "iaff")] + ["channel_map"]
TINY_FLAGS = [
    f"--{name.replace('_', '-')}={value}" for name, value in {**FRONT_END, **TOWERS}.items()
]


def tiny_model(**changes):
    return create_model(model_config(**FRONT_END | TOWERS | changes))


def unsettle(model):
    """Move norms, biases and statistics off their starting values, where a mix-up would hide."""
    for name, value in model.state_dict().items():
        if value.is_floating_point() and (value.ndim == 1 or "bias" in name):
            value += 0.2 * torch.rand_like(value)
    return model.eval()


def tiny_roberta(folder, dropout=0.1):
    """Save a random RoBERTa that needs no download. Its heads have the real size, which decides
    the attention kernel, and each byte is a token."""
    size = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    chances = dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob"], dropout)
    save_random_roberta(folder, vocab_size=300, intermediate_size=256, **size, **chances)
    return str(folder)


def tiny_encoder(folder, family, **changes):
    """Save a random Hugging Face encoder of a family whose published ones are large."""
    import transformers

    size = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, **changes}
    if family == "roberta":
        size |= {"vocab_size": 50265, "max_position_embeddings": 514, "type_vocab_size": 1}
        transformers.AutoTokenizer.from_pretrained("roberta-base").save_pretrained(folder)
    elif family == "bert":
        transformers.AutoTokenizer.from_pretrained("bert-base-uncased").save_pretrained(folder)
    elif family == "audio-spectrogram-transformer":
        size |= {"max_length": 128}
        transformers.ASTFeatureExtractor(max_length=128).save_pretrained(folder)
    else:
        size |= {"conv_dim": [16] * 7, "feat_extract_norm": "layer", "do_stable_layer_norm": True}
        transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True).save_pretrained(folder)
    config = transformers.AutoConfig.for_model(family, intermediate_size=64, **size)
    unsettle(transformers.AutoModel.from_config(config)).save_pretrained(folder)
    return str(folder)
