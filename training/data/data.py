"""All the data of a run."""

import logging
from collections.abc import Generator, Sequence

import numpy as np

from open_clap.errors import InputError
from open_clap.model import CLAP
from training.data.batch import Batch
from training.data.catalog import Catalog
from training.data.clip_reader import ClipReader
from training.data.laion_layout import training_specs, validation_specs
from training.data.loader import load_batches
from training.data.order import Order
from training.data.properties import classes_of, lengths_of
from training.data.selection import Exclusions, keep_share
from training.data.source import Source
from training.data.sources.cache import IndexCache
from training.data.sources.stream import Stream
from training.data.training_set import TrainingSet
from training.distributed.world import World
from training.evaluation.embed import Embedder
from training.evaluation.validation_set import ValidationSet
from training.settings.data import DataConfig, usable_cores
from training.settings.sections import Settings

log = logging.getLogger(__name__)

PROBLEMS_SHOWN = 20


class Data:
    def __init__(self, settings: Settings, world: World) -> None:
        """Open and check the sources. The settings must be resolved."""
        config, loop = settings.data, settings.loop
        self._settings, self._world = settings, world
        cache = IndexCache.create(config.index_folder, workers=usable_cores())
        catalog = Catalog(config, cache)
        if not (specs := training_specs(config)):
            raise InputError("nothing to train on: give --train-data, or try --config demo")

        exclusions = Exclusions.read(config.exclude, catalog)
        self.sources: list[Source] = []
        self._notes: list[str] = []
        for spec in specs:
            whole = catalog.open(spec, config.train_where, training=True)
            _require_few_bad(whole, config)
            source = exclusions.apply(whole)
            if config.exclude and not isinstance(source, Stream):
                self._notes.append(
                    f"{spec.name}: --exclude dropped {len(whole) - len(source)} clips"
                )
            if len(source):
                source = keep_share(source, config.dataset_proportion, loop.seed)
            if not len(source):
                raise InputError(f"--exclude or --dataset-proportion leaves no clip of {spec.name}")
            self.sources.append(source)
        self.order = self._order([spec.weight for spec in specs], cache)

        embedder = Embedder(world, loop.eval_batch_size, config)
        self.validation = [
            ValidationSet(
                name=spec.name,
                source=catalog.open(spec, config.val_where),
                prompts=config.prompt,
                embedder=embedder,
            )
            for spec in validation_specs(config)
        ]

    @property
    def source_names(self) -> list[str]:
        """Of the training sources; a name that repeats gets a number."""
        names = [source.name for source in self.sources]
        repeats = [names[:place].count(name) for place, name in enumerate(names)]
        return [f"{name}-{n + 1}" if n else name for name, n in zip(names, repeats, strict=True)]

    def fingerprints(self) -> dict[str, list[str]]:
        total = sum(weights := self.order.weights or [])
        shares = [f"share={weight / total:.9g}" for weight in weights]
        return {
            "train_data": [*(source.fingerprint for source in self.sources), *shares],
            "val_data": [f"{data.name}={data.source.fingerprint}" for data in self.validation],
        }

    def require_fit(self, model: CLAP) -> None:
        """Find out now, not after hours of training, if the model cannot take this data."""
        config = self._settings.data
        if config.group_by_length and model.audio_tower.fixed_length:
            raise InputError(f"--group-by-length has no effect on {model.config.amodel}")
        ClipReader.create(model, self.sources, config.read_timeout)
        for data in self.validation:
            data.require_usable_clip(model)

    def warn_of_omissions(self) -> None:
        for note in self._notes:
            log.info("%s", note)
        for source in [*self.sources, *(data.source for data in self.validation)]:
            absent, bad, lost = source.omissions
            if absent:
                log.warning(
                    f"{source.name}: left out {len(absent)} rows with no file, such as {absent[0]}"
                )
            if bad:
                log.warning(f"{source.name}: left out {lost} bad rows or clips:{_listed(bad)}")

    def training_batches(self, model: CLAP, steps: range) -> Generator[Batch, None, None]:
        """This rank's batch for each of these steps, which count from 0."""
        settings, world = self._settings, self._world
        for source in self.sources:
            if isinstance(source, Stream):
                source.begin(settings.loop.seed, steps.start, world.rank, world.size)
        training_set = TrainingSet(
            sources=self.sources,
            prompts=settings.data.prompt,
            tokenizer=model.tokenizer,
            reader=ClipReader.create(model, self.sources, settings.data.read_timeout, epochs=True),
            fixed_length=model.audio_tower.fixed_length,
            spec_augment=settings.spec_augment,
            seed=settings.loop.seed,
        )
        plans = self.order.batches(steps, world.rank, world.size)
        return load_batches(training_set.make_batch, plans, settings.data, world.device)

    def _order(self, weights: Sequence[float | None], cache: IndexCache) -> Order:
        config, loop = self._settings.data, self._settings.loop
        sizes = [len(source) for source in self.sources]
        assert loop.global_batch_size
        if sum(sizes) < loop.global_batch_size:
            raise InputError(
                f"a global batch size of {loop.global_batch_size} is more than the {sum(sizes)} "
                "training clips"
            )
        seconds = None
        if config.group_by_length:
            reading = self._settings.model.front_end, cache, config.read_timeout
            seconds = np.concatenate([lengths_of(source, *reading) for source in self.sources])
        return Order(
            sizes=sizes,
            global_batch_size=loop.global_batch_size,
            seed=loop.seed,
            block=config.shuffle_block,
            weights=[weight or 1 for weight in weights] if any(weights) else None,
            classes=[*map(classes_of, self.sources)] if config.class_balanced else None,
            seconds=seconds,
        )


def _require_few_bad(source: Source, config: DataConfig) -> None:
    _, bad, lost = source.omissions
    if config.too_many_bad(lost, lost + len(source)):
        raise InputError(
            f"{lost} of the {lost + len(source)} clips in {source.name} are bad, more than "
            f"--max-bad-fraction {config.max_bad_fraction}:{_listed(bad)}"
        )


def _listed(problems: Sequence[str]) -> str:
    more = ["python -m training.check lists them all"] * (len(problems) > PROBLEMS_SHOWN)
    return "".join(f"\n  {line}" for line in [*problems[:PROBLEMS_SHOWN], *more])
