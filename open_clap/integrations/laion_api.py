"""`CLAP_Module`, with the methods of `laion_clap`'s, so that a program changes only its import."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from open_clap.audio.arrays import Audio, open_audio
from open_clap.audio.recording import Recording
from open_clap.config import model_config
from open_clap.devices import working_device
from open_clap.errors import InputError
from open_clap.huggingface import fetching
from open_clap.inference import embed_recordings, inferring, stack_rows
from open_clap.messages import bar
from open_clap.model import create_model
from open_clap.weights.loading import load

REPOSITORY = "lukewys/laion_clap"
CHECKPOINTS = (
    *("630k-best.pt", "630k-audioset-best.pt"),
    *("630k-fusion-best.pt", "630k-audioset-fusion-best.pt"),
)
DATA_RATE = 48000
INT16_SCALE = 32767


class CLAP_Module(nn.Module):
    """A model behind LAION-CLAP's Python interface.

    Embeddings are (items, dim) arrays or, with `use_tensor`, tensors that keep gradients.

    Unlike `laion_clap`, this gives a long clip the same embedding every time, by the rule of
    `embed_audio`, and `load_ckpt` follows the checkpoint whatever the constructor was told.
    """

    def __init__(
        self,
        enable_fusion: bool = False,
        device: torch.device | str | None = None,
        amodel: str = "HTSAT-tiny",
        tmodel: str = "roberta",
    ) -> None:
        super().__init__()
        config = model_config(
            amodel=amodel,
            tmodel=tmodel,
            enable_fusion=enable_fusion,
            data_filling="repeatpad",
            text_pooling="padded_mean" if tmodel == "bart" else "auto",
        )
        self.model = create_model(config).to(device or working_device("auto"))

    @property
    def enable_fusion(self) -> bool:
        return self.model.config.enable_fusion

    @property
    def model_cfg(self) -> dict[str, Any]:
        config, front_end = self.model.config, self.model.config.front_end
        model_type, _, model_name = config.amodel.partition("-")
        return {
            "embed_dim": self.model.audio_tower.dim,
            "audio_cfg": {
                "model_type": model_type,
                "model_name": model_name,
                "sample_rate": front_end.sample_rate,
                "clip_samples": front_end.clip_samples,
                "window_size": front_end.fft_samples,
                "hop_size": front_end.hop_samples,
                "mel_bins": front_end.mels,
                "fmin": front_end.fmin,
                "fmax": front_end.fmax,
            },
            "text_cfg": {"model_type": config.tmodel, "context_length": config.text_max_length},
        }

    def load_ckpt(
        self, ckpt: str | Path | None = None, model_id: int = -1, verbose: bool = True
    ) -> None:
        """Load anything that `open_clap.load` takes, or else download a published checkpoint.

        Args:
            model_id: its place in `CHECKPOINTS`; by default the one trained with AudioSet.
        """
        source = self._download(model_id) if ckpt is None else ckpt
        self.model = load(source, device=self.model.device)
        if verbose:
            print(f"Loaded {self.model.config.amodel} + {self.model.config.tmodel} from {source}")

    def tokenizer(self, text: str | Sequence[str]) -> dict[str, Tensor]:
        """Return `input_ids` and `attention_mask`, each (texts, 77)."""
        ids, mask = self.model.tokenizer(text)
        padding = (0, self.model.config.text_max_length - ids.shape[1])
        return {
            "input_ids": F.pad(ids, padding, value=self.model.tokenizer.pad_id),
            "attention_mask": F.pad(mask, padding).long(),
        }

    def get_audio_embedding_from_filelist(
        self, x: Iterable[Audio], use_tensor: bool = False
    ) -> Any:
        """Embed files, rounded to 16 bits."""
        return self._embed([x] if isinstance(x, str | Path) else list(x), True, use_tensor)

    def get_audio_embedding_from_data(self, x: Any, use_tensor: bool = False) -> Any:
        """Embed (clips, samples) or a list of clips, at 48 kHz; without `use_tensor`, rounded."""
        return self._embed(
            [x] if getattr(x, "ndim", 2) == 1 else list(x), not use_tensor, use_tensor
        )

    def get_text_embedding(
        self,
        x: str | Sequence[str],
        tokenizer: Callable[[Any], Mapping[str, Tensor]] | None = None,
        use_tensor: bool = False,
    ) -> Any:
        if tokenizer is None and not use_tensor:
            return self.model.embed_text(x).cpu().numpy()
        tokens = (tokenizer or self.tokenizer)(x)
        ids, mask = (
            torch.atleast_2d(torch.as_tensor(tokens[key], device=self.model.device))
            for key in ("input_ids", "attention_mask")
        )
        with inferring(self.model, gradients=use_tensor and torch.is_grad_enabled()):
            rows = self.model.encode_text(ids, mask.bool())
        return rows if use_tensor else rows.cpu().numpy()

    def _embed(self, items: list[Audio], rounded: bool, use_tensor: bool) -> Any:
        framing = self.model.config.front_end
        recordings = (open_audio(item, DATA_RATE, framing) for item in bar(items, "clip"))
        keyed = enumerate(map(_rounded, recordings) if rounded else recordings)
        with inferring(self.model, gradients=use_tensor and torch.is_grad_enabled()):
            rows = stack_rows(self.model, (row for _, row in embed_recordings(self.model, keyed)))
        return rows if use_tensor else rows.cpu().numpy()

    def _download(self, model_id: int) -> str:
        from huggingface_hub import hf_hub_download

        if not -1 <= model_id < len(CHECKPOINTS):
            raise InputError(f"model_id must be from -1 to {len(CHECKPOINTS) - 1}, got {model_id}")
        name = CHECKPOINTS[(3 if self.enable_fusion else 1) if model_id == -1 else model_id]
        with fetching("checkpoint", f"{REPOSITORY}/{name}"):
            return hf_hub_download(REPOSITORY, name)


def _rounded(recording: Recording) -> Recording:
    def through_int16(chunk: Tensor) -> Tensor:
        return (chunk.clamp(-1, 1) * INT16_SCALE).trunc() / INT16_SCALE

    return replace(recording, chunks=lambda: map(through_int16, recording.chunks()))
