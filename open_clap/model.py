"""The CLAP model: two towers projected into one space."""

import math
import re
from dataclasses import replace
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from open_clap import detection, inference
from open_clap.audio.fit import with_views
from open_clap.audio.logmel import LogMel
from open_clap.audio.stored import pad_with_silence
from open_clap.config import History, ModelConfig, TrainingNotes
from open_clap.errors import InputError
from open_clap.frame_head import FrameHead, Frames
from open_clap.huggingface import Location
from open_clap.towers.base import AudioInput, AudioTower, Tower, TowerOutput
from open_clap.towers.registry import create_audio_tower, create_text_tower
from open_clap.towers.tokenizer import Tokenizer, create_tokenizer

INITIAL_LOG_SCALE = math.log(1 / 0.07)
MAX_LOG_SCALE = math.log(100)
TRANSFORM_DROPOUT = 0.1
FOR_A_LOSS = r"(audio|text)_transform\.|logit_bias|frame_head\."
"""How the names of the tensors begin that only some losses add."""

Side = Literal["audio", "text"]


class MoreTexts(NamedTuple):
    """The texts that some loss terms need besides a batch's captions. Each is listed once."""

    ids: Tensor
    """(texts, tokens), like `mask`."""
    mask: Tensor
    phrases: Tensor | None = None
    """(batch, phrases): which of the texts each clip's frames are scored against."""
    swapped: Tensor | None = None
    """(batch,): which is each clip's caption with its events in another order."""


class CLAP(nn.Module):
    """An audio tower and a text tower, each projected into one embedding space.

    `embed_*`, `classify` and `detect` take files and strings; `encode_*` take batches of tensors.
    """

    notes = TrainingNotes()
    history = History()
    is_truncated = False
    """If so, its projections are wider inside than its config says, and it cannot be saved."""

    embed_audio = inference.embed_audio
    embed_windows = inference.embed_windows
    embed_text = inference.embed_text
    classify = inference.classify
    similarities = inference.similarities
    frame_scores = detection.frame_scores
    detect = detection.detect

    def __init__(
        self, config: ModelConfig, audio_tower: AudioTower, text_tower: Tower, tokenizer: Tokenizer
    ) -> None:
        super().__init__()
        self.config = config
        self.tokenizer = tokenizer
        # Gradients are bundled for their exchange in the reverse of this order.
        self.audio_tower = audio_tower
        self.audio_projection = _projection(audio_tower.dim, config)
        self.text_tower = text_tower
        self.text_projection = _projection(text_tower.dim, config)
        if config.clap_mlploss:
            self.audio_transform = _transform(config.embed_dim)
            self.text_transform = _transform(config.embed_dim)
        # Logarithms. Their shape is (1,) because FSDP cannot shard a scalar.
        self.logit_scale_a = nn.Parameter(torch.full((1,), INITIAL_LOG_SCALE))
        self.logit_scale_t = nn.Parameter(torch.full((1,), INITIAL_LOG_SCALE))
        self.logit_bias: nn.Parameter | None = None
        self.frame_head: FrameHead | None = None
        if config.frame_head:
            self.add_frame_head()

    @property
    def device(self) -> torch.device:
        return self.logit_scale_a.device

    def forward(
        self,
        audio: Tensor,
        lengths: Tensor,
        views: Tensor | None,
        stripes: Tensor | None,
        ids: Tensor,
        mask: Tensor,
        layout: Tensor | None = None,
        *,
        return_dict: bool = False,
        output_tokens: bool = False,
        more_texts: MoreTexts | None = None,
        patches: tuple[Tensor, Tensor | None] | None = None,
        audio_pooled: Tensor | None = None,
        text_pooled: Tensor | None = None,
        random_features: Tensor | None = None,
    ) -> Any:
        """Compute what a loss needs from a loader's batch.

        Args:
            patches: the `kept` and `layout` of the `AudioInput`, for a tower that takes them.
            audio_pooled, text_pooled: a tower's stored outputs (batch, its dim). It is not run.
            random_features: (any number, the audio tower's dim), to project as `random_embeddings`.

        Returns:
            With `return_dict`, these by name, and otherwise a tuple in this order:

            - `audio_embeddings` and `text_embeddings` (batch, dim), and `logit_scale` (batch, 1).
            - Under `clap_mlploss`, `audio_mlp`, `text_mlp` and `logit_scale_mlp`; or else a
              `logit_bias` (batch, 1) that is being trained.
            - With `output_tokens`, `audio_tokens` (batch, tokens, the tower's dim) and `audio_mask`
              (batch, tokens), then `text_tokens` and `text_mask`.
            - With `more_texts.phrases`, `frame_embeddings` (batch, frames, dim) and `frame_logits`
              (batch, frames, phrases). With its `swapped`, `swapped_embeddings` (batch, dim).
        """
        frames, rows, finish_audio = None, (len(ids), 1), None
        if audio_pooled is None:
            kept, patch_layout = patches or (None, None)
            given = self.audio_input(audio, lengths, views, stripes, kept)
            given = given._replace(kept=kept, layout=patch_layout)
            if more_texts is None or more_texts.phrases is None:
                finish_audio = self.audio_tower.start_forward(given)
            else:
                of_audio, frames = self._run_with_frames(given)
        if text_pooled is None:
            text_pooled = (of_text := self._run_text_tower(ids, mask, layout)).pooled
        if finish_audio:
            of_audio = finish_audio()
        audio_pooled = of_audio.pooled if audio_pooled is None else audio_pooled
        if random_features is None:
            audio_embeddings = self.embed_pooled("audio", audio_pooled)
        else:
            # In one pass, the projection's gradient is made once, and not summed from two.
            both = self.embed_pooled("audio", torch.cat([audio_pooled, random_features]))
            audio_embeddings, of_random = both.split([len(audio_pooled), len(random_features)])
        text_embeddings = self.embed_pooled("text", text_pooled)
        outputs = {
            "audio_embeddings": audio_embeddings,
            "text_embeddings": text_embeddings,
            "logit_scale": self.logit_scale_a.exp().repeat(rows),
        }
        if self.config.clap_mlploss:
            outputs["audio_mlp"] = self.audio_transform(audio_embeddings).float()
            outputs["text_mlp"] = self.text_transform(text_embeddings).float()
            outputs["logit_scale_mlp"] = self.logit_scale_t.exp().repeat(rows)
        elif self.logit_bias is not None and self.logit_bias.requires_grad:
            outputs["logit_bias"] = self.logit_bias.repeat(rows)
        if random_features is not None:
            outputs["random_embeddings"] = of_random
        if output_tokens:
            outputs |= {"audio_tokens": of_audio.tokens.float(), "audio_mask": of_audio.mask}
            outputs |= {"text_tokens": of_text.tokens.float(), "text_mask": of_text.mask}
        if more_texts is not None:
            texts = self.encode_text(more_texts.ids, more_texts.mask)
            if frames is not None:
                outputs["frame_embeddings"] = frames.embeddings
                outputs["frame_logits"] = frames.logits(texts[more_texts.phrases])
            if more_texts.swapped is not None:
                outputs["swapped_embeddings"] = texts[more_texts.swapped]
        return outputs if return_dict else tuple(outputs.values())

    def encode_clips(
        self, audio: Tensor, lengths: Tensor, views: Tensor | None, stripes: Tensor | None = None
    ) -> Tensor:
        """Embed a loader's batch, which holds waveforms or log-mels.

        Log-mels are (batch, frames, mels) or, under fusion, (batch, 4, frames, mels); in dB.
        """
        return F.normalize(self.project_clips(audio, lengths, views, stripes), dim=1)

    def project_clips(
        self, audio: Tensor, lengths: Tensor, views: Tensor | None, stripes: Tensor | None = None
    ) -> Tensor:
        """Compute the embeddings (batch, dim) before they are normalised, as a probe reads them."""
        return self.audio_projection(self.pool_clips(audio, lengths, views, stripes)).float()

    def pool_clips(
        self, audio: Tensor, lengths: Tensor, views: Tensor | None, stripes: Tensor | None = None
    ) -> Tensor:
        """Run the audio tower alone, for its pooled outputs (batch, its dim) in float32."""
        return self.audio_tower(self.audio_input(audio, lengths, views, stripes)).pooled.float()

    def pool_text(self, ids: Tensor, mask: Tensor) -> Tensor:
        """Run the text tower alone, like `pool_clips`."""
        return self.text_tower(ids, mask).pooled.float()

    def embed_pooled(self, side: Side, pooled: Tensor) -> Tensor:
        """Project a tower's pooled outputs to embeddings (batch, dim) of unit length."""
        return F.normalize(getattr(self, f"{side}_projection")(pooled).float(), dim=1)

    def encode_audio(
        self,
        waveform: Tensor,
        lengths: Tensor | None = None,
        views: Tensor | None = None,
        stripes: Tensor | None = None,
    ) -> Tensor:
        """Embed mono clips recorded at the model's sample rate, as `stack_clips` returns them.

        Args:
            waveform: (batch, samples), float32 in [-1, 1], with zeros after each clip's end.
            lengths: (batch,), each clip's samples; by default all of them.
            views: (long clips, view samples), under feature fusion.
            stripes: (batch, stripes, 4), for SpecAugment to blank out.

        Returns:
            (batch, dim), float32, each row of unit length.
        """
        batch, samples = waveform.shape
        if lengths is None:
            lengths = torch.full((batch,), samples, device=waveform.device)
        return self.encode_clips(waveform, lengths, views, stripes)

    def encode_frames(self, audio: Tensor, lengths: Tensor) -> Frames:
        """Run the frame head on waveforms (batch, samples) that are no longer than a clip."""
        return self._run_with_frames(self.audio_input(audio, lengths, None, None))[1]

    def _run_with_frames(self, audio: AudioInput) -> tuple[TowerOutput, Frames]:
        tower, head = self.audio_tower, self.frame_head
        if head is None:
            raise InputError("this model has no frame head: --config detect trains one")
        output, steps, mask = tower.with_steps(audio)
        log_mels = audio.features[:, 0] if audio.features.ndim == 4 else audio.features
        projected = self.audio_projection(steps)
        return output, head(projected, mask, tower.step_seconds, log_mels, audio.lengths)

    def audio_input(
        self,
        audio: Tensor,
        lengths: Tensor,
        views: Tensor | None,
        stripes: Tensor | None,
        kept: Tensor | None = None,
    ) -> AudioInput:
        """Run the front end on a loader's batch, for what the audio tower takes."""
        if audio.ndim > 2:
            return self._from_log_mels(audio, lengths, stripes)
        return self._from_waveform(audio, lengths, views, stripes, kept)

    def _run_text_tower(self, ids: Tensor, mask: Tensor, layout: Tensor | None) -> TowerOutput:
        return self.text_tower(ids, mask, *([] if layout is None else [layout]))

    def _from_waveform(
        self,
        waveform: Tensor,
        lengths: Tensor,
        views: Tensor | None,
        stripes: Tensor | None,
        kept: Tensor | None,
    ) -> AudioInput:
        tower, framing, samples = self.audio_tower, self.config.front_end, waveform.shape[1]
        if not tower.fixed_length:
            # The last window then meets zeros, not a reflection, in the batch's longest clip too.
            padding = framing.fft_samples
        elif (padding := framing.clip_samples - samples) < 0:
            raise InputError(
                f"{self.config.amodel} takes {framing.clip_samples} samples, got {samples}: "
                "embed_audio takes any length"
            )
        padded = F.pad(waveform, (0, padding)) if padding else waveform
        if kept is None:
            features = tower.features(padded, lengths)
        else:
            features = tower.kept_features(padded, lengths, kept)
        longer = None
        if self.config.fusion:
            assert isinstance(tower.front_end, LogMel)
            features, longer = with_views(features, framing.frames(lengths), views, tower.front_end)
            # Only training needs the fusion layers to run where there is nothing to fuse.
            longer = longer if self.training or views is not None else None
        return AudioInput(features, lengths, stripes, longer)

    def _from_log_mels(
        self, log_mels: Tensor, lengths: Tensor, stripes: Tensor | None
    ) -> AudioInput:
        framing = self.config.front_end
        if self.audio_tower.fixed_length:
            log_mels = pad_with_silence(log_mels, framing.clip_frames)
        longer = framing.frames(lengths) > framing.clip_frames if self.config.fusion else None
        return AudioInput(log_mels.float(), lengths, stripes, longer)

    def encode_text(self, ids: Tensor, mask: Tensor, layout: Tensor | None = None) -> Tensor:
        """Embed captions, given as the two (batch, tokens) tensors that `self.tokenizer` returns.

        Args:
            layout: for a tower that `packs`, how to run the captions without their padding.

        Returns:
            (batch, dim), float32, each row of unit length.
        """
        return self.embed_pooled("text", self._run_text_tower(ids, mask, layout).pooled)

    def audio_for_scoring(self, embeddings: Tensor) -> Tensor:
        """Return rows whose dot products with those of `text_for_scoring` say how well they match.

        They are the embeddings (batch, dim) themselves, except under `clap_mlploss`.
        """
        if not self.config.clap_mlploss:
            return embeddings
        return torch.cat([embeddings, self.audio_transform(embeddings).float()], 1)

    def text_for_scoring(self, embeddings: Tensor) -> Tensor:
        if not self.config.clap_mlploss:
            return embeddings
        ratio = (self.logit_scale_t - self.logit_scale_a).exp()
        return torch.cat([self.text_transform(embeddings).float(), ratio * embeddings], 1) / 2

    def set_logit_bias(self, value: float) -> None:
        """Give the model SigLIP's learned bias, at this value."""
        self.logit_bias = nn.Parameter(torch.full((1,), float(value), device=self.device))

    def add_frame_head(self) -> None:
        """Give the model a new frame head, which changes no clip's embedding."""
        config, tower = self.config, self.audio_tower
        if not tower.step_seconds:
            raise InputError(
                f"a frame head needs an audio tower that keeps time, and {config.amodel} sets no "
                "step_seconds (HTS-AT needs at least 32 --mels)"
            )
        head = FrameHead(config.embed_dim, config.front_end, tower.takes_log_mels)
        self.frame_head = head.to(self.device).train(self.training)
        self.config = replace(config, frame_head=True)

    def truncate(self, dim: int | None) -> Self:
        """Make this a model whose embeddings are the first `dim` numbers, normalised again.

        They keep their quality if the loss term `nested` trained them. A frame head is dropped.
        """
        config = self.config
        if dim in (None, config.embed_dim):
            return self
        if not (dim and 0 < dim < config.embed_dim):
            raise InputError(f"--truncate-dim must be from 1 to {config.embed_dim}, got {dim}")
        if config.clap_mlploss:
            raise InputError("--truncate-dim cannot cut what --clap-mlploss's MLPs read")
        for projection in (self.audio_projection, self.text_projection):
            last: Any = projection[-1]
            for name, rows in [*last.named_parameters()]:
                setattr(last, name, nn.Parameter(rows[:dim].clone()))
            last.out_features = dim
        self.frame_head = None
        self.config = replace(config, embed_dim=dim, frame_head=False)
        self.is_truncated = True
        return self

    @staticmethod
    def is_for_a_loss(name: str) -> bool:
        return bool(re.match(FOR_A_LOSS, name))

    @torch.no_grad()
    def clamp_logit_scales(self) -> None:
        self.logit_scale_a.clamp_(0, MAX_LOG_SCALE)
        self.logit_scale_t.clamp_(0, MAX_LOG_SCALE)


def create_model(
    config: ModelConfig, *, audio_files: Location | None = None, text_files: Location | None = None
) -> CLAP:
    """Build a model to train. All weights are random but those of Hugging Face towers.

    Args:
        audio_files, text_files: where to find such a tower's architecture, and the tokenizer.
            With them, no weights are downloaded, and that tower is random too.
    """
    audio_tower = create_audio_tower(config, audio_files)
    tokenizer = create_tokenizer(config, text_files)
    text_tower = create_text_tower(config, tokenizer.vocabulary_size, text_files)
    return CLAP(config, audio_tower, text_tower, tokenizer)


def _transform(dim: int) -> nn.Sequential:
    first, activation, last = _mlp(dim, dim)
    return nn.Sequential(first, activation, nn.Dropout(TRANSFORM_DROPOUT), last)


def _projection(width: int, config: ModelConfig) -> nn.Sequential:
    if config.projection == "mlp":
        return _mlp(width, config.embed_dim)
    return nn.Sequential(nn.LayerNorm(width, 1e-6), nn.Linear(width, config.embed_dim, bias=False))


def _mlp(width: int, dim: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, dim), nn.ReLU(), nn.Linear(dim, dim))
