"""The commands of the README and the guides, and a folder with the files that they name."""

import re
import shlex
import shutil

import av

from tests.support.runs import ROOT
from tests.support.sounds import tone, write_sounds, write_wav

TEXT = (ROOT / "README.md").read_text(encoding="utf-8")


def blocks(language, text=TEXT):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


def commands(text=TEXT):
    lines = "".join(blocks("sh", text)).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True) for line in lines]


def write_inputs(folder):
    """The README's own table is the test set, and the start of the training set."""
    tones = write_sounds(folder / "tones", clips=32).read_text().splitlines()[1:]
    (table,) = blocks("csv")
    (folder / "test.csv").write_text(table)
    (folder / "train.csv").write_text(table + "".join(f"tones/{row}\n" for row in tones))
    for name in ("general.csv", "noisy.csv"):
        shutil.copy(folder / "train.csv", folder / name)
    for name in ("real", "generated", "recordings"):
        (folder / name).mkdir()
        for number in range(2):
            write_wav(folder / name / f"{number}.wav", tone(300 + 200 * number, 2, 16000), 16000)
    shutil.copy(folder / "real/0.wav", folder / "recordings/farm.wav")
    (folder / "notes").mkdir()
    for number, name in enumerate(
        ["oboe_G4_forte", "oboe_A4_piano", "horn_G3_forte", "horn_C3_mp"]
    ):
        write_wav(folder / f"notes/{name}.wav", tone(200 + 70 * number, 0.5, 16000), 16000)
    (folder / "sounds").mkdir()
    for number, name in enumerate(re.findall(r"^sounds/[^,]+", table, re.M)):
        frame = av.AudioFrame.from_ndarray(tone(400 + 900 * number, 1, 16000)[None], "fltp", "mono")
        frame.sample_rate, frame.pts = 16000, 0
        with av.open(folder / name, "w") as file:
            stream = file.add_stream(name.rpartition(".")[2], 16000, layout="mono")
            file.mux([*stream.encode(frame), *stream.encode(None)])
