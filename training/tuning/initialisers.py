"""`--init`: named ways to draw the starting weights."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from open_clap.model import CLAP
from open_clap.towers.huggingface_audio import HuggingFaceAudio
from open_clap.towers.huggingface_text import HuggingFaceText

INITIALISERS: dict[str, Callable[[Tensor], Tensor]] = {
    "xavier": nn.init.xavier_uniform_,
    "kaiming": partial(nn.init.kaiming_normal_, nonlinearity="relu"),
    "orthogonal": nn.init.orthogonal_,
}


def initialise(model: CLAP, name: str) -> None:
    """Draw the weights of linear layers and convolutions by the scheme `name`.

    Biases become 0. A Hugging Face tower keeps the weights that it came with.
    """
    own = (
        one for one in model.children() if not isinstance(one, HuggingFaceAudio | HuggingFaceText)
    )
    for module in (module for part in own for module in part.modules()):
        if isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d):
            INITIALISERS[name](module.weight)
            if module.bias is not None:
                nn.init.zeros_(module.bias)
