"""Score several models on the same sets, and test each against the first."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from open_clap.audio.excerpt import Excerpt
from open_clap.errors import InputError
from open_clap.inference import inferring
from open_clap.messages import printable
from open_clap.model import CLAP
from open_clap.weights.loading import interpolate
from training.data.source import Needs
from training.data.sources.catalog import Catalog
from training.distributed.console import console
from training.distributed.join import join_world
from training.distributed.world import World
from training.evaluation.bootstrap import Statistic, interval, resampled
from training.evaluation.contrastive import PROTOCOLS, score_sets
from training.evaluation.outcome import Outcome
from training.evaluation.reports.details import claim_details, write_csv, write_result
from training.evaluation.reports.tables import HEADLINES, aligned
from training.evaluation.validation_set import ValidationSet, with_frozen_towers
from training.jobs.evaluate import load_model, open_sets, with_precision
from training.optim.precision import Precision
from training.settings.sections import Settings

log = logging.getLogger(__name__)

# ---- Paired differences between two models' outcomes on one set.

ROUNDING, FEWEST_GROUPS = 1e-12, 20


class ClassChange(NamedTuple):
    name: str
    clips: int
    a: float
    """The first model's recall or, where clips have several labels, its average precision."""
    b: float


def differences(
    name: str, a: Outcome, b: Outcome, groups: Tensor, resamples: int
) -> dict[str, dict[str, float]]:
    """Apply `paired_test` to each metric that is a mean over clips or classes.

    Args:
        groups: (the source's clips,), a number that is equal for clips which are not independent.
    """
    if not (a.retrieved and b.retrieved):
        raise InputError(f"{name} cannot be scored: a model's embeddings are not finite")
    if a.retrieved.clips != b.retrieved.clips:
        raise InputError(f"the models could not read the same clips of {name}")
    both = a.retrieved.retrieval.statistics(), b.retrieved.retrieval.statistics()
    found = paired_test(*both, groups[a.retrieved.clips], resamples)
    if a.classified and b.classified:
        both = a.classified.classification.statistics(), b.classified.classification.statistics()
        more = paired_test(*both, groups[a.classified.clips], resamples)
        found |= {f"zero_shot_{metric}": figures for metric, figures in more.items()}
    return found


def paired_test(
    a: Mapping[str, Statistic], b: Mapping[str, Statistic], groups: Tensor, resamples: int
) -> dict[str, dict[str, float]]:
    """Draw the same groups of clips again for both models, and test whether their metrics differ.

    The p-value is the share of the resamples whose difference lies as far from the observed one
    as that does from 0. With under 20 groups it is that of a t-test.

    Args:
        groups: (clips,), the number of each one's group.

    Returns:
        For each metric: `a`, `b`, their `difference`, its 95% `low` and `high`, and `p_value`.
    """
    numbers, places = groups.unique(return_inverse=True)

    def change(metric: str) -> Statistic:
        return lambda counts: b[metric](counts[places]) - a[metric](counts[places])

    found, once = {}, torch.ones(len(groups), 1, dtype=torch.float64)
    for metric, drawn in resampled(
        {one: change(one) for one in a}, len(numbers), resamples
    ).items():
        first, second = a[metric](once).item(), b[metric](once).item()
        difference = second - first
        as_far = ((drawn - difference).abs() >= abs(difference) - ROUNDING).sum().item()
        found[metric] = {
            "a": first,
            "b": second,
            "difference": difference,
            **interval(drawn),
            "p_value": (1 + as_far) / (1 + resamples),
        }
        if len(numbers) < FEWEST_GROUPS:
            found[metric] |= _t_test(difference, drawn, len(numbers))
    return found


def _t_test(difference: float, drawn: Tensor, groups: int) -> dict[str, float]:
    """Test by Student's t, as the resamples of few groups spread too little by themselves."""
    from scipy.stats import t

    freedom = max(groups - 1, 1)
    error = max(drawn.std(correction=0).item() * (groups / freedom) ** 0.5, ROUNDING)
    reach = float(t.ppf(0.975, freedom)) * error * (error > ROUNDING)
    p_value = 2 * float(t.sf(abs(difference) / error, freedom))
    # Equal models have this chance that all the groups lean the same way.
    least = max(2.0 ** (1 - groups), 1 / (1 + len(drawn)))
    return {"low": difference - reach, "high": difference + reach, "p_value": max(p_value, least)}


def class_changes(a: Outcome, b: Outcome) -> list[ClassChange]:
    """List the classes that have clips, from the greatest gain to the greatest loss."""
    if not (a.classified and b.classified):
        return []
    first, second = a.classified.classification, b.classified.classification
    clips, several = first.truth.sum(0), (first.truth.sum(1) > 1).any()
    scores = (
        one.average_precisions if several else (one.first_places * one.truth).sum(0) / clips
        for one in (first, second)
    )
    rows = map(
        ClassChange, a.classified.classes.names, clips.tolist(), *(x.tolist() for x in scores)
    )
    return sorted((one for one in rows if one.clips), key=lambda one: one.a - one.b)


# ---- Score several models on the same sets, and test each against the first.

CLASSES_SHOWN = 5

Outcomes = dict[str, Outcome]


def compare_models(
    models: Sequence[Settings], group_by: str | None, shares: Sequence[float]
) -> dict[str, Any]:
    """Do the work of `training.compare`, on every rank.

    Returns:
        The second model's differences from the first. `comparisons` has those of each later one.
    """
    settings = models[0]
    with join_world(settings.hardware) as world, console(world.is_main):
        log.info("Opening the data")
        sets = world.run_on_all_ranks(lambda: open_sets(settings, PROTOCOLS, world))
        groups = world.run_on_all_ranks(
            lambda: [_groups(data, settings, group_by) for data in sets]
        )
        if folder := settings.run.output and Path(settings.run.output).expanduser():
            world.on_main(lambda: claim_details(folder, "compare", sets))
        if shares:
            # Models that cannot be blended are refused before any is scored.
            world.run_on_all_ranks(lambda: _load(models[1], settings, shares[0], []))
        scored = _score(models, shares, world)
        (baseline, first), comparisons = next(scored), []
        changes: dict[str, list[list[Any]]] = {data.name: [] for data in sets}
        for name, outcomes in scored:
            log.info("\nA: %s\nB: %s", printable(baseline), printable(name))
            comparisons.append(figures := dict[str, Any](model=name))
            for data, own in zip(sets, groups, strict=True):
                a, b = first[data.name], outcomes[data.name]
                found = differences(data.name, a, b, own, data.resamples)
                classes = class_changes(a, b)
                log.info("%s", _table(data.name, found, classes))
                changes[data.name] += [[name, *one, one.b - one.a] for one in classes]
                for metric, some in found.items():
                    figures |= {f"{data.name}/{metric}/{key}": x for key, x in some.items()}
                for key, ends in zip(("gained", "lost"), _ends(classes), strict=True):
                    figures[f"{data.name}/classes_{key}"] = {x.name: x.b - x.a for x in ends}
        result = {"baseline": baseline, **comparisons[0], "comparisons": comparisons}
        if folder:
            world.on_main(lambda: _write(folder, changes, result))
        return result


def _score(
    models: Sequence[Settings], shares: Sequence[float], world: World
) -> Iterator[tuple[str, Outcomes]]:
    """Yield each model's name and outcomes, then each blend's. One is in memory at a time."""
    for settings, share in [*((one, None) for one in models), *((models[1], x) for x in shares)]:
        name = str(settings.run.pretrained)
        name = name if share is None else f"{share:g} of {name}"
        log.info("Scoring %s", printable(name))
        yield name, _outcomes(with_precision(settings, world), models[0], share, world)


def _outcomes(settings: Settings, first: Settings, share: float | None, world: World) -> Outcomes:
    def load() -> tuple[CLAP, list[ValidationSet]]:
        sets = open_sets(settings, PROTOCOLS, world, quiet=True)
        return _load(settings, first, share, sets), sets

    model, sets = world.run_on_all_ranks(load)
    precision = Precision(settings.hardware.precision, world.device)
    with inferring(model.to(world.device), gradients=False), precision.autocast():
        return {
            data.name: score_sets(model, [data])[data.name] for data in with_frozen_towers(sets)
        }


def _load(
    settings: Settings, first: Settings, share: float | None, sets: list[ValidationSet]
) -> CLAP:
    model = load_model(settings, sets)
    return model if share is None else interpolate(model, load_model(first, []), share)


def _groups(data: ValidationSet, settings: Settings, column: str | None) -> Tensor:
    """Number (clips,) what is resampled as one: a column's cell, or else a clip's audio file."""
    source, clips = data.source, range(len(data.source))
    if column:
        source = Catalog.create(settings.data).open(
            data.spec, data.where, needs=Needs(columns=(column,))
        )
        keys: list[Any] = [source.item(clip).columns[column].strip() or clip for clip in clips]
    elif source.has_files:
        # Not the audio itself, which may be in memory.
        audio = enumerate(source.item(clip).audio for clip in clips)
        keys = [(hash(x.file), x.place) if isinstance(x, Excerpt) else n for n, x in audio]
    else:
        keys = [*clips]
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    if len(numbers) < 2 and column:
        raise InputError(
            f"all clips of {data.name} have the same {column}, so none can be resampled"
        )
    return torch.tensor([numbers[key] for key in keys] if len(numbers) > 1 else clips)


def _ends(classes: Sequence[ClassChange]) -> list[list[ClassChange]]:
    """Pick the classes that gained most, and those that lost most."""
    gained = [one for one in classes if one.b > one.a][:CLASSES_SHOWN]
    return [gained, [one for one in reversed(classes) if one.b < one.a][:CLASSES_SHOWN]]


def _table(name: str, found: dict[str, dict[str, float]], classes: Sequence[ClassChange]) -> str:
    rows = [[printable(name), "A", "B", "B - A", "95% interval", "p"]]
    for metric in (metric for metric in found if metric in HEADLINES):
        cells = "{a:.3f} {b:.3f} {difference:+.3f} [{low:+.3f},{high:+.3f}] {p_value:.3f}"
        rows.append(
            [metric, *(one.replace(",", ", ") for one in cells.format(**found[metric]).split())]
        )
    lines = ["", *aligned(rows)]
    for word, ends in zip(("Gained", "Lost"), _ends(classes), strict=True):
        shown = ", ".join(f"{printable(one.name)} {one.b - one.a:+.2f}" for one in ends)
        lines += [f"{word} most: {shown}"] * bool(ends)
    return "\n".join(lines)


def _write(folder: Path, changes: dict[str, list[list[Any]]], result: dict[str, Any]) -> None:
    for name, rows in changes.items():
        if rows:
            header = ("model", "class", "clips", "a", "b", "difference")
            write_csv(folder / f"compare-{name}-classes.csv", header, rows)
    write_result(folder, "compare", result)
