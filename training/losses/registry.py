"""Find a loss by its name."""

from collections.abc import Callable

from torch import Tensor

from training.losses.pairs import Pairs
from training.losses.sigmoid import sigmoid_loss
from training.losses.softmax import softmax_loss
from training.plugins import load_plugin
from training.settings.methods import LossConfig

Loss = Callable[[Pairs, LossConfig], Tensor]
"""Returns (own rows,), in float32."""

LOSSES: dict[str, Loss] = {"infonce": softmax_loss, "siglip": sigmoid_loss}


def find_loss(name: str) -> Loss:
    return LOSSES.get(name) or load_plugin(name, "--loss")
