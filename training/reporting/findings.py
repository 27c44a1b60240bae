"""Read a run's logs, and say what looks wrong in them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

from open_clap.errors import InputError
from open_clap.io.urls import without_secrets
from training.checkpoint.folder import RunFolder, read_records
from training.checkpoint.identity import Identity
from training.reporting.examples import read_showcases
from training.reporting.meters import STARVED_SHARE, decodes_audio
from training.settings.config_file import read_config_file

# ---- What a run folder says of its run so far.

Points = list[tuple[float, float]]


@dataclass(frozen=True, kw_only=True)
class History:
    name: str
    command: str
    settings: dict[str, Any]
    train: list[dict[str, Any]]
    results: list[dict[str, Any]]
    showcases: dict[str, Any]

    @classmethod
    def read(cls, folder: RunFolder, name: str) -> Self:
        if not folder.identity.is_file():
            raise InputError(f"{folder.path} is not a run folder: it has no {folder.identity.name}")
        return cls(
            name=name,
            command=Identity.read(folder.identity).command,
            settings=without_secrets(read_config_file(str(folder.config))),
            train=read_records(folder.train_log),
            results=read_records(folder.results),
            showcases=read_showcases(folder.examples),
        )

    def keys(self) -> list[str]:
        return list({key: None for record in [*self.train, *self.results] for key in record})

    def sets(self) -> list[str]:
        ending = "/num_samples"
        return [key.removesuffix(ending) for key in self.keys() if key.endswith(ending)]

    def points(self, key: str) -> Points:
        """Steps and values, where those are finite."""
        records = [*self.train, *self.results]
        return [(one["step"], one[key]) for one in records if one.get(key) is not None]

    def values(self, key: str) -> list[float]:
        return [value for _, value in self.points(key)]


# ---- Say in words what looks wrong with a run, and what to try.

# Of the log's lines, the latest that are judged, and the fewest that say anything.
RECENT_SHARE, FEWEST = 0.25, 3
NEAR_CHANCE, ALL_ALIKE = 0.98, 0.995
LOWEST_SCALE, HIGHEST_SCALE = 1.01, 99.5
MANY = 0.01
OVERFITTED = 1.2
# A score has fallen once it has lost more than this share, and more than this many clips' worth.
FALLEN_SHARE, FALLEN_CLIPS = 0.05, 1.5
WATCHED = ("zero_shot_acc", "text_to_audio_mAP@10")


def findings(run: History) -> list[str]:
    checks = (_collapse, _scale, _starving, _skipping, _overfitting, _forgetting)
    return [text for check in checks for text in check(run)]


def _collapse(run: History) -> Iterator[str]:
    for name in run.sets():
        for side, what in (("audio", "clips"), ("text", "captions")):
            step, cosine = [(0, 0), *run.points(f"{name}/{side}_likeness")][-1]
            if step and cosine > ALL_ALIKE:
                yield (
                    f"The model looks collapsed: the {what} of {name} all get nearly the same "
                    f"embedding (mean cosine {cosine:.4f}). Try a lower --lr or a longer --warmup."
                )
    losses, chance = _recent(run, "loss"), _recent(run, "chance_loss")
    stopped_rising = len(rates := run.values("lr")) > 1 and rates[-1] <= rates[-2]
    warmed_up = losses and (stopped_rising or run.train[-1]["step"] > run.settings["warmup"])
    if warmed_up and chance and fmean(losses) > NEAR_CHANCE * fmean(chance):
        yield (
            f"The loss ({fmean(losses):.2f}) is no better than chance ({fmean(chance):.2f}). Try a "
            "lower --lr, and check that the captions belong to their clips."
        )


def _scale(run: History) -> Iterator[str]:
    if not (scales := _recent(run, "logit_scale")):
        return
    if min(scales) > HIGHEST_SCALE:
        yield (
            "The logit scale is stuck at its upper limit of 100. That is usual late in a long run; "
            "early, it means that the training pairs are being learnt by heart."
        )
    if max(scales) < LOWEST_SCALE:
        yield "The logit scale is stuck at its lower limit of 1: the model trusts no similarity."


def _starving(run: History) -> Iterator[str]:
    if not decodes_audio(run.settings):
        return
    if (waits := _recent(run, "data_wait")) and fmean(waits) > STARVED_SHARE:
        yield (
            f"The device is starved: {fmean(waits):.0%} of the time goes on waiting for data. "
            "Raise --workers, or train from training.pack --features."
        )


def _skipping(run: History) -> Iterator[str]:
    steps = run.train[-1]["step"] if run.train else 0
    if (bad := sum(run.values("bad_clips"))) > MANY * steps * run.settings["global_batch_size"]:
        yield (
            f"Many training clips were skipped: {bad} could not be read, and were replaced. "
            "out.log names them, and training.check finds them all."
        )
    # float16 skips some steps to find its loss scale.
    allowed = MANY * steps + 16 * (run.settings["precision"] == "amp")
    if (skipped := sum(run.values("skipped_steps"))) > allowed:
        yield f"{skipped} steps were skipped for a non-finite loss or gradient. Try a lower --lr."
    for name in run.sets():
        bad, good = ([0, *run.values(f"{name}/{key}")][-1] for key in ("num_bad", "num_samples"))
        if bad > MANY * good:
            yield f"{bad} clips of {name} are left out, so its scores are of only {good}."


def _overfitting(run: History) -> Iterator[str]:
    for name in run.sets():
        if len(losses := run.points(f"{name}/loss")) >= FEWEST:
            step, lowest = min(losses, key=lambda point: point[1])
            if losses[-1][1] > OVERFITTED * lowest:
                yield (
                    f"The loss on {name} was lowest at step {step}, and has risen from "
                    f"{lowest:.2f} to {losses[-1][1]:.2f}. The model may be overfitting."
                )


def _forgetting(run: History) -> Iterator[str]:
    return forgetting(run.results)


def forgetting(results: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Name each set whose latest score is well below the one before training."""
    start = results[0] if results and not results[0]["step"] else {}
    for name in (key.removesuffix("/num_samples") for key in start if key.endswith("/num_samples")):
        for key in [key for key in (f"{name}/{one}" for one in WATCHED) if start.get(key)][:1]:
            now = [one[key] for one in results if one.get(key) is not None][-1]
            allowed = max(FALLEN_SHARE * start[key], FALLEN_CLIPS / start[f"{name}/num_samples"])
            if start[key] - now > allowed:
                yield (
                    f"The model is forgetting: {key} has fallen from {start[key]:.3f} at the start "
                    f"to {now:.3f}. Try a higher --anchor, a lower --lr, or "
                    "training.compare --interpolate 0.5."
                )


def _recent(run: History, key: str) -> list[float]:
    """The first line, which has the start-up in it, never counts."""
    values = run.values(key)[1:]
    return values[-max(FEWEST, int(RECENT_SHARE * len(values))) :] if len(values) >= FEWEST else []
