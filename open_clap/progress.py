"""Progress bars for work that is usually quick."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
BAR_AFTER_SECONDS = 2


def bar(items: Sequence[Item], unit: str, progress: bool | None = None) -> Iterable[Item]:
    """Wrap items in a progress bar, which by default is shown only on a terminal."""
    disable = None if progress is None else not progress
    return tqdm(items, unit=unit, disable=disable, delay=BAR_AFTER_SECONDS, leave=False)
