"""The training data of a run: its sources, their order, and this rank's batches."""

import logging
import os
from collections.abc import Collection, Generator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from functools import partial
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from open_clap.audio.specaugment import SpecAugmentConfig
from open_clap.config import FrontEndConfig
from open_clap.errors import InputError, flag
from open_clap.io.cache import name_of
from open_clap.io.urls import redacted
from open_clap.model import CLAP, Side
from open_clap.weights.locate import open_pretrained
from training.data.audio_cache import AudioCache, open_audio_cache
from training.data.augment.effects import Effects
from training.data.augment.events import check_times, lacks_events
from training.data.augment.token_dropping import TokenDropping
from training.data.augment.views import ViewMaker, repeated
from training.data.batch import Batch
from training.data.classes import Classes, classes_of, labels_in
from training.data.clip_reader import ClipReader
from training.data.dataset import ModelFrontEnd, Targets, TrainingSet
from training.data.lanes import LaneOrder
from training.data.lengths import lengths_of, seconds_among
from training.data.loader import TRAINING_BYTES, Prefetch, count_workers, load_batches
from training.data.order import Order
from training.data.source import (
    Needs,
    Source,
    Subset,
    require_few_bad,
    warn_of_omissions,
)
from training.data.sources.catalog import Catalog
from training.data.sources.selection import Exclusions
from training.data.sources.sentences import label_phrases
from training.data.sources.spec import training_specs, validation_specs
from training.data.sources.stream import Stream, fetching_ahead
from training.data.stored_outputs import StoredOutputs
from training.data.workers import Deadline
from training.distributed.launcher import find_placement
from training.distributed.world import World
from training.settings.methods import AugmentConfig
from training.settings.sections import Settings

log = logging.getLogger(__name__)

UNKNOWN_SECONDS = 1e6
# What a student with no validation set is not trained on.
HELD_OUT_SHARE, MOST_HELD_OUT = 0.05, 100


class Data:
    def __init__(
        self,
        settings: Settings,
        world: World,
        datasets: Mapping[str, Any] | None = None,
        columns: Sequence[str] = (),
        streaming: bool = True,
        shrink_to: int | None = None,
        reads: Collection[str] = (),
        words: bool = True,
    ) -> None:
        """Open and check the sources. The settings must be resolved.

        Args:
            datasets: the objects that `python:` sources stand for.
            columns: those of the sources' own that each batch is to carry.
            streaming: whether remote training shards are streamed, and not downloaded.
            shrink_to: lets a batch that outnumbers the clips shrink, to a multiple of this.
            reads: `frames` and `swapped`, if the loss terms need those of each batch.
            words: whether labels go into prompts. If not, they may be numbers.
        """
        config, loop = settings.data, settings.loop
        self._settings, self._world, self._shrink_to = settings, world, shrink_to
        self.catalog = catalog = replace(Catalog.create(config, datasets), words=words)
        if not (specs := training_specs(config)):
            raise InputError("nothing to train on: give --train-data, or try --config demo")

        self.effects = Effects.create(settings.augment)
        exclusions = Exclusions.read(config.exclude, catalog)
        self.sources: list[Source] = []
        self._notes: list[str] = []
        only = self._only = settings.loss.student_side
        follows = self._follows_times = config.label_times == "follow" and not only
        needs = Needs(events=bool(reads), times=follows, columns=tuple(columns)).of_side(only)
        for spec in specs:
            whole = catalog.open(spec, config.train_where, streaming, needs)
            require_few_bad(whole.name, len(whole), whole.omissions, config)
            source = exclusions.apply(whole, spec, specs)
            catalog.require_training_rows(source, spec)
            if config.exclude and not source.is_streamed:
                self._notes.append(
                    f"{spec.name}: --exclude dropped {len(whole) - len(source)} clips"
                )
            if len(source) and config.dataset_proportion < 1:
                source = source.share(config.dataset_proportion, loop.seed)
            if not len(source):
                raise InputError(f"--exclude or --dataset-proportion leaves no clip of {spec.name}")
            if follows:
                check_times(source, settings.model.front_end, config, sample=True)
            # Otherwise times just say which labels a crop has.
            source.has_events &= bool(reads or spec.clips_of_scenes)
            self.sources.append(source)
        self._reads = reads
        if "frames" in reads and not any(source.has_events for source in self.sources):
            raise InputError(
                "a loss term reads frames, and the training data has no times: give a table of "
                f"events, or mix scenes with --train-data scenes:{redacted(specs[0].location)}"
            )
        timed = [source for source in self.sources if source.has_events]
        if follows and timed and "frames" in reads and all(map(lacks_events, timed)):
            raise InputError(f"a loss term reads frames, and {timed[0].name} has no event")
        self._weights = [spec.weight for spec in specs]
        self._locations = [spec.location for spec in specs]
        self.held_out: list[Source] = []
        """The clips of each source by which a student is judged, if it has no validation set."""
        if only and loop.eval and not validation_specs(config):
            self._hold_out()
        self.clips = sum(map(len, self.sources))
        """How many distinct ones there are to train on."""
        if only == "text":
            self._add_phrases(open_pretrained(settings.loss.teacher[0]).notes.prompts)
        if config.min_views and self.clips < config.min_views:
            crop = settings.model.front_end.clip_seconds
            lengths = [self._seconds(source) / crop for source in self.sources]
            self.sources = repeated(self.sources, lengths, config.min_views)
        self.order = self._order()
        self.stored: list[Mapping[Side, StoredOutputs]] = [{}] * (1 + len(settings.loss.teacher))
        """The outputs of the frozen towers of the model, and of each teacher."""
        self._view_maker: ViewMaker | None = None

    def _hold_out(self) -> None:
        share = min(HELD_OUT_SHARE, MOST_HELD_OUT / sum(map(len, self.sources)))
        for place, (name, source) in enumerate(zip(self.source_names, self.sources, strict=True)):
            if share * len(source) >= 1 and source.stored() is source and not source.is_streamed:
                held = source.share(share, self._settings.loop.seed)
                assert isinstance(held, Subset)
                held.name = "held-out" if len(self.sources) == 1 else f"{name}-held-out"
                self.held_out.append(held)
                self.sources[place] = Subset(
                    source, np.setdiff1d(np.arange(len(source)), held.rows)
                )

    def _add_phrases(self, prompts: Sequence[str]) -> None:
        if phrases := label_phrases(self.sources, prompts):
            # Where the sources have weights, it gets the share that it would have without them.
            weight = sum(one or 1 for one in self._weights) * len(phrases) / self.clips
            self._weights.append(weight if any(self._weights) else None)
            self.sources.append(phrases)
            self._locations.append(phrases.name)

    def _seconds(self, source: Source) -> NDArray[np.float32]:
        """Return each clip's length. One whose header does not say counts as a model's clip."""
        source.require_index("--min-views")
        framing, timeout = self._settings.model.front_end, self._settings.data.read_timeout
        unlimited = replace(framing, clip_seconds=UNKNOWN_SECONDS)
        seconds = lengths_of(source.stored(), unlimited, self.catalog.cache, timeout)
        return np.where(seconds < UNKNOWN_SECONDS, seconds, framing.clip_seconds)

    def keep(self, rows: Sequence[Sequence[int]]) -> None:
        """Train on just these clips of each source."""
        self.sources = [
            source if len(kept) == len(source) else Subset(source, np.array(kept))
            for source, kept in zip(self.sources, rows, strict=True)
        ]
        self.clips, self.order = sum(map(len, self.sources)), self._order()

    @property
    def source_names(self) -> list[str]:
        """The training sources' names; one that repeats gets a number."""
        names = [source.name for source in self.sources]
        repeats = [names[:place].count(name) for place, name in enumerate(names)]
        return [f"{name}-{n + 1}" if n else name for name, n in zip(names, repeats, strict=True)]

    @property
    def workers(self) -> int:
        """The number of the training loader's workers on this rank."""
        return count_workers(self._settings.data, self._world.device)

    @property
    def streams(self) -> dict[int, Stream]:
        """The sources that are remote shards, by the index of each one's first clip."""
        pairs = zip(accumulate(map(len, self.sources), initial=0), self.sources, strict=False)
        return {first: source for first, source in pairs if isinstance(source, Stream)}

    @property
    def clips_to_judge_by(self) -> int:
        """The fewest clips of which a share can be said to be bad. A lost shard's come together."""
        if not isinstance(order := self.order, LaneOrder):
            return 0
        return min(order.clips, 10 * order.steps_in_a_shard * order.global_batch_size)

    def fingerprints(self) -> list[str]:
        total = sum(weights := self.order.weights or [])
        shares = [f"share={weight / total:.9g}" for weight in weights]
        return [*(source.fingerprint for source in self.sources), *shares]

    def shard_fingerprints(self) -> dict[str, list[str]]:
        """Identify remote shards by their bytes and, while they stay where they are, their tags."""
        found: dict[str, list[str]] = {}
        for first, stream in self.streams.items():
            versions = stream.versions()
            found[f"train_shards@{first}"] = [one.partition(" ")[0] for one in versions]
            place = name_of(first, redacted(stream.urls[0]))[:8]
            found[f"train_shards@{place}"] = [one and name_of(one)[:12] for one in versions]
            found[f"train_shards@sizes-{first}"] = [name_of(stream.sizes.tolist())]
        return found

    def classes(self) -> Classes:
        """Return the classes of `--class-label-path`, or else all the training labels, sorted."""
        if listed := self._settings.evaluation.class_label_path:
            return Classes.read(listed)
        if not (labels := {label for source in self.sources for label in labels_in(source)}):
            raise InputError(
                "a loss term reads labels, and the training data has none; --label-column names "
                "their column"
            )
        return Classes.among(labels)

    def require_fit(self, model: CLAP, teachers: Sequence[CLAP] = ()) -> None:
        """Find out now, not after hours of training, if the models cannot take this data."""
        config = self._settings.data
        if self._only == "text":
            return
        if config.group_by_length and model.audio_tower.fixed_length:
            raise InputError(f"--group-by-length has no effect on {model.config.amodel}")
        if self._settings.shortcuts.drop_tokens and not model.audio_tower.patch_frames:
            raise InputError(
                f"{model.config.amodel} needs all its tokens: --drop-tokens is for "
                "patch-transformer, and --drop-tokens 0 turns it off"
            )
        if self._settings.shortcuts.drop_tokens and "frames" in self._reads:
            raise InputError("a loss term reads all frames: give --drop-tokens 0")
        augment = self._settings.augment
        on_audio = ["noise_snr_db"] * bool(augment.noise_snr_db) + augment.torchaudio_settings
        as_log_mels = self._front_end_of(model).reader.as_log_mels
        if as_log_mels and on_audio:
            raise InputError(f"{flag(on_audio[0])} needs the audio, but a source holds log-mels")
        if as_log_mels and any(one.has_events for one in self.sources):
            raise InputError("scenes and clips with times cannot share a run with stored log-mels")
        nyquist = model.config.front_end.sample_rate / 2
        for name in ("lowpass_hz", "highpass_hz"):
            if max(getattr(augment, name), default=0) >= nyquist:
                raise InputError(f"{flag(name)} must be below {nyquist:g}, half the sample rate")
        for teacher in teachers:
            self._front_end_of(teacher)
        if "audio" in self._settings.loss.matched_sides:
            if as_log_mels:
                raise InputError("a student's views are made of audio, but a source holds log-mels")
            framings = [one.config.front_end for one in (model, teachers[0])]
            common = FrontEndConfig(
                sample_rate=(rate := max(one.sample_rate for one in framings)),
                clip_seconds=min(one.clip_seconds for one in framings),
                fmax=rate / 2,
                fft_samples=2,
            )
            reader = ClipReader(common, Deadline(config.read_timeout), keeps_16_bits=True)
            self._view_maker = ViewMaker(reader, self.effects, has_captions=not self._only)

    def warn_of_omissions(self) -> None:
        for note in self._notes:
            log.info("%s", note)
        if self._settings.data.int16_audio and self._settings.augment.changes_level:
            log.warning("--int16-audio is not used, since it would clip the augmented audio")
        first: dict[object, str] = {}
        for name, source, place in zip(
            self.source_names, self.sources, self._locations, strict=True
        ):
            if (
                twin := first.setdefault((os.path.realpath(place), source.fingerprint), name)
            ) != name:
                log.warning("%s repeats %s, so an epoch has each of those clips twice", name, twin)
        for source in self.sources:
            warn_of_omissions(source)

    def first_cropped(self, front_end: FrontEndConfig) -> str | None:
        """Name a clip whose header says that it is longer than a model's clips."""
        # A stored log-mel has one frame more than its length.
        longest = front_end.clip_seconds + 1.5 * front_end.hop_samples / front_end.sample_rate
        for source in self.sources:
            for clip in np.flatnonzero(self._seconds(source) > longest):
                return source.stored().item(int(clip)).file_name
        return None

    def dataset_for(self, model: CLAP, effects: bool = True, stripes: bool = True) -> TrainingSet:
        """Return the clips as one model hears them, with or without each kind of augmentation."""
        settings, config = self._settings, self._settings.data
        no_stripes = SpecAugmentConfig(time_masks=0, mel_masks=0)
        views = settings.shortcuts.cache_views
        if self._view_maker:
            effects, views = False, views or (1 if settings.shortcuts.cache_frozen else None)
        return TrainingSet(
            sources=self.sources,
            prompts=config.prompt,
            label_captions=config.label_captions,
            models=[self._front_end_of(model)],
            only=self._only,
            view_maker=self._view_maker,
            fixed_length=model.audio_tower.fixed_length,
            spec_augment=settings.spec_augment if stripes else no_stripes,
            augment=settings.augment if effects else AugmentConfig(),
            effects=self.effects if effects else None,
            reads=self._reads,
            seed=settings.loop.seed,
            int16_audio=effects and config.int16_audio and not settings.augment.changes_level,
            views=views,
            follows_times=self._follows_times,
            slowest=min((1, *settings.augment.speed_factor)) if self._follows_times else 1,
        )

    def training_batches(
        self,
        model: CLAP,
        steps: range,
        targets: Targets | None = None,
        teachers: Sequence[CLAP] = (),
    ) -> Generator[Batch, None, None]:
        """Yield this rank's batch for each of these steps, which count from 0."""
        config, world = self._settings.data, self._world
        with self._fetching_ahead(steps) as reached, self._audio_cache(steps) as cache:
            models = [
                self._front_end_of(one, cache)._replace(stored=stored)
                for one, stored in zip((model, *teachers), self.stored, strict=True)
            ]
            maker = self._view_maker
            training_set = replace(
                self.dataset_for(model),
                models=models,
                view_maker=maker and replace(maker, reader=replace(maker.reader, cache=cache)),
                targets=targets,
                dropping=None
                if targets or self._only == "text"
                else self._dropping(model, steps.stop),
            )
            prefetch = Prefetch.within(
                TRAINING_BYTES,
                self.order.global_batch_size // world.size,
                training_set.row_bytes,
                self.workers,
                config.prefetch_factor,
            )
            plans = self.order.batches(steps, world.rank, world.size)
            batches = load_batches(training_set.make_batch, plans, prefetch, world.device)
            with closing(batches):
                for batch in batches:
                    reached.value += 1
                    yield batch

    def _fetching_ahead(self, steps: range) -> AbstractContextManager[Any]:
        order, world, streams = self.order, self._world, self.streams
        if not isinstance(order, LaneOrder):
            return nullcontext(SimpleNamespace(value=steps.start))
        # Where there are more ranks than bands, several need the same shards.
        bands, limit = len(order.bands) - 1, next(iter(streams.values())).cache.limit
        room = min(limit / find_placement().local_size * max(1, world.size / bands), limit)
        lanes = zip(self.sources, order.lanes, strict=True)
        each = (n * one.shard_bytes for one, n in lanes if isinstance(one, Stream))
        if (needed := sum(each) * max(1, bands / world.size)) > room:
            log.warning(
                "shards will be fetched again and again: give --download-cache-gb %.3g or more or, "
                "to a new run, a smaller --shuffle-window",
                1.5 * limit * needed / room / 1e9,
            )
        return fetching_ahead(order, streams, steps, world.rank, world.size, room)

    def _dropping(self, model: CLAP, total_steps: int) -> TokenDropping | None:
        if not (patch_frames := model.audio_tower.patch_frames):
            return None
        config = self._settings.shortcuts
        return TokenDropping(
            front_end=model.config.front_end,
            patch_frames=patch_frames,
            share=config.drop_tokens,
            until_step=round(config.drop_tokens_until * total_steps),
            order=self.order,
        )

    def _audio_cache(self, steps: range) -> AbstractContextManager[AudioCache | None]:
        """Open the audio cache, unless nothing is decoded or no clip comes twice."""
        order = self.order
        decodes = any(one.has_files and not one.has_log_mels for one in self.sources)
        recurs = steps.stop > order.steps_per_epoch or order.weights or order.classes or order.mixup
        recurs = recurs or any(one.stored() is not one for one in self.sources)
        is_stored = all("audio" in one for one in self.stored)
        decodes = decodes and self._only != "text" and not is_stored
        key = self._locations, [source.fingerprint for source in self.sources]
        return open_audio_cache(self._settings.data, key) if decodes and recurs else nullcontext()

    def _front_end_of(self, model: CLAP, cache: AudioCache | None = None) -> ModelFrontEnd:
        heard = [] if self._only == "text" else self.sources
        reader = ClipReader.create(model, heard, self._settings.data.read_timeout)
        return ModelFrontEnd(replace(reader, cache=cache, keeps_16_bits=True), model.tokenizer)

    def _order(self) -> Order:
        config, loop, weights = self._settings.data, self._settings.loop, self._weights
        sizes, batch_size = [len(source) for source in self.sources], loop.global_batch_size
        assert batch_size
        if self._shrink_to and sum(sizes) >= max(2, self._shrink_to):
            batch_size = min(batch_size, sum(sizes) - sum(sizes) % self._shrink_to)
        if sum(sizes) < batch_size:
            raise InputError(
                f"a global batch size of {batch_size} is more than the {sum(sizes)} training clips"
                ": give a smaller --global-batch-size"
            )
        order = Order(
            sizes=sizes,
            global_batch_size=batch_size,
            seed=loop.seed,
            block=config.shuffle_block,
            weights=[weight or 1 for weight in weights] if any(weights) else None,
            classes=[*map(classes_of, self.sources)] if config.class_balanced else None,
            mixup=self._settings.augment.mixup and not self._only,
        )
        front_end, lengths = self._settings.model.front_end, list[Any]()
        for source in self.sources if config.group_by_length else ():
            reading = front_end, self.catalog.cache, config.read_timeout
            lengths.append(source if isinstance(source, Stream) else lengths_of(source, *reading))
        if not self.streams:
            if config.shuffle_window:
                raise InputError("--shuffle-window has no effect without remote shards")
            return replace(order, seconds=np.concatenate(lengths)) if lengths else order
        return LaneOrder(
            **vars(order),
            shard_sizes=[one.sizes if isinstance(one, Stream) else None for one in self.sources],
            window=config.shuffle_window,
            seconds_of=partial(seconds_among, lengths, front_end.clip_seconds) if lengths else None,
        )
