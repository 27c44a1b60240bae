"""The frame head: an embedding for each tenth of a second, in the space of the text tower."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from open_clap.config import FrontEndConfig
from open_clap.events import FRAMES_PER_SECOND
from open_clap.towers.base import length_mask, masked_mean

WIDTH, MEL_CHANNELS, DILATIONS, ANCHORS = 64, 16, (1, 2, 4, 1), 64
# A frame is made of the step that it lies in, and this many on each side.
REACH = 2
MEL_STEPS_PER_FRAME, RANGE_DB = 5, 80
# These let the outputs of a new head grow as fast as its hidden layers learn.
OUTPUT_GAIN, INITIAL_SCALE = 3, 10


class Frames(NamedTuple):
    """A frame's logit for a phrase is `scale` times their embeddings' cosine, plus its bias."""

    embeddings: Tensor
    """(batch, frames, dim), each of unit length."""
    biases: Tensor
    """(batch, frames, 1)."""
    scale: Tensor
    """(1,)."""

    def logits(self, phrases: Tensor) -> Tensor:
        """Score each clip's own phrases (batch, phrases, dim), as (batch, frames, phrases)."""
        with torch.autocast(phrases.device.type, enabled=False):
            return self.scale * self.embeddings @ phrases.mT + self.biases


class FrameHead(nn.Module):
    """Turns a tower's projected steps, which may be far apart, into ten frames a second.

    A frame is a weighted mean of the steps near it, so it stays in the space that the text tower
    knows. A small network picks the weights and a bias from where the sound changes, and cannot
    tell what the sound is. That is why the head also works for phrases that it never saw.
    """

    def __init__(self, dim: int, front_end: FrontEndConfig, reads_log_mels: bool) -> None:
        super().__init__()
        self.framing = front_end
        self.mel_layers = None
        if reads_log_mels:
            self.mel_layers = nn.ModuleList(
                [
                    nn.Conv2d(2, MEL_CHANNELS, (3, 5), (1, 2), (1, 2)),
                    nn.Conv2d(
                        *(MEL_CHANNELS, MEL_CHANNELS),
                        *((MEL_STEPS_PER_FRAME, 3), (MEL_STEPS_PER_FRAME, 2), (0, 1)),
                    ),
                ]
            )
        self.input = nn.Linear(2 + 2 * MEL_CHANNELS * reads_log_mels, WIDTH)
        self.layers = nn.ModuleList(
            nn.Conv1d(WIDTH, WIDTH, 3, padding=one, dilation=one) for one in DILATIONS
        )
        self.output = nn.Linear(WIDTH, 2 * REACH + 2)
        for parameter in self.output.parameters():
            nn.init.zeros_(parameter)
        # A phrase must beat these learned rivals, so one frame's scores compare with another's.
        self.anchors = nn.Parameter(0.01 * torch.randn(ANCHORS, dim))
        self.log_scale = nn.Parameter(torch.full((1,), math.log(INITIAL_SCALE)))

    def forward(
        self,
        steps: Tensor,
        step_mask: Tensor,
        step_seconds: float,
        log_mels: Tensor,
        lengths: Tensor,
    ) -> Frames:
        """Compute the frames of a whole clip's length. Those past a clip's end mean nothing.

        Args:
            steps: (batch, steps, dim), projected but not normalised.
            step_mask: (batch, steps), False at padding.
            log_mels: (batch, mel frames, mels), in dB. A head that reads none ignores them.
            lengths: (batch,), each clip's samples.
        """
        with torch.autocast(steps.device.type, enabled=False):
            frames, rate = frames_in_a_clip(self.framing), self.framing.sample_rate
            heard = length_mask((lengths * FRAMES_PER_SECOND - 1) // rate + 1, frames)
            steps, per_frame = steps.float(), 1 / FRAMES_PER_SECOND / step_seconds
            if per_frame > 1:
                steps, step_mask = _resampled(steps, step_mask, per_frame, frames), heard
                per_frame = 1
            units = F.normalize(steps, dim=2)
            clues = [_resampled(_contrasts(steps, units, step_mask), step_mask, per_frame, frames)]
            if self.mel_layers:
                clues.append(self._hear(self.mel_layers, log_mels.float(), lengths, heard))
            x = self.input(torch.cat(clues, 2)).mT
            for layer in self.layers:
                x = x + layer(F.gelu(x) * heard[:, None])
            gates, leanings = (OUTPUT_GAIN * self.output(F.gelu(x.mT))).split([1, 2 * REACH + 1], 2)

            embeddings = F.normalize(_weights(leanings, step_mask, per_frame) @ units, dim=2)
            scale = self.log_scale.exp()
            rivals = scale * embeddings @ F.normalize(self.anchors, dim=1).T
            return Frames(embeddings, gates - rivals.logsumexp(2, keepdim=True), scale)

    def _hear(
        self, layers: nn.ModuleList, log_mels: Tensor, lengths: Tensor, heard: Tensor
    ) -> Tensor:
        """Describe each frame as (batch, frames, channels), whatever the clip's level and bands."""
        framing, count = self.framing, heard.shape[1] * MEL_STEPS_PER_FRAME
        mask = length_mask(framing.frames(lengths), log_mels.shape[1])
        top = log_mels.masked_fill(~mask[..., None], -torch.inf).amax((1, 2), keepdim=True)
        log_mels = log_mels.maximum(top - RANGE_DB)
        bands = masked_mean(log_mels, mask)[:, None]
        hops = framing.sample_rate / framing.hop_samples / FRAMES_PER_SECOND / MEL_STEPS_PER_FRAME
        fine = _resampled(log_mels, mask, hops, count)
        x = torch.stack([(fine - bands.mean(2, keepdim=True)) / 20, (fine - bands) / 10], 1)
        x = x * heard.repeat_interleave(MEL_STEPS_PER_FRAME, 1)[:, None, :, None]
        for layer in layers:
            x = F.gelu(layer(x))
        return torch.cat([x.mean(3), x.amax(3)], 1).mT


def frames_in_a_clip(front_end: FrontEndConfig) -> int:
    return math.ceil(front_end.clip_samples * FRAMES_PER_SECOND / front_end.sample_rate)


def _contrasts(steps: Tensor, units: Tensor, mask: Tensor) -> Tensor:
    """Compare each step with its clip, in length and direction: (batch, steps, 2)."""
    sizes = steps.norm(dim=2, keepdim=True).clamp(min=1e-6).log()
    usual = F.normalize(masked_mean(units, mask), dim=1)
    return torch.cat([sizes - masked_mean(sizes, mask)[:, None], units @ usual[..., None]], 2)


def _places(count: int, spacing: float, mask: Tensor) -> Tensor:
    """Place the centres of `count` new steps among the old, as (batch, count, 1), within a clip."""
    centres = (torch.arange(count, device=mask.device) + 0.5) * spacing - 0.5
    return centres.clamp(min=0).minimum(mask.sum(1, keepdim=True) - 1)[..., None]


def _resampled(values: Tensor, mask: Tensor, spacing: float, count: int) -> Tensor:
    """Interpolate or average (batch, steps, channels) to `count` steps, each `spacing` old ones."""
    width = max(spacing, 1)
    offsets = torch.arange(-math.ceil(width), math.ceil(width) + 1, device=mask.device)
    places = _places(count, spacing, mask)
    near = places.round().long() + offsets
    weights = (1 - (near - places).abs() / width).clamp(min=0) * _exists(near, mask)
    rows = torch.arange(values.shape[0], device=mask.device)[:, None, None]
    taken = values[rows, near.clamp(0, mask.shape[1] - 1)]
    return (taken * weights[..., None]).sum(2) / weights.sum(2, keepdim=True)


def _weights(leanings: Tensor, mask: Tensor, spacing: float) -> Tensor:
    """Weight the steps for each frame, as (batch, frames, steps). The nearest count most at first.

    Args:
        leanings: (batch, frames, 2 * REACH + 1), added to the logits of the steps within reach.
    """
    places = _places(leanings.shape[1], spacing, mask)
    near = places.round().long() + torch.arange(-REACH, REACH + 1, device=mask.device)
    logits = (leanings - (near - places).square()).masked_fill(~_exists(near, mask), -torch.inf)
    is_step = near[..., None] == torch.arange(mask.shape[1], device=mask.device)
    return (logits.softmax(2)[..., None] * is_step).sum(2)


def _exists(steps: Tensor, mask: Tensor) -> Tensor:
    return (steps >= 0) & (steps < mask.sum(1)[:, None, None])
