"""All the data of a run."""

import logging
from collections.abc import Generator

from open_clap.errors import InputError
from open_clap.model import CLAP
from training.data.batch import Batch
from training.data.catalog import open_named_sources, open_source
from training.data.loader import load_batches
from training.data.order import Order
from training.data.training_set import TrainingSet
from training.distributed.world import World
from training.evaluation.embed import Embedder
from training.evaluation.validation_set import ValidationSet
from training.settings.sections import Settings

log = logging.getLogger(__name__)


class Data:
    def __init__(self, settings: Settings, world: World) -> None:
        """Open and check the sources. The settings must be resolved."""
        config, loop = settings.data, settings.loop
        assert loop.global_batch_size
        if not config.train_data:
            raise InputError("nothing to train on: give --train-data, or try --config demo")
        self._settings, self._world = settings, world
        self._sources = [open_source(spec, config.audio_root) for spec in config.train_data]
        clips = sum(map(len, self._sources))
        if clips < loop.global_batch_size:
            raise InputError(
                f"a global batch size of {loop.global_batch_size} is more than the {clips} "
                "training clips"
            )
        self.order = Order(clips=clips, global_batch_size=loop.global_batch_size, seed=loop.seed)

        embedder = Embedder(world, loop.eval_batch_size, config)
        self.validation = [
            ValidationSet(name=name, source=source, prompts=config.prompt, embedder=embedder)
            for name, source in open_named_sources(config.val_data, config.audio_root).items()
        ]
        for data in self.validation:
            data.require_usable_clip(settings.model.front_end.sample_rate)

    def fingerprints(self) -> dict[str, list[str]]:
        return {
            "train_data": [source.fingerprint for source in self._sources],
            "val_data": [f"{data.name}={data.source.fingerprint}" for data in self.validation],
        }

    def warn_of_omissions(self) -> None:
        for source in [*self._sources, *(data.source for data in self.validation)]:
            for note in source.notes:
                log.warning("%s", note)

    def training_batches(self, model: CLAP, steps: range) -> Generator[Batch, None, None]:
        """This rank's batch for each of these steps, which count from 0."""
        settings, world = self._settings, self._world
        training_set = TrainingSet(
            sources=self._sources,
            prompts=settings.data.prompt,
            tokenizer=model.tokenizer,
            front_end=model.config.front_end,
            fixed_length=model.audio_tower.fixed_length,
            spec_augment=settings.spec_augment,
            seed=settings.loop.seed,
        )
        plans = self.order.batches(steps, world.rank, world.size)
        return load_batches(training_set.make_batch, plans, settings.data, world.device)
