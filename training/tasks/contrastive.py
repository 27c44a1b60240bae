"""Contrastive pretraining. Each rank scores its own pairs against the global batch."""

import json
import logging
import math
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from open_clap.config import TrainingNotes
from open_clap.errors import InputError, flag
from open_clap.io.atomic import write_text
from open_clap.model import CLAP, MoreTexts
from open_clap.search.library import audio_weights
from open_clap.towers.packing import lay_out
from open_clap.towers.tokenizer import Tokenizer
from open_clap.weights.checkpoint import checkpoints_in, fingerprint
from open_clap.weights.folder import describe, save
from open_clap.weights.history import as_student, shared_name
from open_clap.weights.locate import open_pretrained
from training.checkpoint.folder import RunFolder, read_records
from training.checkpoint.restore import LOSSES_PART, starting_model
from training.data.augment.events import PHRASES_PER_CLIP
from training.data.batch import Batch
from training.data.captions import NO_EVENT
from training.data.data import Data
from training.data.seeding import Use, torch_seed_for
from training.distributed.parallel import own_shard, unsharded
from training.distributed.world import World
from training.evaluation.contrastive import metric_keys, protocols_for, score_sets
from training.evaluation.outcome import Outcome, flat_metrics
from training.evaluation.validation_set import ValidationSet, with_frozen_towers
from training.losses.anchor import FEW_FEATURES, MANY_FEATURES, random_features
from training.losses.pairs import global_pairs, local_pairs
from training.losses.registry import create_terms
from training.losses.teacher import AveragedTower
from training.optim.optimizers import Group, Optimizers, module_groups
from training.optim.precision import Precision
from training.optim.tuning import add_lora, freeze, hold_statistics
from training.reporting.meters import ModelFlops
from training.settings.config_file import CONFIG_FILE, read_config_file
from training.settings.evaluation import ProbeConfig
from training.settings.from_weights import saved_progress
from training.settings.sections import Settings
from training.tasks.base import Task
from training.tasks.frozen_cache import Frozen, require_cacheable, store_outputs
from training.tasks.landmarks import Landmarks
from training.tasks.teachers import BOTH, Teachers, other_side

log = logging.getLogger(__name__)

STUDENT_FILE = "student.json"
UNTRAINED_MLPS = (
    "--clap-mlploss scores by MLPs that no loss term trains: add the term mlp, read "
    "pairs.transformed in your own, or give --no-clap-mlploss"
)


@dataclass(eq=False)
class GivenModel:
    """A program's own model, of which a run trains a copy."""

    model: CLAP

    @cached_property
    def fingerprint(self) -> str:
        """Taken once, since `fit` writes the trained weights back."""
        return fingerprint(self.model.state_dict())


class ContrastiveTask(Task):
    command = "main"
    model: CLAP

    def __init__(
        self,
        settings: Settings,
        world: World,
        start: GivenModel | None = None,
        datasets: Mapping[str, Any] | None = None,
    ) -> None:
        """Make the loss terms, and open the data.

        Args:
            start: a model to train a copy of, in place of the one that the settings describe.
            datasets: the objects that the settings' `python:` sources stand for.
        """
        for name, value in vars(settings.probe).items():
            if value != getattr(ProbeConfig, name):
                raise InputError(f"the config has {flag(name)}, which is for training.linear_probe")
        torch.manual_seed(torch_seed_for(settings.loop.seed, Use.WEIGHTS, 3))
        terms = create_terms(settings.loss.terms(settings.model.clap_mlploss))
        columns = sorted({column for term in terms for column in term.columns})
        self._reads_ema = any("ema_tokens" in term.reads for term in terms)
        if self._reads_ema and not settings.tuning.ema_decay:
            raise InputError("a loss term reads the moving average: add --ema-decay, such as 0.99")
        reads = {one for term in terms for one in term.reads}
        self._reads_random, self._step = "random_features" in reads, 0
        self._reads = reads = reads - {"ema_tokens", "random_features"}
        if "frames" in reads and not settings.model.frame_head:
            raise InputError("a loss term reads frames: add --frame-head")
        # A recipe for a few clips must take fewer than its batch.
        shrink_to = world.size if settings.loop.min_steps else None
        data = Data(settings, world, datasets, columns, shrink_to=shrink_to, reads=reads)
        super().__init__(settings, world, data)
        if reads:
            self.why_no_graphs = "a loss term runs the text tower a second time"
        self._start, self._classes = start, cache(self.data.classes)
        self._global_terms = [term for term in terms if not term.per_clip]
        self._per_clip_terms = [term for term in terms if term.per_clip]
        self._token_terms = [t for t in self._per_clip_terms if t.reads != ("random_features",)]
        self.term_weights = {term.name: term.weight for term in terms}
        held = {term.name: term.module for term in terms if term.module is not None}
        self.loss_modules.update(held)
        self.has_users_terms = any(term.is_given for term in terms if term.name in held)

    def content_fingerprints(self, resuming: bool) -> dict[str, list[str]]:
        own = {"model": [self._start.fingerprint]} if self._start else {}
        return super().content_fingerprints(resuming) | own

    @staticmethod
    def detects(settings: Settings) -> bool:
        return settings.model.frame_head

    def build_model(self) -> None:
        """Build the model, and leave trainable just what the settings train and the loss uses."""
        settings, only = self.settings, self.settings.loss.student_side
        precision = Precision(settings.hardware.precision, self.world.device)
        teachers = self._teachers = Teachers(settings, precision) if settings.loss.teacher else None
        if self._start is None:
            self.model = starting_model(
                settings.start, saved_progress(vars(settings.run)), to_train=True
            )
        else:
            self.model = deepcopy(self._start.model).cpu().train()
            if settings.model.frame_head and not self.model.frame_head:
                torch.manual_seed(torch_seed_for(settings.loop.seed, Use.WEIGHTS))
                self.model.add_frame_head()
        is_loaded = self.model.history.name and not (only and not settings.run.pretrained)
        self.starts_trained = bool(is_loaded or settings.run.fork_from)
        self.begin_history(self.model)
        self.model.notes = TrainingNotes(
            prompts=settings.data.prompt,
            base_model=shared_name(base) if (base := settings.start.run.pretrained) else None,
            lora_rank=settings.tuning.lora_rank,
        )
        self.require_fit(self.model, self._teacher_models)
        if teachers:
            teachers.take_on(self.model)
        stored = [*self._frozen(self.model)[0].sides] if settings.shortcuts.cache_frozen else []
        stored += [other_side(only)] if only else []
        self._flops = ModelFlops(self.model, stored)
        epochs = settings.tuning.freeze_text_after
        self._text_frozen_from = (
            math.inf if epochs < 0 else epochs * self.data.order.steps_per_epoch
        )
        self._choose_scalars()
        freeze(self.model, settings.tuning, only)
        torch.manual_seed(torch_seed_for(settings.loop.seed, Use.WEIGHTS, 2))
        add_lora(self.model, settings.tuning)
        torch.manual_seed(torch_seed_for(settings.loop.seed, Use.WEIGHTS, 4))
        for term in (*self._global_terms, *self._per_clip_terms):
            if term.build:
                term.build(self.model)
            term.refuse_untrained(self.model)
        self._averaged = AveragedTower(self.model, precision) if self._reads_ema else None
        if settings.shortcuts.cache_frozen:
            self._prepare_to_cache()
        if stored:
            self.validation = with_frozen_towers(self.validation, stored)
        if settings.tuning.lora_rank or settings.shortcuts.cache_frozen or only:
            frozen = (n for n, one in self.model.named_parameters("model") if not one.requires_grad)
            self.base_names = [name for name in frozen if name.split(".")[1].endswith("_tower")]
        saved = checkpoints_in(RunFolder(Path(settings.run.output or "")).checkpoints)
        is_new, self._start_landmarks = not saved, Landmarks.read(saved)
        if is_new and self.starts_trained and not settings.run.fork_from and self.world.is_main:
            self._start_landmarks = Landmarks.of(self.model, settings.tuning)
        if head := self.model.frame_head:
            head.requires_grad_("frames" in self._reads)
            # The output layer of a head that was never trained is all zeros.
            is_untrained = not (settings.run.fork_from or head.output.weight.any())
            if is_new and is_untrained and "frames" not in self._reads:
                raise InputError(
                    "no loss term would train the new frame head: add the term frames, as "
                    "--config detect does, or give --no-frame-head"
                )
        trains_mlps = {"mlp", "teacher"} & self.term_weights.keys() or only
        self._must_check_mlps = is_new and settings.model.clap_mlploss and not trains_mlps
        if self._must_check_mlps and not self._global_terms:
            raise InputError(UNTRAINED_MLPS)
        if not any(
            one.requires_grad
            for part in (self.model, self.loss_modules)
            for one in part.parameters()
        ):
            raise InputError("everything is frozen, so there is nothing to train")

    def metric_keys(self) -> list[str]:
        keys = metric_keys(self._paired(self.validation), self.detects(self.settings))
        return keys + (self._teachers.metric_keys(self.validation) if self._teachers else [])

    def describe(self, folder: Path) -> None:
        describe(self.model, folder)
        self._start_landmarks.write(folder)

    def parts(self) -> dict[str, nn.Module]:
        return {"model": self.model}

    def after_fork(self, checkpoint: Path) -> None:
        wanted, bias = self.settings.loss.siglip_bias, self.model.logit_bias
        before = read_config_file(str(checkpoint / CONFIG_FILE)).get("siglip_bias")
        if bias is not None and wanted is not None and wanted != before:
            own_shard(bias.detach()).fill_(wanted)
            if (average := self.averages.get("logit_bias")) is not None:
                own_shard(average).fill_(wanted)

    def prepare(self) -> None:
        for data in self._paired(self.validation):
            data.note_shared_captions()
        is_kept = "frames" in self._reads or self.settings.loss.student_side == "text"
        if self.model.frame_head and not is_kept:
            log.warning("no loss term trains the frame head, so it will fit the towers less well")

    def optimizers(self, total_steps: int) -> Optimizers:
        """The loss terms' parameters are a group of their own, with the projections' settings."""
        groups = module_groups(self.model, self.settings.optim)
        like = groups.get("projections") or next(iter(groups.values()))
        groups[LOSSES_PART] = Group(self.term_parameters(), like.config)
        return Optimizers(self.model, groups, total_steps)

    def cache_frozen(self, model: Any, folder: Path) -> None:
        views = self.settings.shortcuts.cache_views or 1
        self.data.stored = [
            store_outputs(frozen, self.data, self.embedder, views, folder / str(place))
            for place, frozen in enumerate(self._frozen(model))
        ]

    def batches(self, steps: range) -> Generator[Batch, None, None]:
        return self.data.training_batches(self.model, steps, teachers=self._teacher_models)

    def before_step(self, step: int) -> bool:
        if freezing := step >= self._text_frozen_from:
            self.model.text_tower.requires_grad_(False)
            self._text_frozen_from = math.inf
        self._step, tuning, is_anchored = step, self.settings.tuning, "anchor" in self.term_weights
        shortcuts = self.settings.shortcuts
        if shortcuts.cache_frozen or not shortcuts.frozen_dropout:
            for tower in (self.model.audio_tower, self.model.text_tower):
                if tower.training and not any(one.requires_grad for one in tower.parameters()):
                    tower.eval()
        holds = tuning.freeze_audio or tuning.freeze_audio_layers or tuning.lora_rank or is_anchored
        if holds and self.model.audio_tower.training:
            # The statistics of a few kinds of sound would shift every other.
            hold_statistics(self.model.audio_tower, also_trained=is_anchored)
        return freezing

    def inputs(self, batch: Batch) -> tuple[Any, ...]:
        """Return the positional arguments of `CLAP.forward`."""
        audio = batch.audio, batch.lengths, batch.views, batch.stripes
        return *audio, batch.ids, batch.mask, self._layout(batch)

    def forward(self, model: Callable[..., Any], batch: Batch, tokens: bool) -> dict[str, Tensor]:
        wanted = tokens and bool(self._token_terms)
        more = more_texts(batch, self.model.tokenizer) if tokens and self._reads else None
        random = self._random_features(batch) if tokens and self._reads_random else {}
        pooled = {"audio_pooled": batch.audio_pooled, "text_pooled": batch.text_pooled}
        if only := self.settings.loss.student_side:
            # The other tower has nothing to read, and no term uses its embeddings.
            dim = getattr(self.model, f"{other_side(only)}_tower").dim
            pooled[f"{other_side(only)}_pooled"] = batch.audio.new_zeros(len(batch.clips), dim)
        return random | model(
            *self.inputs(batch),
            return_dict=True,
            output_tokens=wanted,
            more_texts=more,
            patches=self._patches(batch),
            **pooled,
            **random,
        )

    def global_terms(self, outputs: Mapping[str, Tensor], batch: Batch) -> dict[str, Tensor]:
        if not self._global_terms:
            return {}
        config = self.settings.loss
        embeddings, similar = self._teachers.targets(batch) if self._teachers else ({}, None)
        given = outputs, batch, self._classes, self.world
        pairs = global_pairs(*given, similar, embeddings, config.multi_positive)
        terms = {term.name: term(pairs, config) for term in self._global_terms}
        if self._must_check_mlps and pairs.transformed:
            self._must_check_mlps = False
            if not _depends_on(terms.values(), pairs.transformed[:2]):
                raise InputError(UNTRAINED_MLPS)
        return terms

    def per_clip_terms(self, outputs: Mapping[str, Tensor], batch: Batch) -> dict[str, Tensor]:
        if not self._per_clip_terms:
            return {}
        if self._averaged:
            outputs = {**outputs, **self._averaged.tokens(batch, self.averages)}
        pairs = local_pairs(outputs, batch, self._classes)
        return {term.name: term(pairs, self.settings.loss) for term in self._per_clip_terms}

    def after_update(self) -> None:
        self.model.clamp_logit_scales()

    def scalars(self) -> dict[str, float]:
        model = self.model
        logged = {"logit_scale": model.logit_scale_a, "logit_scale_t": model.logit_scale_t}
        scalars = {
            name: unsharded(one.detach()).exp().item()
            for name, one in logged.items()
            if one.requires_grad
        }
        if model.logit_bias is not None and model.logit_bias.requires_grad:
            scalars["logit_bias"] = unsharded(model.logit_bias.detach()).item()
        return scalars | self._chance()

    def flops(self, batch: Batch) -> float | None:
        return self._flops.of_step(batch)

    def evaluate(self, model: Any, sets: Sequence[ValidationSet]) -> dict[str, float]:
        paired = self._paired(sets)
        self.outcomes = score_sets(model, paired, protocols_for(model.config)) if paired else {}
        if teachers := self._teachers:
            for data in sets:
                teachers.add_agreement(model, data, self.outcomes.setdefault(data.name, Outcome()))
        return flat_metrics(self.outcomes)

    def export(self, model: Any, folder: Path, step: int) -> None:
        moved = self._start_landmarks.describe_move(model, self.settings.tuning)
        self.end_history(model, folder, step, moved)
        if self._teachers and (only := self.settings.loss.student_side):
            if only == "audio":
                model.history = as_student(model.history, audio_weights(self._teachers.models[0]))
            measured = self._teachers.comparison(model.to(self.world.device))
            write_text(folder.parent / STUDENT_FILE, json.dumps(measured))
        save(model, folder)

    def result(self, folder: RunFolder) -> dict[str, Any]:
        (saved := open_pretrained(folder.model)).read()
        records = {one["step"]: one for one in read_records(folder.results)}
        last = records.get(saved.history.stages[-1].step) or [{}, *records.values()][-1]
        measured = folder.path / STUDENT_FILE
        return last | (json.loads(measured.read_bytes()) if measured.exists() else {})

    @property
    def _teacher_models(self) -> list[CLAP]:
        return self._teachers.models if self._teachers else []

    def _paired(self, sets: Sequence[ValidationSet]) -> list[ValidationSet]:
        """Pick the sets that have both audio and texts. A student's may have just its own side."""
        if not self.settings.loss.student_side:
            return [*sets]
        return [data for data in sets if data.source.has_audio and data.has_texts]

    def _frozen(self, model: CLAP) -> list[Frozen]:
        """List the towers whose outputs can be stored: the model's, and each teacher's."""
        sides = self._teachers.sides if self._teachers else BOTH
        own = Frozen(model, [side for side in sides if self.settings.tuning.freezes(side)])
        taught = partial(Frozen, sides=sides, sees_stripes=False, is_teacher=True)
        return [own, *map(taught, self._teacher_models)]

    def _prepare_to_cache(self) -> None:
        own, *taught = self._frozen(self.model)
        if not (own.sides or taught):
            raise InputError("--cache-frozen needs --freeze-audio, --freeze-text or --teacher")
        if own.sides and self._token_terms:
            name = self._token_terms[0].name
            raise InputError(
                f"--cache-frozen stores no tokens, which the loss term {name} may read"
            )
        if "audio" in own.sides and self.settings.shortcuts.drop_tokens:
            raise InputError("--cache-frozen runs the audio tower once: give --drop-tokens 0")
        for frozen in (own, *taught):
            require_cacheable(frozen, self.data)

    def _choose_scalars(self) -> None:
        model, config = self.model, self.settings.loss
        model.logit_scale_t.requires_grad_(model.config.clap_mlploss)
        if config.siglip_bias is not None:
            model.set_logit_bias(config.siglip_bias)
        elif "siglip" in config.names and model.logit_bias is None:
            # The odds that a clip and a caption of the batch are a pair.
            model.set_logit_bias(-math.log(self.settings.loop.global_batch_size or 1))
        if model.logit_bias is not None:
            model.logit_bias.requires_grad_("siglip" in config.names)

    def _chance(self) -> dict[str, float]:
        """Return the loss of the best model that cannot tell a batch's pairs apart, if known."""
        size = self.settings.loop.global_batch_size or 2
        of_term = dict.fromkeys(
            ["infonce", "nested", "mlp", "teacher", "multi-positive"], math.log(size)
        )
        of_term["siglip"] = math.log(size) + (1 - size) * math.log(1 - 1 / size)
        if self.term_weights.keys() - of_term.keys():
            return {}
        return {"chance_loss": sum(w * of_term[name] for name, w in self.term_weights.items())}

    def _random_features(self, batch: Batch) -> dict[str, Tensor]:
        settings = self.settings
        seed = torch_seed_for(settings.loop.seed, Use.ANCHOR, self._step)
        count = FEW_FEATURES if settings.tuning.freeze_audio else MANY_FEATURES
        dim, move = self.model.audio_tower.dim, partial(_beside, batch)
        return {"random_features": random_features(self.loss_modules, count, dim, seed, move)}

    def _layout(self, batch: Batch) -> Tensor | None:
        model = self.model
        if not (model.text_tower.packs and batch.caption_lengths) or batch.text_pooled is not None:
            return None
        if self.settings.loss.student_side == "audio":
            return None
        most, width = model.config.text_max_length, model.text_tower.row_width
        layout = lay_out(batch.caption_lengths, most, width)
        return None if layout is None else _beside(batch, layout)

    def _patches(self, batch: Batch) -> tuple[Tensor, Tensor | None] | None:
        if batch.kept is None:
            return None
        # A tower that has a `row_width` must meet few shapes.
        is_fixed, most = self.model.audio_tower.row_width, batch.kept.shape[1]
        kept = batch.kept if is_fixed else batch.kept[:, : max(batch.kept_counts)]
        layout = lay_out(batch.kept_counts, most, most if is_fixed else None)
        return kept, None if layout is None else _beside(batch, layout)


def more_texts(batch: Batch, tokenizer: Tokenizer) -> MoreTexts:
    """Tokenise a batch's phrases and swapped captions, each distinct one once.

    A place with no text points at the first. There always is one, so that all ranks run the tower.
    """
    texts = [*(phrase for some in batch.phrases for phrase in some), *batch.swapped]
    places = {text: at for at, text in enumerate(dict.fromkeys(filter(None, texts)))}
    phrases = [
        [places[one] for one in some] + [0] * (PHRASES_PER_CLIP - len(some))
        for some in batch.phrases
    ]
    swapped = [places.get(text, 0) for text in batch.swapped]
    ids, mask = tokenizer([*places] or [NO_EVENT])
    rows = (_beside(batch, torch.tensor(some)) if some else None for some in (phrases, swapped))
    return MoreTexts(_beside(batch, ids), _beside(batch, mask), *rows)


def _depends_on(results: Iterable[Tensor], inputs: Iterable[Tensor]) -> bool:
    """Whether any of the results was computed from any of the inputs, by autograd's graph."""
    nodes: list[Any] = [one.grad_fn for one in results]
    seen = {*nodes}
    for node in filter(None, nodes):
        nodes += (new := {parent for parent, _ in node.next_functions} - seen)
        seen |= new
    return any(one.grad_fn in seen for one in inputs)


def _beside(batch: Batch, tensor: Tensor) -> Tensor:
    """Move a tensor from the host to a batch's device, without waiting."""
    if batch.audio.is_cpu:
        return tensor
    return tensor.pin_memory().to(batch.audio.device, non_blocking=True)
