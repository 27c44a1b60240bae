"""What every tower is, and what it takes and returns."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from open_clap.audio.logmel import LogMel
from open_clap.config import ModelConfig
from open_clap.errors import InputError


class AudioInput(NamedTuple):
    features: Tensor
    """What the tower's `features` made. Under fusion, four views: (batch, 4, frames, mels)."""
    lengths: Tensor
    """(batch,), each clip's samples before its padding."""
    stripes: Tensor | None = None
    """(batch, stripes, 4), for SpecAugment to blank out."""
    longer: Tensor | None = None
    """(batch,), which clips have views to fuse. Without it, the fusion layers do not run."""
    kept: Tensor | None = None
    """(batch, tokens), for a tower with `patch_frames`: the patches to run on, then -1s."""
    layout: Tensor | None = None
    """From `packing.lay_out`: how to run those without their padding."""


class TowerOutput(NamedTuple):
    tokens: Tensor
    """(batch, tokens, dim)."""
    mask: Tensor
    """(batch, tokens), False at padding."""
    pooled: Tensor
    """(batch, dim)."""


class Tower(nn.Module):
    """An encoder that returns a `TowerOutput`. Text towers take ids (batch, tokens) and a mask."""

    dim: int
    """Channels of the output."""
    fixed_length: bool = False
    """Whether every input is padded to the full length. If not, padding must change nothing."""
    packs: bool = False
    """Whether a text tower also takes a layout from `packing.lay_out`, as its third argument."""
    row_width: int | None = None
    """The width that its layouts must have, if the trainer has fixed one."""
    graphable: bool = False
    """Whether a CUDA graph can replay its passes: they never read a tensor on the host, draw random
    numbers only on the device, and do the same for all inputs of a shape."""

    def start_forward(self, *inputs: Any) -> Callable[[], TowerOutput]:
        """Call the tower, and return a function that gives its output.

        With CUDA graphs, the tower runs on a stream of its own until that function is called.
        """
        output = self(*inputs)
        return lambda: output

    def blocks(self) -> list[nn.Module]:
        """List the repeated layers, which are the units of compiling, sharding and freezing."""
        return []

    def methods_to_compile(self) -> list[tuple[nn.Module, str]]:
        """List what is to be compiled, each as a module and the method's name."""
        return [(block, "forward") for block in self.blocks()]

    def save(self, folder: Path) -> None:
        """Write whatever files it takes, besides the config, to build this tower offline."""


class AudioTower(Tower):
    """A tower that takes an `AudioInput`."""

    can_fuse: bool = False
    """Whether it takes the four views of feature fusion."""
    reads_lengths: bool = True
    """If not, it hears a clip's padding as part of the clip."""
    step_seconds: float | None = None
    """The time from one of its steps to the next, if it keeps time. A frame head needs this."""
    patch_frames: int | None = None
    """The frames in each of its tokens, if it heeds the `kept` and `layout` of its input."""

    def __init__(self, front_end: nn.Module) -> None:
        super().__init__()
        self.front_end = front_end

    @property
    def takes_log_mels(self) -> bool:
        """Whether its features are just log-mels, which can be computed ahead of time."""
        return isinstance(self.front_end, LogMel) and type(self).features is AudioTower.features

    def methods_to_compile(self) -> list[tuple[nn.Module, str]]:
        compiles = self.fixed_length and isinstance(self.front_end, LogMel)
        return [(self.front_end, "forward")] * compiles + super().methods_to_compile()

    def features(self, waveform: Tensor, lengths: Tensor) -> Tensor:
        """Turn (batch, samples) into the tower's input, usually log-mels (batch, frames, mels)."""
        return self.front_end(waveform)

    def kept_features(self, waveform: Tensor, lengths: Tensor, kept: Tensor) -> Tensor:
        """Compute `features`, of which only the patches in `AudioInput.kept` need be right."""
        return self.features(waveform, lengths)

    def with_steps(self, audio: AudioInput) -> tuple[TowerOutput, Tensor, Tensor]:
        """Run the tower, and also describe each step in time as `pooled` does the whole clip.

        Returns:
            What `forward` does, the steps (batch, steps, dim), and their mask (batch, steps). By
            default the steps are the tokens.
        """
        output = self(audio)
        return output, output.tokens, output.mask


def length_mask(lengths: Tensor, size: int) -> Tensor:
    """Turn lengths (batch,) into a mask (batch, size) that is False at padding."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]


def masked_mean(tokens: Tensor, mask: Tensor) -> Tensor:
    """Average (batch, tokens, dim) over the tokens where the mask (batch, tokens) is True."""
    return tokens.masked_fill(~mask[..., None], 0).sum(1) / mask.sum(1, keepdim=True)


def mean_and_peak(tokens: Tensor, mask: Tensor) -> Tensor:
    """Add the maximum to `masked_mean`. It keeps a brief event, which a long clip would dilute."""
    peaks = tokens.masked_fill(~mask[..., None], -torch.inf).amax(1)
    return masked_mean(tokens, mask) + peaks


def pool(tokens: Tensor, mask: Tensor, pooling: str) -> Tensor:
    """Reduce (batch, tokens, dim) to (batch, dim) by `cls`, `last` or else the mean."""
    if pooling == "cls":
        return tokens[:, 0]
    if pooling == "last":
        return tokens[torch.arange(tokens.shape[0], device=tokens.device), mask.sum(1) - 1]
    return masked_mean(tokens, mask)


def require_causal_pooling(config: ModelConfig) -> None:
    if config.text_pooling == "cls":
        raise InputError(
            f"{config.tmodel} reads left to right, so its first token knows nothing: "
            "use --text-pooling last or mean"
        )


def without_padding(tokens: Tensor, pooled: Tensor) -> TowerOutput:
    return TowerOutput(tokens, tokens.new_ones(tokens.shape[:2], dtype=torch.bool), pooled)


def towers_of(model: nn.Module) -> list[Tower]:
    return [module for module in model.modules() if isinstance(module, Tower)]


def unpadded(output: TowerOutput, steps: Tensor) -> tuple[TowerOutput, Tensor, Tensor]:
    """Make the result of `with_steps` for steps that have no padding."""
    return output, steps, steps.new_ones(steps.shape[:2], dtype=torch.bool)
