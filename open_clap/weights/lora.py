"""Fold LoRA's updates into the weights, so that a saved model needs no peft."""

from collections.abc import Mapping

from torch import Tensor

SCALE = "lora_scale"
"""What the trainer saves for each adapted layer, beside peft's tensors."""


def merge_lora(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The state of the same model without adapters. That of a plain model stays as it is."""
    merged = {name.replace(".base_layer.", "."): tensor for name, tensor in tensors.items()}
    for layer in [name.removesuffix(SCALE) for name in tensors if name.endswith(f".{SCALE}")]:
        up, down = (merged.pop(f"{layer}lora_{part}.default.weight") for part in "BA")
        scale = merged.pop(layer + SCALE).to(up.device)
        merged[f"{layer}weight"] = merged[f"{layer}weight"] + scale * up @ down
    return merged
