"""The one figure by which evaluations are compared, for keeping the best and for stopping early."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from open_clap.errors import InputError
from training.settings.sections import KeepingConfig

LOWER_IS_BETTER = ("loss", "_rank")

Results = Mapping[str, float] | None


class Score:
    def __init__(self, config: KeepingConfig, keys: Sequence[str]) -> None:
        """`keys` are the metrics that the run will report, as `<set>/<metric>`."""
        wanted = config.save_top_performance or config.early_stop_patience
        self._keys = _select(config, keys) if wanted else []
        mode = config.top_k_checkpoint_select_mode
        lowest = all(key.endswith(LOWER_IS_BETTER) for key in self._keys)
        self._sign = -1 if mode == "min" or (mode == "auto" and lowest) else 1

    def __call__(self, results: Results) -> float | None:
        """Higher is better. None if the evaluation lacks one of its metrics."""
        if not (self._keys and results) or any(results.get(key) is None for key in self._keys):
            return None
        return self._sign * fmean(results[key] for key in self._keys)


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
