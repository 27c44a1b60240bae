"""Build a model and give it weights, from one source or blended from two."""

import logging
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from open_clap.config import (
    FRONT_END_SETTINGS,
    History,
    ModelConfig,
    Stage,
    flat_settings,
    model_config,
    same_tower,
    with_implied,
)
from open_clap.errors import InputError, flag
from open_clap.huggingface import Location, commit_of, is_location, split_revision
from open_clap.model import CLAP, create_model
from open_clap.plugins import is_plugin, refuse_code
from open_clap.towers.registry import TEXT_TOWERS
from open_clap.towers.swin import use_kernels
from open_clap.weights.history import (
    BLEND,
    START,
    UNRECORDED,
    attach,
    changed_settings,
    history_of,
    hub_id,
    hub_towers,
    joined,
    shared_name,
)
from open_clap.weights.locate import open_pretrained
from open_clap.weights.pretrained import OWN_LAYOUT, Part, Pretrained

log = logging.getLogger(__name__)

# ---- Build a model without drawing its random weights, which takes longer than loading real ones.

DRAWS = {"normal_", "uniform_", "kaiming_uniform_"}


class SkipRandomInit(TorchFunctionMode):
    """A context in which parameters that would be random start as zeros."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        if isinstance(target, torch.nn.Parameter) and function.__name__ in DRAWS:
            target.detach().zero_()
            return target
        return function(*args, **kwargs)


# ---- Build a model from trained weights: all from one source, or each tower from its own.

# Changing one of these can leave every shape intact, and yet make the weights meaningless.
FIXED_BY_WEIGHTS: dict[Part, tuple[str, ...]] = {
    "audio": ("amodel", "audio_heads"),
    "text": ("tmodel", "text_heads", "text_pooling"),
    "shared": (),
}
TOWER_NAMES: dict[Part, str] = {"audio": "amodel", "text": "tmodel"}
TOWER_SETTINGS: dict[Part, str] = {
    "audio": "|".join(["amodel|audio_.*|patch_frames|.*fusion.*|drop_path", *FRONT_END_SETTINGS]),
    "text": "tmodel|text_.*|tokenizer|force_quick_gelu",
}


def load(
    source: Location,
    *,
    device: torch.device | str = "cpu",
    skip_mismatch: bool = False,
    ema: bool = False,
    kernels: bool = False,
    trust_code: bool = False,
    truncate_dim: int | None = None,
    **settings: Any,
) -> CLAP:
    """Load a trained model, in evaluation mode. Its architecture and front end are inferred.

    Args:
        source: a run folder, one of its checkpoints, a model folder, a transformers CLAP name or
            folder, or a LAION-CLAP checkpoint file. A name may end in `@revision`, and a file or a
            model folder may be a URL.
        skip_mismatch: load the tensors whose names and shapes fit, and list the others.
        ema: take the moving average of a run that had `--ema-decay`, or of its checkpoint.
        kernels: run HTS-AT on our own kernels, which on a CPU takes a C++ compiler.
        trust_code: let a model whose tower is somebody's own `file.py:Class` run that code.
        truncate_dim: keep only this many of each embedding's first numbers. See `CLAP.truncate`.
        settings: model settings to use in place of the inferred ones, such as `data_filling`.
    """
    pretrained = open_pretrained(source, ema)
    config = model_config(**{**pretrained.settings, **with_implied(settings)})
    if not trust_code:
        refuse_code(vars(config), source)
    model = assemble(config, whole=pretrained, skip_mismatch=skip_mismatch)
    model.truncate(truncate_dim).to(device)
    if kernels:
        use_kernels(model)
    return model.eval()


def load_into(model: CLAP, source: Location) -> CLAP:
    """Overwrite a model's weights with those that a run of the same model saved."""
    saved = open_pretrained(source)
    tensors, model.notes = saved.read(), saved.notes
    if "logit_bias" in tensors:
        model.set_logit_bias(0)
    if saved.settings.get("frame_head") and not model.frame_head:
        model.add_frame_head()
    model.load_state_dict(tensors)
    attach(model, history_from(saved))
    return model


def tower_settings(source: Pretrained, part: Part) -> dict[str, Any]:
    """The settings that come with one tower of a source."""
    settings = source.settings
    if source.has_text:
        settings = flat_settings(model_config(**settings))
    return {k: value for k, value in settings.items() if re.fullmatch(TOWER_SETTINGS[part], k)}


def assemble(
    config: ModelConfig,
    *,
    whole: Pretrained | None = None,
    audio: Pretrained | None = None,
    text: Pretrained | None = None,
    skip_mismatch: bool = False,
    initialise: Callable[[CLAP], None] | None = None,
    swapped: Collection[Part] = (),
) -> CLAP:
    """Build a model whose towers come from `audio` and `text`, and the rest from `whole`.

    What has no source starts as `create_model` makes it, or as `initialise` leaves it.

    Args:
        swapped: the sides whose tower is not to come from `whole`. Their projections are then new
            too, which is of use only to a model that will be trained.
    """
    if whole and whole.run:
        return whole.run(config)
    own_sources: dict[Part, Pretrained | None] = {"audio": audio, "text": text}
    given = {side: one or (None if side in swapped else whole) for side, one in own_sources.items()}
    given["shared"] = whole
    sources = {part: source for part, source in given.items() if source}
    problems: list[tuple[Pretrained, str]] = []
    for part, source in list(sources.items()):
        if conflict := _conflict(config, source, part):
            if not skip_mismatch:
                raise InputError(f"{source.name} {conflict}")
            problems.append((source, f"the whole {part} tower, since it {conflict}"))
            del sources[part]

    # Every tensor will be overwritten, or else loading fails.
    replaced = whole and not (audio or swapped or skip_mismatch or config.clap_mlploss)
    replaced = replaced and not _adds_frame_head(config, whole)
    with SkipRandomInit() if replaced else nullcontext():
        model = create_model(
            config,
            audio_files=sources["audio"].audio_files if "audio" in sources else None,
            text_files=sources["text"].text_files if "text" in sources else None,
        )
    if whole:
        model.notes = whole.notes
    if initialise:
        initialise(model)
    read = {id(source): source.read for source in sources.values()}
    tensors = {key: function() for key, function in read.items()}
    if whole and "logit_bias" in tensors[id(whole)]:
        model.set_logit_bias(0)
    state = model.state_dict()
    for side in swapped:
        assert whole
        # A frame head goes with the audio tower that it was trained on.
        own = f"{side}_projection.", *["frame_head."] * (side == "audio")
        stored = tensors[id(whole)]
        new = {name: one for name, one in state.items() if name.startswith(own)}
        theirs = {key: one for n in new for key, one in whole.layout.split(n, new[n]).items()}
        fits = all(key in stored and stored[key].shape == one.shape for key, one in theirs.items())
        # A tower from other weights keeps the projection, if that fits it.
        if not (own_sources[side] and fits):
            tensors[id(whole)] = {**stored, **theirs}
            name = getattr(config, TOWER_NAMES[side])
            log.info("%s takes the place of the %s tower, with a new projection", name, side)
    for part, source in sources.items():
        needed = {name: value for name, value in state.items() if OWN_LAYOUT.part_of(name) == part}
        if source is audio and not source.settings.get("enable_fusion"):
            # Fused models usually start from a tower that was trained without fusion.
            needed = {name: value for name, value in needed.items() if ".fusion." not in name}
        problems += [(source, p) for p in _copy(source, tensors[id(source)], part, needed)]
    _report(problems, skip_mismatch)
    _record(
        model, sources, {"Skipped": "Tensors that did not fit were left out"} if problems else {}
    )
    return model


def history_from(source: Pretrained) -> History:
    """Return the history of a source's weights, under the source's name."""
    history, name, on_hub = source.history, shared_name(source.name), hub_id(source.name)
    facts = {"Loaded from": name} | ({"Revision": commit_of(source.name) or ""} if on_hub else {})
    return replace(
        history,
        stages=history.stages or (Stage(START, facts | UNRECORDED),),
        name=name,
        hub_models=(on_hub,) if on_hub else history.hub_models,
    )


def _record(model: CLAP, sources: Mapping[Part, Pretrained], facts: dict[str, str]) -> None:
    """Give a model the history of its sources, and a stage for how it differs from one of them."""
    config, whole = model.config, sources.get("shared")
    if whole:
        facts = facts | changed_settings(model_config(**whole.settings), config)
    if whole and not facts and all(sources.get(part) is whole for part in ("audio", "text")):
        model.history = replace(history_from(whole), config=config)
        if model.history.checksum is None:
            attach(model, model.history)
        return
    is_own = {"audio": not is_location(config.amodel), "text": config.tmodel in TEXT_TOWERS}
    published = []
    for part, setting in TOWER_NAMES.items():
        name = getattr(config, setting)
        if part in sources:
            origin = f"From {shared_name(sources[part].name)}"
        elif is_own[part] or is_plugin(name):
            origin = "New"
        else:
            origin = f"From {shared_name(split_revision(name)[0])}"
            published.append(setting)
        facts = facts | {f"{part.capitalize()} tower": origin}
    earlier = [history_from(one) for one in (whole, *sources.values()) if one]
    history = joined(
        [*earlier, History(hub_models=hub_towers(config, published))], Stage(START, facts)
    )
    attach(model, history if whole else replace(history, name=None))


def _adds_frame_head(config: ModelConfig, source: Pretrained | None) -> bool:
    return config.frame_head and not (source and source.settings.get("frame_head"))


def other_towers(settings: Mapping[str, Any], source: Pretrained) -> list[Part]:
    """List the sides for which flat settings name another tower than a whole model has."""
    return [
        side
        for side, name in TOWER_NAMES.items()
        if source.has_text
        and settings.get(name)
        and not same_tower(settings[name], source.settings.get(name, ModelConfig.amodel))
    ]


def _conflict(config: ModelConfig, source: Pretrained, part: Part) -> str | None:
    """Say why a source's tower cannot be the one that the config asks for, if it cannot."""
    if part == "text" and not source.has_text:
        return "holds no text tower; its audio tower goes in --pretrained-audio"
    theirs = model_config(**source.settings)
    names = FIXED_BY_WEIGHTS[part]
    # Only our own folders know their tokenizer; for the others, a copy may be named.
    if part == "text" and source.layout is OWN_LAYOUT:
        names += ("tokenizer",)
    for name in names:
        then, now = getattr(theirs, name), getattr(config, name)
        if not same_tower(str(then), str(now)):
            return f"was trained with {flag(name)} {then}, not {now}"
    return None


def _copy(
    source: Pretrained, tensors: Mapping[str, Tensor], part: Part, needed: Mapping[str, Tensor]
) -> list[str]:
    """Fill the `needed` tensors from one part of a source. Return what does not fit."""
    layout, problems = source.layout, []
    left = {name for name in tensors if layout.part_of(name) == part}
    for our_name, whole in needed.items():
        for name, target in layout.split(our_name, whole).items():
            left.discard(name)
            is_promised = source.settings.get("frame_head") and our_name.startswith("frame_head.")
            if name not in tensors and CLAP.is_for_a_loss(our_name) and not is_promised:
                continue
            if name not in tensors:
                problems.append(f"{name} is missing")
            # Other formats keep the logit scales as scalars.
            elif (tensors[name].shape or (1,)) != (target.shape or (1,)):
                problems.append(
                    f"{name} is {tuple(tensors[name].shape)}, not {tuple(target.shape)}"
                )
            else:
                target.copy_(tensors[name].detach().reshape(target.shape))
    return problems + [f"{n} has no place" for n in sorted(left) if not re.search(layout.unused, n)]


def _report(problems: list[tuple[Pretrained, str]], skip_mismatch: bool) -> None:
    for name in dict.fromkeys(source.name for source, _ in problems):
        some = [problem for source, problem in problems if source.name == name]
        if not skip_mismatch:
            more = f"; and {len(some) - 3} more" if len(some) > 3 else ""
            raise InputError(
                f"the weights in {name} do not fit the model: {'; '.join(some[:3])}{more}. "
                "--skip-mismatch loads those that do"
            )
        log.warning("skipped in %s:\n  %s", name, "\n  ".join(some))


# ---- Blend fine-tuned weights with those that they started from (Wortsman et al., 2022).


def interpolate(model: CLAP, start: CLAP, weight: float) -> CLAP:
    """Blend two models' weights in place, as `weight * model + (1 - weight) * start`.

    Returns `model`.
    """
    if not 0 <= weight <= 1:
        raise InputError(f"--interpolate must be from 0 to 1, got {weight}")
    ours, theirs = model.state_dict(), start.state_dict()
    # Layers that only a loss added have no start, and stay as they are.
    shared = [name for name in ours if name in theirs or not model.is_for_a_loss(name)]
    for name in shared:
        if name not in theirs or theirs[name].shape != ours[name].shape:
            raise InputError(f"cannot interpolate between two models that differ in {name}")
    histories = [history_of(model), history_of(start)]
    for name in shared:
        if ours[name].is_floating_point():
            ours[name].lerp_(theirs[name].to(model.device), 1 - weight)
    own, other = (one.name or "a model from Python" for one in histories)
    shares = {"Weights": f"An interpolation: {weight:g} of {own} and {1 - weight:g} of {other}"}
    attach(model, joined(histories, Stage(BLEND, shares)))
    return model
