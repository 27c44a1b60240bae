"""Which checkpoints stay: the newest, and those with the best scores."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from open_clap.atomic import partial_path
from open_clap.errors import InputError
from open_clap.weights.checkpoint import checkpoints_in, read_state
from training.run.score import Results, Score
from training.settings.sections import KeepingConfig

BEST_LINK = "best"


class Retention:
    """Each checkpoint holds its own evaluation, so the folder alone says which are the best."""

    def __init__(self, folder: Path, config: KeepingConfig, score: Score) -> None:
        self._folder, self._config, self._score = folder, config, score
        self.keeps_best = config.save_top_performance > 0

    def is_among_best(self, results: Results) -> bool:
        new = Path()
        return new in self._best({**self._states(), new: {"results": results}})

    def prune(self) -> None:
        states = self._states()
        # Two, so that there is one to fall back on.
        best, newest = self._best(states), list(states)[-2:]
        regular = [path for path in states if path in newest or states[path]["lasting"]]
        kept = {*regular[-(self._config.keep_checkpoints or len(regular)) :], *best}
        if best:
            link = partial_path(self._folder / BEST_LINK)
            # Some file systems have no links.
            with suppress(OSError):
                link.symlink_to(best[0].name)
                link.replace(self._folder / BEST_LINK)
        for path in states.keys() - kept:
            # Renamed first, so that a kill cannot leave half a checkpoint under its real name.
            shutil.rmtree(path.rename(partial_path(path)))

    def _states(self) -> dict[Path, dict[str, Any]]:
        states = {}
        for path in checkpoints_in(self._folder):
            with suppress(InputError):
                states[path] = read_state(path)
        return states

    def _best(self, states: Mapping[Path, Mapping[str, Any]]) -> list[Path]:
        """Of equals, the earlier is the better."""
        scores = {
            path: score
            for path, state in states.items()
            if (score := self._score(state["results"])) is not None
        }
        return sorted(scores, key=lambda path: -scores[path])[: self._config.save_top_performance]
