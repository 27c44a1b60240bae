"""Export to a checkpoint that LAION-CLAP loads strictly."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from open_clap.audio.logmel import mel_filters
from open_clap.config import (
    CLIP_TEXT,
    ELIDED,
    VARIANTS,
    FrontEndConfig,
    ModelConfig,
    flat_settings,
    model_config,
)
from open_clap.errors import flag
from open_clap.export.refusal import refuse_unless
from open_clap.huggingface import ALIASES, split_revision
from open_clap.model import CLAP
from open_clap.towers.huggingface_text import HuggingFaceText
from open_clap.towers.swin import WindowAttention
from open_clap.weights.folder import NOTES_KEY, pack_notes
from open_clap.weights.laion_import import (
    HTSAT_BY_WIDTH,
    MEL_FILTERS,
    PANN_BY_DEPTH,
    SETTINGS_KEY,
    TENSORS_KEY,
    TOKENIZER_FOLDER,
    laion_name,
)

FILE = "model.pt"
AUDIOSET_CLASSES = 527
POOLING = {"roberta": "pooler", "bert": "pooler", "bart": "padded_mean", CLIP_TEXT: "last"}
# transformers no longer stores this, but laion-clap 1.1.7 deletes it unasked, whatever the tower.
POSITION_IDS, POSITIONS = "text_branch.embeddings.position_ids", {"roberta": 514, "bert": 512}
# These leave no trace in the weights, and are flags or training settings in LAION-CLAP.
KEPT_SETTINGS = ("data_filling", "force_quick_gelu", "tokenizer", "drop_path", "clap_mlploss")
# These are checked on their own, or belong to towers that the format does not have.
OTHER_SETTINGS = ("tmodel", "text_pooling", "audio_width", "audio_depth", "audio_heads")

USAGE = """The model is `{flags}` to LAION-CLAP, and was trained with `--data-filling {filling}`.
`CLAP_Module` there always uses `repeatpad`, so fill a short clip as below, and `aff_2d` for fusion.

```python
import laion_clap
import numpy as np

model = laion_clap.CLAP_Module(enable_fusion={fused}, amodel="{amodel}", tmodel="{tmodel}")
model.load_ckpt("model.pt")
size = max(len(waveform), {samples})
embedding = model.get_audio_embedding_from_data([{filled}])
```

No embedding depends on the tagging heads, which are zeros, or on the `*_transform` layers, which
are zeros unless the model was trained with `--clap-mlploss`.
"""
FILLED = {
    "pad": "np.pad(waveform, (0, size - len(waveform)))",
    "repeat": "np.resize(waveform, size)",
    "repeatpad": "np.resize(waveform, size - size % len(waveform))",
}


def write_laion(model: CLAP, folder: Path) -> str:
    config = model.config
    shorts = {full: short for short, full in ALIASES.items()}
    tmodel = shorts.get(split_revision(config.tmodel)[0], config.tmodel)
    amodel = _laion_amodel(model, tmodel)
    tensors = {
        laion_name(name, config.amodel, tmodel): value.squeeze() if "logit_scale" in name else value
        for name, value in model.state_dict().items()
    }
    foreign = {name: tensors.pop(name) for name in ["logit_bias"] if name in tensors}
    tensors = _front_end(config.front_end) | _unused_layers(model, tensors) | tensors
    if tmodel == "bart":
        tensors |= _bart_decoder(model)
    tensors[POSITION_IDS] = torch.arange(POSITIONS.get(tmodel, 0))[None]
    settings = flat_settings(config)
    checkpoint = {
        "epoch": 0,
        "name": "open_clap",
        "state_dict": {name: value.cpu() for name, value in tensors.items()},
        SETTINGS_KEY: {name: settings[name] for name in KEPT_SETTINGS},
        TENSORS_KEY: foreign,
        NOTES_KEY: pack_notes(model),
    }
    if config.tokenizer.startswith(ELIDED):
        model.tokenizer.save(folder / TOKENIZER_FOLDER)
    # Given a path, torch would not say why a write failed.
    with (folder / FILE).open("wb") as file:
        torch.save(checkpoint, file)

    flags = f"--amodel {amodel} --tmodel {tmodel}"
    flags += f" --enable-fusion --fusion-type {config.fusion}" if config.fusion else ""
    flags += " --force-quick-gelu" if config.force_quick_gelu else ""
    return USAGE.format(
        flags=flags,
        filling=config.front_end.data_filling,
        filled=FILLED[config.front_end.data_filling],
        samples=config.front_end.clip_samples,
        fused=config.enable_fusion,
        amodel=amodel,
        tmodel=tmodel,
    )


def _laion_amodel(model: CLAP, tmodel: str) -> str:
    """LAION-CLAP takes no sizes, only names: find the one that stands for this model."""
    config, known = model.config, [*HTSAT_BY_WIDTH.values(), *PANN_BY_DEPTH.values()]
    pooling, fuses = POOLING.get(tmodel), config.amodel not in ("PANN-6", "PANN-10")
    refuse_unless(
        "laion",
        {
            f"an HTS-AT or PANN audio tower, not {config.amodel}": config.amodel in known,
            f"no fusion in {config.amodel}": fuses or not config.fusion,
            f"one of the text towers {', '.join(POOLING)}, not {tmodel}": pooling is not None,
            f"--text-pooling {pooling}": pooling in (None, model.text_tower.pooling),
        },
    )
    variants = [name for name, variant in VARIANTS.items() if variant["amodel"] == config.amodel]
    differences = {name: _differences(config, name) for name in [config.amodel, *variants]}
    nearest = min(differences, key=lambda name: len(differences[name]))
    refuse_unless("laion", dict.fromkeys(differences[nearest], False))
    return nearest


def _differences(config: ModelConfig, amodel: str) -> list[str]:
    fusion = {"enable_fusion": config.enable_fusion, "fusion_type": config.fusion_type}
    theirs = flat_settings(model_config(amodel=amodel, tmodel=config.tmodel, **fusion))
    free = {*KEPT_SETTINGS, *OTHER_SETTINGS}
    if config.tmodel != CLIP_TEXT:
        free |= {"text_width", "text_depth", "text_heads"}
    return [
        f"{flag(name)} {theirs[name]}, not {value}"
        for name, value in flat_settings(config).items()
        if name not in free and value != theirs[name]
    ]


def _front_end(config: FrontEndConfig) -> dict[str, Tensor]:
    """Make the tensors of LAION-CLAP's front end.

    Its Fourier transform is a pair of convolutions. A fused model stores them unused.
    """
    size = config.fft_samples
    window = torch.hann_window(size, dtype=torch.float64)
    kernels = torch.fft.rfft(window.diag()).T[:, None]
    stft = "audio_branch.spectrogram_extractor.stft"
    return {
        f"{stft}.conv_real.weight": kernels.real.float().contiguous(),
        f"{stft}.conv_imag.weight": kernels.imag.float().contiguous(),
        MEL_FILTERS: mel_filters(replace(config, mel_scale="slaney")),
    }


def _unused_layers(model: CLAP, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    config, dim = model.config, model.audio_tower.dim
    shapes: dict[str, tuple[int, ...]] = {
        f"{side}_transform.sequential.{layer}": (config.embed_dim, config.embed_dim)
        for side in ("audio", "text")
        for layer in (0, 3)
    }
    if config.amodel.startswith("PANN"):
        shapes["audio_branch.fc_audioset"] = (AUDIOSET_CLASSES, dim)
    else:
        shapes["audio_branch.tscam_conv"] = (AUDIOSET_CLASSES, dim, 2, 3)
        shapes["audio_branch.head"] = (AUDIOSET_CLASSES, AUDIOSET_CLASSES)
    unused = {f"{name}.weight": torch.zeros(shape) for name, shape in shapes.items()}
    unused |= {f"{name}.bias": torch.zeros(shape[0]) for name, shape in shapes.items()}
    if config.fusion.startswith("iaff"):
        twins = (name for name in tensors if ".global_att." in name)
        unused |= {name.replace("global_att", "global_att2"): tensors[name] for name in twins}
    for name, module in model.named_modules():
        if isinstance(module, WindowAttention):
            block = laion_name(name, config.amodel, None).removesuffix(".attention")
            unused[f"{block}.attn.relative_position_index"] = module.offset_index
            if module.regions.any():
                unused[f"{block}.attn_mask"] = module.windows.seam_mask()[:, 0]
    return unused


def _bart_decoder(model: CLAP) -> dict[str, Tensor]:
    """Make the tensors of BART's decoder.

    LAION-CLAP holds all of BART, though it calls only the encoder.
    """
    from transformers import BartModel

    assert isinstance(model.text_tower, HuggingFaceText)
    with torch.device("meta"):
        whole = BartModel(model.text_tower.architecture).state_dict()
    words = model.text_tower.encoder.embed_tokens.weight.detach()
    tied = ("shared.weight", "decoder.embed_tokens.weight")
    return {
        f"text_branch.{name}": words if name in tied else torch.zeros(value.shape)
        for name, value in whole.items()
        if not name.startswith("encoder.")
    }
