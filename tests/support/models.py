"""Models that are small enough to test quickly."""

from functools import partial

from open_clap import FrontEndConfig, ModelConfig, create_model
from open_clap.towers.htsat import HTSAT
from open_clap.towers.registry import AUDIO_TOWERS

# Has all that HTS-AT has: shifted windows, batch norm and drop path.
AUDIO_TOWERS["HTSAT-nano"] = partial(HTSAT, width=16, depths=(2, 1, 1, 1))

FRONT_END = {"sample_rate": 16000, "clip_seconds": 1, "fft_samples": 512, "fmax": 8000}
TOWERS = {
    "amodel": "spectrogram-transformer",
    "tmodel": "text-transformer",
    **{"audio_width": 32, "audio_depth": 1, "text_width": 32, "text_depth": 1, "embed_dim": 16},
}
TINY_FLAGS = [
    f"--{name.replace('_', '-')}={value}" for name, value in {**FRONT_END, **TOWERS}.items()
]


def tiny_model(**changes):
    return create_model(ModelConfig(front_end=FrontEndConfig(**FRONT_END), **TOWERS | changes))
