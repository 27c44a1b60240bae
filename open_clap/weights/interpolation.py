"""Blend fine-tuned weights with those that they started from (Wortsman et al., 2022)."""

from open_clap.errors import InputError
from open_clap.model import CLAP


def interpolate(model: CLAP, start: CLAP, weight: float) -> CLAP:
    """Make `model` `weight` of itself and the rest of `start`, and return it."""
    if not 0 <= weight <= 1:
        raise InputError(f"--interpolate must be from 0 to 1, got {weight}")
    ours, theirs = model.state_dict(), start.state_dict()
    # Layers that only a loss added have no start, and stay as they are.
    shared = [name for name in ours if name in theirs or not model.is_for_a_loss(name)]
    for name in shared:
        if name not in theirs or theirs[name].shape != ours[name].shape:
            raise InputError(f"cannot interpolate between two models that differ in {name}")
    for name in shared:
        if ours[name].is_floating_point():
            ours[name].lerp_(theirs[name].to(model.device), 1 - weight)
    return model
