"""Export to transformers: a folder for `ClapModel` and `ClapProcessor`."""

from copy import deepcopy
from pathlib import Path
from typing import Any

from torch import Tensor

from open_clap.export.refusal import refuse_unless
from open_clap.model import CLAP
from open_clap.towers.htsat import HEADS, HTSAT
from open_clap.towers.huggingface_text import ROBERTA_SETTINGS, HuggingFaceText
from open_clap.towers.swin import WindowAttention
from open_clap.towers.tokenizer import HuggingFaceTokenizer
from open_clap.weights.folder import NOTES_KEY, pack_notes
from open_clap.weights.tensor_file import write_safetensors
from open_clap.weights.transformers_import import EXTRACTOR_NAMES, LENGTH_KEY, TRANSFORMERS_LAYOUT

USAGE = """```python
import torch
from transformers import ClapModel, ClapProcessor

model, processor = ClapModel.from_pretrained(folder), ClapProcessor.from_pretrained(folder)
inputs = processor(
    text=["a dog barks"], audio=[waveform], sampling_rate={sample_rate}, return_tensors="pt"
)
# For a fused model, the processor marks one clip as long even if none is.
inputs["is_longer"] = torch.tensor([[len(waveform) >= {long_samples}]])
print(model(**inputs).logits_per_audio)
```
"""


def write_transformers(model: CLAP, folder: Path) -> str:
    from transformers import ClapConfig, ClapFeatureExtractor, ClapProcessor

    _require_fit(model)
    config, front_end = model.config, model.config.front_end
    audio, text = model.audio_tower, model.text_tower
    assert isinstance(audio, HTSAT)
    roberta = {name: getattr(text.architecture, name) for name in ROBERTA_SETTINGS}
    htsat = {
        "patch_embeds_hidden_size": audio.width,
        "hidden_size": audio.dim,
        "depths": list(audio.depths),
        "num_attention_heads": list(HEADS),
        "num_mel_bins": front_end.mels,
        "enable_fusion": config.enable_fusion,
    }
    settings: dict[str, Any] = {"projection_dim": config.embed_dim, "architectures": ["ClapModel"]}
    settings |= {LENGTH_KEY: config.text_max_length, NOTES_KEY: pack_notes(model)}
    ClapConfig(text_config=roberta, audio_config=htsat, **settings).save_pretrained(folder)
    write_safetensors(_tensors(model), folder / "model.safetensors")

    settings = {theirs: getattr(front_end, ours) for ours, theirs in EXTRACTOR_NAMES.items()}
    settings |= {
        "max_length_s": int(front_end.clip_seconds),
        "truncation": front_end.data_truncating,
    }
    extractor = ClapFeatureExtractor(**settings)
    assert isinstance(model.tokenizer, HuggingFaceTokenizer)
    tokenizer = deepcopy(model.tokenizer.backend)
    tokenizer.model_max_length = config.text_max_length
    ClapProcessor(feature_extractor=extractor, tokenizer=tokenizer).save_pretrained(folder)
    # transformers 4 looks for the extractor in a file of its own.
    extractor.save_pretrained(folder)
    long_samples = front_end.clip_frames * front_end.hop_samples
    return USAGE.format(sample_rate=front_end.sample_rate, long_samples=long_samples)


def _require_fit(model: CLAP) -> None:
    config, front_end, text = model.config, model.config.front_end, model.text_tower
    is_roberta = isinstance(text, HuggingFaceText) and text.architecture.model_type == "roberta"
    refuse_unless(
        "transformers",
        {
            f"an HTS-AT audio tower, not {config.amodel}": isinstance(model.audio_tower, HTSAT),
            f"aff_2d fusion or none, not {config.fusion}": config.fusion in ("", "aff_2d"),
            f"a RoBERTa text tower, not {config.tmodel}": is_roberta,
            "--text-pooling pooler": not is_roberta or text.pooling == "pooler",
            "--mel-scale htk with fusion, and slaney without": config.enable_fusion
            == (front_end.mel_scale == "htk"),
            "a whole number of --clip-seconds": front_end.clip_seconds % 1 == 0,
        },
    )


def _tensors(model: CLAP) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, value in model.state_dict().items():
        tensors |= TRANSFORMERS_LAYOUT.split(name, value)
    for scale in ("logit_scale_a", "logit_scale_t"):
        tensors[scale] = tensors[scale].squeeze()
    # Constants that transformers counts among the weights.
    for name, module in model.named_modules():
        if isinstance(module, WindowAttention):
            (table,) = TRANSFORMERS_LAYOUT.names(f"{name}.position_bias")
            tensors[table.replace("bias_table", "index")] = module.offset_index
    for name in ("embeddings.position_ids", "embeddings.token_type_ids"):
        tensors[f"text_model.{name}"] = model.text_tower.get_buffer(f"encoder.{name}")
    return tensors
