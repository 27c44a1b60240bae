"""Fill samples/ with the data that the README and the guides use.

It downloads public recordings and captions, whose credits go to samples/CREDITS.md.
"""

import argparse
import csv
import io
import random
import re
import sys
import wave
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

import av
import fsspec
import numpy as np
import soxr

GITHUB = "https://github.com"
DOWNLOADS = (
    f"{GITHUB}/Jakobovski/free-spoken-digit-dataset/archive/26eb9aa.zip",
    f"{GITHUB}/karolpiczak/ESC-10/archive/553c8f1.zip",
    f"{GITHUB}/cdjkim/audiocaps/raw/d004db3/dataset/train.csv",
)
CREDITS = f"""\
- `digits/`, `more/`: the Free Spoken Digit Dataset, by Zohar Jackson and contributors.
  CC BY-SA 4.0. {GITHUB}/Jakobovski/free-spoken-digit-dataset
- `general/`, `unlabelled/`, `real/`, `generated/`, `recordings/`: ESC-10, collected and labelled by
  Karol J. Piczak. CC BY 3.0. {GITHUB}/karolpiczak/ESC-10 credits each clip.
  `generated/` is filtered, `recordings/` is joined, and a third of `noisy.csv` is made wrong.
- `sentences.txt`: AudioCaps' captions, written by its annotators for Kim et al., 2019. MIT; its
  authors ask for academic use only. {GITHUB}/cdjkim/audiocaps
"""
DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
# In the order of ESC-10's folders.
SOUNDS = ["dog", "rain", "sea waves", "crying baby", "clock tick", "sneezing", "helicopter"]
SOUNDS += ["chainsaw", "rooster", "crackling fire"]
RATE, SENTENCES = 32000, 8000


def files_in(folder):
    """List a folder's files, and those within its zip archives, each with its bytes' reader."""
    for path in sorted(path for path in Path(folder).expanduser().rglob("*") if path.is_file()):
        if path.suffix != ".zip":
            yield PurePosixPath(path), path.read_bytes
            continue
        archive = fsspec.filesystem("zip", fo=str(path), skip_instance_cache=True)
        for name in archive.find(""):
            yield PurePosixPath(name), lambda name=name, archive=archive: archive.cat_file(name)


def find_sets(folder):
    """Return the digits, ESC-10's clips, each as (label, name, reader), and the captions."""
    files, labels, captions = [*files_in(folder)], {}, []
    for path, read in files:
        if path.name == "audiocaps.txt":
            captions = read().decode().splitlines()
        elif path.suffix == ".csv":
            rows = [*csv.DictReader(io.StringIO(read().decode(errors="replace")))]
            labels |= {PurePosixPath(row.get("audio") or "").name: row.get("label") for row in rows}
            captions += [row["caption"] for row in rows if "audiocap_id" in row]
        elif number := re.match(r"0(0[1-9]|10) - ", path.parent.name):
            labels[path.name] = SOUNDS[int(number[1]) - 1]
    named = {path.name: read for path, read in files}.items()
    digits = [(DIGITS[int(n[0])], n, r) for n, r in named if re.fullmatch(r"\d_[a-z]+_\d+\.wav", n)]
    sounds = [(labels[n], n, r) for n, r in named if n.endswith(".ogg") and labels.get(n) in SOUNDS]
    found = {"the spoken digits": digits, "ESC-10": sounds, "AudioCaps' captions": captions}
    if lacking := [name for name, some in found.items() if not some]:
        sys.exit(f"error: {folder} lacks {' and '.join(lacking)}; --synthetic makes stand-ins")
    return digits, sounds, captions[:SENTENCES]


def download_sets(folder):
    for url in DOWNLOADS:
        print(f"Downloading {url}", file=sys.stderr)
        try:
            with fsspec.open(url, block_size=0, client_kwargs={"trust_env": True}) as file:
                Path(folder, url.rpartition("/")[2]).write_bytes(file.read())
        except OSError:
            sys.exit(f"error: cannot download {url}: give --from FOLDER, or --synthetic")
    return find_sets(folder)


def synthetic_sets():
    """Make stand-ins, in which each label is a pitch."""

    def clip(label, name, hertz, seconds):
        def read():
            noise = np.random.RandomState([*name.encode()]).normal(0, 0.02, int(seconds * RATE))
            return as_wav(noise + 0.3 * np.sin(2 * np.pi * hertz * np.arange(len(noise)) / RATE))

        return label, name, read

    digits = [
        clip(label, f"{n}_{voice}_{take}.wav", 200 * 1.3**n, 0.4)
        for n, label in enumerate(DIGITS)
        for voice in "abcdef"
        for take in range(15)
    ]
    sounds = [
        clip(label, f"{fold}-{n}{take}-A.wav", 230 * 1.3**n, 2)
        for n, label in enumerate(SOUNDS)
        for fold in (1, 2, 3)
        for take in range(8)
    ]
    return digits, sounds, [f"{one}, then {other}" for one in SOUNDS for other in SOUNDS + DIGITS]


def as_wav(samples):
    with wave.open(content := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((32767 * samples.clip(-1, 1)).astype("<i2").tobytes())
    return content.getvalue()


def decoded(clip):
    with av.open(io.BytesIO(clip[2]())) as file:
        resampler = av.AudioResampler("flt", "mono", RATE)
        frames = [
            one for frame in [*file.decode(audio=0), None] for one in resampler.resample(frame)
        ]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


def write_samples(folder, digits, sounds, captions, most):
    def write(name, content):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
        return name

    def table(name, *rows):
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
        write(name, text.getvalue().encode())

    def first(clips, labels, count):
        own = ([clip for clip in clips if clip[0] == label] for label in labels)
        return [clip for some in own for clip in some[: min(count, most)]]

    def takes(start, stop, count):
        ordered = sorted((int(clip[1][:-4].rpartition("_")[2]), clip[1], clip) for clip in digits)
        return first([clip for take, _, clip in ordered if start <= take < stop], DIGITS, count)

    for split, clips in (("train", takes(5, 12, 40)), ("test", takes(0, 5, 30))):
        rows = [
            (write(f"digits/{split}/{x}{name[1:]}", read()), f"someone says the number {x}", x)
            for x, name, read in clips
        ]
        table(f"{split}.csv", ("audio", "caption", "label"), *rows)
    for number, (_, _, read) in enumerate(takes(12, 15, 18)):
        write(f"more/{number:03}.wav", read())

    sounds = sorted(sounds, key=lambda clip: clip[1])
    test = first([clip for clip in sounds if clip[1][0] == "3"], SOUNDS, 8)
    table("general.csv", ("audio", "label"), *((write(f"general/{n}", r()), x) for x, n, r in test))
    train = first([clip for clip in sounds if clip[1][0] in "12"], SOUNDS, 16)
    rows = [(write(f"unlabelled/{at:03}-{n}", r()), x) for at, (x, n, r) in enumerate(train)]
    table("sounds.csv", ("audio", "label"), *rows)
    draw = random.Random(0)
    for at in draw.sample(range(len(rows)), len(rows) // 3):
        rows[at] = rows[at][0], draw.choice([label for label in SOUNDS if label != rows[at][1]])
    table("noisy.csv", ("audio", "caption"), *((x, f"This is a sound of {y}.") for x, y in rows))

    farm = first(test, ["rain", "dog", "chainsaw", "rooster"], 1)
    write("recordings/farm.wav", as_wav(np.concatenate([*map(decoded, farm)])))
    dogs = [*map(decoded, [clip for clip in sounds if clip[0] == "dog"][: 2 * min(12, most)])]
    for number, (real, other) in enumerate(zip(dogs[::2], dogs[1::2], strict=False)):
        write(f"real/{number:02}.wav", as_wav(real))
        muffled = soxr.resample(soxr.resample(other, RATE, 4000), 4000, RATE)
        write(f"generated/{number:02}.wav", as_wav(muffled))
    write("sentences.txt", "".join(f"{one.strip()}\n" for one in captions[: 200 * most]).encode())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--from", dest="folder", help="a folder with those sets, zipped or not")
    source.add_argument("--synthetic", action="store_true", help="make tones in their place")
    parser.add_argument("--per-class", type=int, default=40, help="the most clips of a class [40]")
    flags, target = parser.parse_args(), Path("samples")
    if target.exists():
        sys.exit("error: samples/ exists: move it away to make it anew")
    with TemporaryDirectory(prefix=".samples-", dir=".") as scratch:
        if flags.synthetic:
            sets = synthetic_sets()
        else:
            sets = find_sets(flags.folder) if flags.folder else download_sets(scratch)
        write_samples(made := Path(scratch, "samples"), *sets, max(flags.per_class, 2))
        (made / "CREDITS.md").write_text("Synthesised.\n" if flags.synthetic else CREDITS)
        made.rename(target)
    print(f"Wrote {sum(path.is_file() for path in target.rglob('*'))} files to samples/")


if __name__ == "__main__":
    main()
