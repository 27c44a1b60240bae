"""Score evaluations, to choose which checkpoints stay and when to stop early."""

import math
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

from open_clap.errors import InputError
from open_clap.io.atomic import partial_path
from open_clap.weights.checkpoint import checkpoints_in, read_state
from training.settings.sections import KeepingConfig

LOWER_IS_BETTER = ("loss", "_rank")

Results = Mapping[str, float] | None
BEST_LINK = "best"


class Score:
    def __init__(self, config: KeepingConfig, keys: Sequence[str]) -> None:
        """`keys` are the metrics that the run will report, as `<set>/<metric>`."""
        wanted = config.save_top_performance or config.early_stop_patience
        self._keys = _select(config, keys) if wanted else []
        mode = config.top_k_checkpoint_select_mode
        lowest = all(key.endswith(LOWER_IS_BETTER) for key in self._keys)
        self._sign = -1 if mode == "min" or (mode == "auto" and lowest) else 1

    def __call__(self, results: Results) -> float | None:
        """Score an evaluation, higher being better. Return None if a metric is absent or NaN."""
        if not (self._keys and results) or any(results.get(key) is None for key in self._keys):
            return None
        mean = fmean(results[key] for key in self._keys)
        return self._sign * mean if math.isfinite(mean) else None


class EarlyStopping:
    """Saves no state: a resumed run shows it `results.jsonl` again."""

    def __init__(self, config: KeepingConfig, score: Score) -> None:
        self._config, self._score = config, score
        self._best, self._since_best = -float("inf"), 0

    def see(self, results: Results) -> None:
        if (value := self._score(results)) is None:
            return
        self._since_best += 1
        if value > self._best + self._config.early_stop_min_delta:
            self._best, self._since_best = value, 0

    @property
    def is_due(self) -> bool:
        patience = self._config.early_stop_patience
        return patience is not None and self._since_best >= patience


def _select(config: KeepingConfig, keys: Sequence[str]) -> list[str]:
    """The keys whose mean is the score."""
    name, wanted = config.top_k_checkpoint_select_dataset, config.top_k_checkpoint_select_metric
    pairs = [(one[0], one[2]) for one in (key.rpartition("/") for key in keys)]
    if not pairs:
        raise InputError("--save-top-performance and --early-stop-patience need --val-data")
    sets = list(dict.fromkeys(of for of, _ in pairs))
    if name != "all" and name not in sets:
        raise InputError(
            f"--top-k-checkpoint-select-dataset {name} is not all, nor one of {', '.join(sets)}"
        )
    own = [pair for pair in pairs if name in ("all", pair[0])]
    ending = "_" + wanted.lstrip("_")
    found = [pair for pair in own if pair[1] == wanted] or [p for p in own if p[1].endswith(ending)]
    if not found:
        raise InputError(
            f"--top-k-checkpoint-select-metric {wanted} is none of the metrics of {name}, nor how "
            f"one ends: {', '.join(dict.fromkeys(metric for _, metric in own))}"
        )
    # Retrieval has a figure for all sets pooled; other metrics are averaged over the sets.
    pooled = [pair for pair in found if pair[0] == name]
    return [f"{of}/{metric}" for of, metric in pooled or found]


class Retention:
    """Deletes the checkpoints that are neither new nor among the best.

    Each checkpoint holds its own evaluation, so the folder alone says which are the best.
    """

    def __init__(self, folder: Path, config: KeepingConfig, score: Score) -> None:
        self._folder, self._config, self._score = folder, config, score
        self.keeps_best = config.save_top_performance or int(bool(config.early_stop_patience))
        """How many of the best are kept. Stopping early needs one to go back to."""

    def better_than(self, results: Results) -> Path | None:
        """Find the best checkpoint, if it beats this evaluation."""
        given = Path()
        best = self._best({given: {"results": results}, **self._states()})
        return best[0] if best and best[0] != given else None

    def is_among_best(self, results: Results) -> bool:
        new = Path()
        return new in self._best({**self._states(), new: {"results": results}})

    def choose(self, states: Mapping[Path, Mapping[str, Any]]) -> tuple[list[Path], set[Path]]:
        """Of checkpoints, oldest first, return the best in order, and all that are to stay."""
        # Two, so that there is one to fall back on.
        best, newest = self._best(states), list(states)[-2:]
        regular = [path for path in states if path in newest or states[path]["lasting"]]
        return best, {*regular[-(self._config.keep_checkpoints or len(regular)) :], *best}

    def prune(self) -> None:
        best, kept = self.choose(states := self._states())
        self._link_to(best, states)
        for path in states.keys() - kept:
            # Renamed first, so that a kill cannot leave half a checkpoint under its real name.
            shutil.rmtree(path.rename(partial_path(path)))

    def _link_to(self, best: list[Path], states: Mapping[Path, Mapping[str, Any]]) -> None:
        """Point `best` at the best checkpoint. With none, it must not go on naming an old one."""
        link, new = self._folder / BEST_LINK, partial_path(self._folder / BEST_LINK)
        # Some file systems have no links.
        with suppress(InputError, OSError):
            # Copying a run's folder may have made the link a second copy of a checkpoint.
            if not link.is_symlink() and link.is_dir() and read_state(link) in states.values():
                shutil.rmtree(link)
            if best:
                new.symlink_to(best[0].name)
                new.replace(link)
            elif link.is_symlink():
                link.unlink()

    def _states(self) -> dict[Path, dict[str, Any]]:
        states = {}
        for path in checkpoints_in(self._folder):
            with suppress(InputError):
                states[path] = read_state(path)
        return states

    def _best(self, states: Mapping[Path, Mapping[str, Any]]) -> list[Path]:
        """List the best checkpoints, best first. Of equals, the earlier is the better."""
        scores = {
            path: score
            for path, state in states.items()
            if (score := self._score(state["results"])) is not None
        }
        return sorted(scores, key=lambda path: -scores[path])[: self.keeps_best]
