"""Tell the user what a source has left out, and stop if that is too much."""

import logging
from collections.abc import Sequence

from open_clap.errors import InputError
from training.data.source import Omissions, Source
from training.settings.data import DataConfig

log = logging.getLogger(__name__)

PROBLEMS_SHOWN = 20


def warn_of_omissions(source: Source) -> None:
    absent, bad, lost = source.omissions
    if absent:
        log.warning(f"{source.name}: left out {len(absent)} rows with no file, such as {absent[0]}")
    if bad:
        log.warning(f"{source.name}: left out {lost} bad rows or clips:{listed(bad)}")


def require_few_bad(name: str, usable: int, omissions: Omissions, config: DataConfig) -> None:
    _, bad, lost = omissions
    if config.too_many_bad(lost, lost + usable):
        raise InputError(
            f"{lost} of the {lost + usable} clips in {name} are bad, more than "
            f"--max-bad-fraction {config.max_bad_fraction}:{listed(bad)}"
        )


def listed(problems: Sequence[str]) -> str:
    more = ["python -m training.check lists them all"] * (len(problems) > PROBLEMS_SHOWN)
    return "".join(f"\n  {line}" for line in [*problems[:PROBLEMS_SHOWN], *more])
