"""A picture of a confusion matrix."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from open_clap.atomic import new_file
from open_clap.messages import printable

MAX_NAMED, MAX_COUNTED = 120, 25
NAME_CHARACTERS = 32
INCHES_PER_CLASS = 0.22


def draw_confusion(path: Path, counts: Tensor, names: Sequence[str], title: str) -> None:
    """Draw a confusion matrix to a PNG file.

    `counts` is (true classes, predicted classes). Each row is shaded by its own shares.
    """
    from matplotlib.figure import Figure

    named = len(names) <= MAX_NAMED
    side = max(6, 3 + INCHES_PER_CLASS * len(names)) if named else 12
    figure = Figure(figsize=(side + 1, side), layout="constrained")
    axes = figure.add_subplot()
    shares = counts / counts.sum(1, keepdim=True).clamp(min=1)
    image = axes.imshow(shares.numpy(), cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
    figure.colorbar(image, shrink=0.6, label="share of the true class")
    # Or dollar signs in a user's text would be read as mathematics.
    axes.set_title(printable(title), parse_math=False)
    axes.set(xlabel="predicted class", ylabel="true class")
    if named:
        ticks, labels = range(len(names)), [printable(name)[:NAME_CHARACTERS] for name in names]
        axes.set_xticks(ticks, labels, rotation=90, fontsize=9, parse_math=False)
        axes.set_yticks(ticks, labels, fontsize=9, parse_math=False)
    for row, column in counts.nonzero().tolist() if len(names) <= MAX_COUNTED else ():
        colour = "white" if shares[row, column] > 0.5 else "black"
        text = f"{round(counts[row, column].item(), 1):g}"
        axes.text(column, row, text, ha="center", va="center", fontsize=8, color=colour)
    with warnings.catch_warnings(), new_file(path) as partial:
        # The table of classes has the names that the font cannot draw.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(partial, format="png", dpi=110)
