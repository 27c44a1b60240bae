"""Peak memory of zero-shot with many classes, and of packing a long clip's log-mels.

Prints a JSON object, in MB. Each figure is that of the command's largest process.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import open_clap
from benchmarks.embed_memory import write_noise

# A process starts with its parent's peak, so a small one stands between.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def peak_of(module: str, *arguments: object) -> int:
    command = [sys.executable, "-c", MEASURE, sys.executable, "-m", module, *map(str, arguments)]
    peak = int(subprocess.check_output(command))
    return round(peak * (1 if sys.platform == "darwin" else 1024) / 1e6)


def zero_shot(folder: Path, clips: int = 40, classes: int = 5000) -> int:
    config = open_clap.model_config(amodel="spectrogram-transformer", tmodel="text-transformer")
    open_clap.save(open_clap.create_model(config), folder / "model")
    (folder / "classes.txt").write_text("\n".join(f"class {n}" for n in range(classes)))
    for number in range(clips):
        (path := folder / "clips" / f"class {number}").mkdir(parents=True)
        write_noise(path / "noise.wav", 1)
    flags = ["--pretrained", folder / "model", "--val-data", folder / "clips"]
    flags += ["--class-label-path", folder / "classes.txt", "--index-folder", folder / "index"]
    return peak_of("training.zero_shot", *flags, "--output", folder / "scores")


def pack(folder: Path, seconds: int) -> int:
    (clips := folder / f"{seconds}" / "noise").mkdir(parents=True)
    write_noise(clips / "noise.wav", seconds)
    flags = ["--output", folder / f"packed-{seconds}", "--index-folder", folder / "index"]
    return peak_of("training.pack", clips.parent, "--features", *flags)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with TemporaryDirectory() as name:
        results = {"zero-shot, 5,000 classes": zero_shot(Path(name))}
        results |= {f"pack, {seconds} s": pack(Path(name), seconds) for seconds in (10, 1800)}
    print(json.dumps(results))


if __name__ == "__main__":
    main()
