"""The `Trainer`, which runs `training.main` from Python."""

from collections.abc import Callable
from functools import cache, partial
from os import PathLike
from typing import Any

from open_clap.errors import InputError
from open_clap.model import CLAP
from open_clap.weights.loading import load, load_into
from training.data.sources.datasets import name_datasets
from training.distributed.console import console
from training.distributed.join import join_world
from training.distributed.launcher import find_placement
from training.run import run_training
from training.settings.flags import PRETRAINING, settings_from_keywords
from training.tasks.contrastive import ContrastiveTask, GivenModel


class Trainer:
    """Trains a model into a run folder, and resumes the run if that folder holds one.

    Under `torchrun`, every rank makes one and calls `fit`.
    """

    def __init__(
        self, config: str | PathLike[str] | None = None, *, model: CLAP | None = None, **flags: Any
    ) -> None:
        """Check the settings. Nothing is read or written until `fit`.

        Args:
            config: a YAML file, or the name of a shipped one.
            model: a model to start from, which gets the trained weights when `fit` returns.
            flags: any flag of `training.main`, as in `lr=3e-4`; these win over the config.
                `train_data` and `val_data` also take data sets, and `losses` and `callbacks`
                take lists of objects.
        """
        if not isinstance(model, CLAP | None):
            raise InputError(f"model= takes a CLAP, got {model!r}; a path goes in pretrained=")
        flags, datasets = name_datasets(flags)
        given, rank = {"config": config, **flags}, find_placement().rank
        built, own = (
            (None, {}) if model is None else (model.config, {"prompt": model.notes.prompts})
        )
        settings = settings_from_keywords(given, PRETRAINING, built, own, rank)
        self._settings, self._starting_model = settings, model
        start = None if model is None else GivenModel(model)
        self._create_task = partial(ContrastiveTask, start=start, datasets=datasets)
        self._load: Callable[[], CLAP] | None = None

    def fit(self) -> dict[str, Any]:
        """Train to the last step, or until a signal has the run saved and stopped.

        Returns:
            What the command prints: the last evaluation, or else `{"stopped_at_step": N}`.

        Raises:
            KeyboardInterrupt: after Ctrl-C, once the run is saved.
        """
        self._load = None
        with join_world(self._settings.hardware) as world, console(world.is_main):
            result, weights = run_training(self._settings, self._create_task, world)
            if weights and self._starting_model is not None:
                load_into(self._starting_model, weights).eval()
            elif weights:
                # Any code that the folder names is the code that this trainer was given.
                self._load = cache(partial(load, weights, device=world.device, trust_code=True))
        world.stop.pass_on_interrupt(result)
        return result

    @property
    def model(self) -> CLAP:
        """The model as `fit` left it, in evaluation mode, with none of training's wrappers."""
        if self._starting_model is not None:
            return self._starting_model
        if not self._load:
            raise InputError("there is no trained model until fit() has taken a step and returned")
        return self._load()
