"""Send numbers to TensorBoard and W&B, whose failures never end a run."""

import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

from open_clap.errors import InputError
from open_clap.io.urls import redacted, without_secrets
from open_clap.messages import first_line
from training.reporting.examples import Showcase, as_mp3
from training.settings.sections import TrackingConfig

log = logging.getLogger(__name__)

# ---- Catch errors from trackers and reports, so that they cannot stop training.


class Guard:
    def __init__(self) -> None:
        self._failed: set[str] = set()

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        """Warn of the first error under this name, and pass over the later ones."""
        try:
            yield
        except Exception as error:
            if name not in self._failed:
                log.warning("%s failed, and the work goes on: %s", name, first_line(error))
            self._failed.add(name)


# ---- TensorBoard and Weights & Biases. Only rank 0 opens them, and their failures end nothing.

# A label's or a prompt's words can be as private as a caption's.
PRIVATE_SETTINGS = ("prompt", "train_where", "val_where", "train_data", "val_data", "exclude")


class Tracker(Protocol):
    def log(self, step: int, scalars: Mapping[str, float]) -> None: ...

    def show(self, step: int, name: str, showcase: Showcase) -> None:
        """The examples of the validation set of this name."""

    def close(self, failed: bool) -> None: ...


class TensorBoard:
    def __init__(self, folder: Path, last_step: int | None) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Purging hides what an interrupted attempt logged after its last checkpoint.
        purged = None if last_step is None else last_step + 1
        self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=purged)

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        for name, value in scalars.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def show(self, step: int, name: str, showcase: Showcase) -> None:
        writer = self._writer
        writer.add_image(f"{name}/similarities", showcase.heat_map, step, dataformats="HWC")
        for example in showcase.examples:
            tag = f"{name}/{example.title}"
            # Indented, it is not read as Markdown.
            lines = "".join(f"    {line}\n" for line in example.description.splitlines())
            writer.add_text(tag, lines, step)
            writer.add_image(f"{tag}/spectrogram", example.spectrogram, step, dataformats="HWC")
            if example.waveform is not None:
                writer.add_audio(f"{tag}/audio", example.waveform, step, showcase.sample_rate)
        writer.flush()

    def close(self, failed: bool) -> None:
        self._writer.close()


class WeightsAndBiases:
    def __init__(
        self, folder: Path, run_id: str, config: TrackingConfig, settings: Mapping[str, Any]
    ) -> None:
        import wandb

        self._wandb, self._config = wandb, config
        hidden = () if config.examples else PRIVATE_SETTINGS
        has_secret = redacted(line := " ".join(sys.argv)) != line or without_secrets(line) != line
        self._run = wandb.init(
            project=config.wandb_project or wandb.setup().settings.project or "open_clap",
            group=config.wandb_group,
            notes=settings["wandb_notes"] or None,
            name=settings["name"] or settings["wandb_notes"] or folder.name,
            id=config.wandb_id or run_id,
            resume="allow",
            dir=folder,
            config={name: one for name, one in settings.items() if name not in hidden},
            # Messages name files and labels, and its record of the machine has the command line.
            settings=wandb.Settings(
                console="off", save_code=False, x_disable_meta=has_secret or not config.examples
            ),
        )
        # W&B's own step cannot go back, as ours does on a resume.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        self._run.log({"step": step, **scalars})

    def show(self, step: int, name: str, showcase: Showcase) -> None:
        if not self._config.wandb_examples:
            return
        wandb = self._wandb
        media: dict[str, object] = {f"{name}/similarities": wandb.Image(showcase.heat_map)}
        with TemporaryDirectory() as folder:
            for example in showcase.examples:
                tag, text = f"{name}/{example.title}", example.description
                media[f"{tag}/spectrogram"] = wandb.Image(example.spectrogram, caption=text)
                if example.waveform is not None:
                    path = Path(folder, f"{example.title}.mp3")
                    path.write_bytes(as_mp3(example.waveform, showcase.sample_rate))
                    media[f"{tag}/audio"] = wandb.Audio(str(path), caption=text)
            self._run.log({"step": step, **media})

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class Trackers:
    """The trackers that the settings ask for. One that fails is warned of once, and tried again."""

    def __init__(
        self,
        folder: Path,
        run_id: str,
        config: TrackingConfig,
        settings: Mapping[str, Any],
        last_step: int | None,
    ) -> None:
        openers: dict[str, Callable[[], Tracker]] = {
            "tensorboard": partial(TensorBoard, folder, last_step),
            "wandb": partial(WeightsAndBiases, folder, run_id, config, settings),
        }
        self._open: dict[str, Tracker] = {}
        self._guarded = Guard()
        for name in sorted(config.trackers):
            if not find_spec(name):
                raise InputError(f"--report-to {name} needs that package: pip install {name}")
            with self._guarded(name):
                self._open[name] = openers[name]()

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        self._each(lambda tracker: tracker.log(step, scalars))

    def show(self, step: int, name: str, showcase: Showcase) -> None:
        self._each(lambda tracker: tracker.show(step, name, showcase))

    def close(self, failed: bool = False) -> None:
        self._each(lambda tracker: tracker.close(failed))

    def _each(self, action: Callable[[Tracker], None]) -> None:
        for name, tracker in self._open.items():
            with self._guarded(name):
                action(tracker)
