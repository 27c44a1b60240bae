"""Augment a training clip: its speed, its room, noise, filters and gain, in that order."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from open_clap.audio.excerpt import AUDIO_SUFFIXES, Excerpt
from open_clap.audio.fit import Clip
from open_clap.audio.frames import Crop
from open_clap.audio.logmel import SILENCE_DB
from open_clap.audio.packets import warn_once
from open_clap.audio.recording import Recording
from open_clap.errors import AudioError, InputError, flag
from open_clap.io.folders import walk
from open_clap.messages import first_line
from training.data.source import split_suffix
from training.settings.methods import AugmentConfig

MAX_RESPONSE_SECONDS = 10
FILES_TRIED = 10


def torchaudio_for(setting: str) -> Any:
    """Import `torchaudio.functional`, which pip may have paired with a torch that it fails on."""
    try:
        import torchaudio.functional
    except (ImportError, OSError, RuntimeError) as error:
        raise InputError(
            f"{flag(setting)} needs torchaudio, which does not load beside torch "
            f"{torch.__version__} ({first_line(error)}). Install both from one index, as "
            "pytorch.org/get-started shows"
        ) from error
    return torchaudio.functional


@dataclass(frozen=True)
class Sounds:
    """A folder of noises or of impulse responses."""

    folder: Path
    files: list[str]

    @classmethod
    def open(cls, config: AugmentConfig, setting: str) -> Self | None:
        if not (given := getattr(config, setting)):
            return None
        folder = Path(given).expanduser().absolute()
        paths = (f"{parent}/{name}" for parent, names in walk(folder) for name in names)
        if not (files := [path for path in paths if split_suffix(path)[1] in AUDIO_SUFFIXES]):
            raise InputError(f"{flag(setting)} {given} holds no audio")
        return cls(folder, files)

    @cached_property
    def fingerprint(self) -> str:
        """Changes when the files' names or sizes do, but not when the folder is moved."""
        files = [Path(file) for file in self.files]
        facts = [(str(f.relative_to(self.folder)), f.exists() and f.stat().st_size) for f in files]
        return hashlib.sha256(ascii(facts).encode()).hexdigest()

    def draw(self, random: np.random.RandomState, rate: int, seconds: float, crop: bool) -> Tensor:
        """Read up to `seconds` of a random file: of a random part with `crop`, else its start."""
        size = round(seconds * rate)
        for _ in range(FILES_TRIED):
            file, place = self.files[random.randint(len(self.files))], random.rand()
            excerpt = Excerpt(file=file, name=file, end=None if crop else seconds)
            try:
                recording = Recording.open(excerpt, rate, Crop(seconds, place) if crop else None)
                start = int(place * max(recording.length - size, 0)) if crop else 0
                (samples,) = recording.spans([(start, start + size)])
                if samples.any():
                    return samples
                problem = f"{file}: is silent"
            except AudioError as error:
                warn_once(problem := str(error))
        raise InputError(f"{FILES_TRIED} files in a row from {self.folder} are unusable; {problem}")


@dataclass(frozen=True)
class Effects:
    """The effects that work on a whole waveform. Only `random` decides what a clip gets."""

    config: AugmentConfig
    noises: Sounds | None = None
    responses: Sounds | None = None

    @classmethod
    def create(cls, config: AugmentConfig) -> Self:
        """Find out now, not in a loader process, if torchaudio or a folder is lacking."""
        for setting in config.torchaudio_settings:
            torchaudio_for(setting)
        return cls(
            config, Sounds.open(config, "noise_folder"), Sounds.open(config, "reverb_folder")
        )

    def fingerprints(self) -> dict[str, list[str]]:
        folders = {"noise_folder": self.noises, "reverb_folder": self.responses}
        return {name: [sounds.fingerprint] for name, sounds in folders.items() if sounds}

    def apply(self, waveform: Tensor, rate: int, random: np.random.RandomState) -> Tensor:
        """Apply the effects that need torchaudio to (samples,). Only speed changes their number."""
        config = self.config
        functional = torchaudio_for(config.torchaudio_settings[0])
        if config.speed_factor:
            # In whole percents, so that the resampler's kernel is small.
            percent = round(100 * _between(config.speed_factor, random))
            waveform = functional.resample(waveform, percent, 100)
        if not waveform.any():
            return waveform
        if self.responses and random.rand() < config.reverb_chance:
            response = self.responses.draw(random, rate, MAX_RESPONSE_SECONDS, crop=False)
            # From the direct sound on, so that the clip is not delayed.
            delay = int(response.abs().argmax())
            wet = functional.fftconvolve(waveform, response)[delay : delay + len(waveform)]
            waveform = wet * (waveform.norm() / wet.norm().clamp(min=1e-12))
        if self.noises and random.rand() < config.noise_chance:
            noise = self.noises.draw(random, rate, len(waveform) / rate, crop=True)
            noise = noise.repeat(-(-len(waveform) // len(noise)))[: len(waveform)]
            snr_db = torch.tensor(_between(config.noise_snr_db, random))
            waveform = functional.add_noise(waveform, noise, snr_db)
        for biquad, cutoffs in (
            (functional.highpass_biquad, config.highpass_hz),
            (functional.lowpass_biquad, config.lowpass_hz),
        ):
            if cutoffs and random.rand() < config.filter_chance:
                # torchaudio clips what it filters at 1.
                scale = 4 * waveform.abs().max().clamp(min=1e-12)
                waveform = biquad(waveform / scale, rate, _between(cutoffs, random)) * scale
        return waveform


def with_gain_and_noise(clip: Clip, config: AugmentConfig, random: np.random.RandomState) -> Clip:
    """Apply a random gain and white noise to a clip. Log-mels take only the gain."""
    gain_db = random.uniform(-config.gain_db, config.gain_db)
    if clip.audio.ndim > 1:
        louder = (clip.audio.float() + gain_db).clamp(min=SILENCE_DB)
        return clip._replace(audio=louder.where(clip.audio > SILENCE_DB, SILENCE_DB).to(clip.audio))
    clip = clip.in_floats()
    samples = (clip.audio if clip.views is None else clip.views) * 10 ** (gain_db / 20)
    if config.noise_snr_db and not config.noise_folder and random.rand() < config.noise_chance:
        snr_db = _between(config.noise_snr_db, random)
        samples += _white_noise(samples, random.randint(2**31)) * 10 ** (-snr_db / 20)
    return clip._replace(**{"audio" if clip.views is None else "views": samples})  # type: ignore[arg-type]


def _between(bounds: tuple[float, ...], random: np.random.RandomState) -> float:
    return random.uniform(min(bounds), max(bounds))


def _white_noise(samples: Tensor, seed: int) -> Tensor:
    """Draw white noise that is as loud as the samples are on average."""
    noise = torch.randn(samples.shape, generator=torch.Generator().manual_seed(seed))
    return noise * samples.square().mean().sqrt()
