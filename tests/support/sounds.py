"""Audio files for tests, written without the code under test."""

import wave

import numpy as np

PITCHES = {"low_hum": 200, "middle_tone": 700, "high_whistle": 2500}


def tone(hertz, seconds, rate):
    return (0.4 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype("f")


def write_wav(path, samples, rate):
    """Write (samples,) or (samples, channels) as 16-bit PCM."""
    with wave.open(path if hasattr(path, "write") else str(path), "wb") as file:
        file.setnchannels(1 if samples.ndim == 1 else samples.shape[1])
        file.setsampwidth(2)
        file.setframerate(rate)
        file.writeframes(np.round(samples * 32768).astype("<i2").tobytes())
    return path


def write_sounds(folder, clips, name="sounds"):
    """Noisy tones of 0.2 to 1.4 s, in several rates and channel counts, and their table."""
    random = np.random.RandomState(0)
    folder.mkdir(parents=True, exist_ok=True)
    lines = ["audio,caption,label"]
    for index in range(clips):
        label, hertz = list(PITCHES.items())[index % 3]
        rate = random.choice([8000, 16000, 44100])
        samples = tone(hertz * random.uniform(0.8, 1.2), random.uniform(0.2, 1.4), rate)
        noise = random.normal(0, 0.02, (len(samples), 1 + index % 2))
        write_wav(folder / f"{index}.wav", samples[:, None] + noise, rate)
        lines.append(f"{index}.wav,take {index} of a {label.replace('_', ' ')},{label}")
    path = folder / f"{name}.csv"
    path.write_text("\n".join(lines) + "\n")
    return path
