"""Train students of the published model by the shipped configs, and score them on ESC-10.

    python -m benchmarks.students DATA --output FOLDER

DATA is as docs/architecture.md describes. No student hears ESC-10's fold 3, on which all are
scored. The same command goes on with a stopped benchmark.
"""

import argparse
import csv
from pathlib import Path
from statistics import fmean
from time import perf_counter
from typing import Any

import open_clap
from open_clap.files import embed_files
from open_clap.inference import embed_labels, inferring
from training.cli.main import call

TEACHER = "laion/clap-htsat-fused"
# ESC-10's labels as a model translated them, after a prompt in the same language.
LABELS = {
    "English": "This is a sound of {}.|dog|rain|sea waves|crying baby|clock tick|sneezing|"
    "helicopter|chainsaw|rooster|crackling fire",
    "German": "Das ist das Geräusch von {}.|Hund|Regen|Meereswellen|weinendes Baby|Uhrticken|"
    "Niesen|Hubschrauber|Kettensäge|Hahn|knisterndes Feuer",
    "Spanish": "Este es el sonido de {}.|perro|lluvia|olas del mar|bebé llorando|tictac de reloj|"
    "estornudo|helicóptero|motosierra|gallo|fuego crepitante",
    "Chinese": "这是{}的声音。|狗|雨|海浪|婴儿哭|时钟滴答|打喷嚏|直升机|电锯|公鸡|噼啪作响的火",
    "French": "C'est le son de {}.|chien|pluie|vagues de la mer|bébé qui pleure|tic-tac d'horloge|"
    "éternuement|hélicoptère|tronçonneuse|coq|feu qui crépite",
    "Russian": "Это звук: {}.|собака|дождь|морские волны|плачущий ребёнок|тиканье часов|чихание|"
    "вертолёт|бензопила|петух|потрескивание огня",
    "Japanese": "これは{}の音です。|犬|雨|海の波|赤ちゃんの泣き声|時計のカチカチ|くしゃみ|"
    "ヘリコプター|チェーンソー|雄鶏|パチパチ燃える火",
}


def run(command: str, *arguments: object) -> dict[str, Any]:
    return call(command, [*map(str, arguments)], command)


def esc10_clips(data: Path) -> list[tuple[str, str]]:
    with (data / "esc10/test.csv").open() as file:
        return [(str(data / "esc10" / row["audio"]), row["label"]) for row in csv.DictReader(file)]


def accuracy(model: object, data: Path) -> float:
    scores = run("zero-shot", "--pretrained", model, "--val-data", data / "esc10/test.csv")
    return scores["test/zero_shot_acc"]


def files_a_second(model: object, data: Path) -> float:
    """Time the embedding of files, with their decoding."""
    loaded, paths = open_clap.load(str(model)), [path for path, _ in esc10_clips(data)[::4]]
    loaded.embed_audio(paths[:2])
    began = perf_counter()
    loaded.embed_audio(paths)
    return len(paths) / (perf_counter() - began)


def audio_student(data: Path, output: Path, with_esc10: bool) -> None:
    sources = [data / "fsdd/train.csv", data / "sfx"]
    sources += [data / "esc30/all.csv::where=split=train,test"]
    sources += [data / "esc10/train.csv"] * with_esc10
    given = "--train-data", *sources, "--val-data", data / "esc10/test.csv", "--output", output
    began = perf_counter()
    result = run("train", "--config=distill", "--teacher", TEACHER, *given)
    print(f"{output.name}: {(perf_counter() - began) / 60:.1f} minutes")
    for key in ("test/zero_shot_acc", "test/teacher_audio_cosine", "student/parameters"):
        print(f"  {key} {result[key]:.3f}")
    rates = [files_a_second(model, data) for model in (output, TEACHER)]
    print(f"  files a second {rates[0]:.1f}, and the teacher {rates[1]:.1f}")
    if not (edge := output.with_name(f"{output.name}-int8")).exists():
        labels = "--labels", *dict.fromkeys(label for _, label in esc10_clips(data))
        run("export", "--pretrained", output, "--format=onnx", "--int8", "--output", edge, *labels)
    size = (edge / "audio.onnx").stat().st_size / 1e6
    print(f"  in 8 bits {size:.1f} MB, and {accuracy(edge, data):.3f}")


def languages(name: object, data: Path) -> None:
    """Print the accuracy with each language's labels: in the model's prompt, and in its own."""
    model, clips = open_clap.load(str(name)), esc10_clips(data)
    english = LABELS["English"].split("|")[1:]
    audio = [row for _, row in embed_files(model, [path for path, _ in clips], None, [])]
    print(name)
    for language, spelt in LABELS.items():
        (own, *labels), found = spelt.split("|"), []
        for prompt in ((), own):
            with inferring(model, gradients=False):
                texts = [*embed_labels(model, labels, prompt).values()]
            best = (max(range(len(texts)), key=lambda at: row @ texts[at]) for row in audio)
            found.append(fmean(english[at] == one[1] for at, one in zip(best, clips, strict=True)))
        print(f"  {language:<9} {found[0]:.3f} {found[1]:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--parts", nargs="+", default=["audio", "no-esc10", "text"])
    flags = parser.parse_args()
    for part in flags.parts:
        if part != "text":
            audio_student(flags.data, flags.output / part, with_esc10=part == "audio")
            continue
        given = "--train-data", flags.data / "captions/audiocaps.txt", "--teacher", TEACHER
        run("train", "--config=distill-text", *given, "--output", flags.output / part)
        for model in (TEACHER, flags.output / part):
            languages(model, flags.data)


if __name__ == "__main__":
    main()
