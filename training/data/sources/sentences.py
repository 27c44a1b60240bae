"""Convert a file of sentences, with any translations, into a clip table that has no audio."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from open_clap.config import fill_prompts
from open_clap.errors import AudioError
from training.data.source import Reading, Source, cell_text, tidy_texts
from training.data.sources.cache import IndexCache, Watch
from training.data.sources.formats.cells import PROBLEM, Row
from training.data.sources.formats.rows import TABLE_SUFFIXES, open_rows, table_suffix
from training.data.sources.formats.text import open_text
from training.data.table import ClipRow, ClipTable, Omitted, TableSource, build_table
from training.settings.data import ReadingConfig

TEXT = r"(?:caption|sentence|text)"
ORIGINAL = rf"(?:{TEXT}[ _-])?(?:en|eng|english)(?:[_-](?:us|gb))?|source|{TEXT}"
LANGUAGES = (
    "arabic|bengali|chinese|czech|danish|dutch|finnish|french|german|greek|hebrew|hindi|hungarian|"
    "indonesian|italian|japanese|korean|norwegian|persian|polish|portuguese|romanian|russian|"
    "spanish|swahili|swedish|thai|turkish|ukrainian|vietnamese"
)
CODE = r"(?!id$|no$)[a-z]{2}(?:[_-](?:[a-z]{2}|han[st]))?"
TRANSLATION = rf"(?:{TEXT}[ _-])?(?:{CODE}|{LANGUAGES})|translat.*|target|non[ _-]english"
AUDIO = r"audio.*|file.*|path|wav"
MOST_PHRASES, SENTENCES_FOR_A_PHRASE = 1500, 5


def index_sentences(
    path: Path, config: ReadingConfig, cache: IndexCache, unless_audio: bool
) -> ClipTable | None:
    """Read a `.txt` file or a table of translations; return None for any other source.

    A row's first caption is the one that a teacher reads, and the others are its translations.

    Args:
        unless_audio: leave a table that names audio to the usual reader.
    """
    suffix, columns = table_suffix(path.name), list[str]()
    if not path.is_file() or suffix not in (".txt", *TABLE_SUFFIXES):
        return None
    if suffix != ".txt":
        names = [*next(_rows(path, config), ("", {}))[1]]
        columns = _columns(names, config)
        if not columns or (unless_audio and any(re.fullmatch(AUDIO, name) for name in names)):
            return None

    def build(watch: Watch) -> ClipTable:
        watch(path)
        table = build_table(_entries(path, config, columns), merge=False)
        roles = {name: "translations" if at else "sentences" for at, name in enumerate(columns)}
        return replace(table, reading=Reading(roles))

    return cache.index(("sentences", path, config), build, least_kept=0)


def _columns(names: Sequence[str], config: ReadingConfig) -> list[str]:
    """List the column of the sentences and then those of their translations, if there are both."""
    given = [name.strip().lower() for name in config.caption_column]
    first = [name for name in names if (name in given if given else re.fullmatch(ORIGINAL, name))]
    others = [name for name in names if re.fullmatch(TRANSLATION, name) and name not in first[:1]]
    is_named = first and first[0] not in ("caption", "text")
    return [first[0], *others] if first and (others or is_named) and len(given) < 2 else []


def _rows(path: Path, config: ReadingConfig) -> Iterator[tuple[str, dict[str, Any]]]:
    def is_header(names: Sequence[str]) -> bool:
        return bool(_columns(names, config))

    with open_rows(path, is_header, config.columns, config.sheet) as (columns, rows, unit):
        for number, row in rows:
            # Hugging Face keeps all of a sentence's languages in one cell.
            cells = dict.fromkeys(columns) | {**row}
            inner = cells.pop("translation") if isinstance(row.get("translation"), dict) else None
            yield f"{unit} {number}", cells | (inner or {})


def _texts(
    path: Path, config: ReadingConfig, columns: Sequence[str]
) -> Iterator[tuple[str, list[str], Row]]:
    """Yield each row's place, its sentence with its translations, and its other cells."""
    if columns:
        for place, row in _rows(path, config):
            yield place, [cell_text(row.pop(name, None)) for name in columns], row
        return
    with open_text(path) as file:
        for number, line in enumerate(file, start=1):
            if line.strip():
                yield f"line {number}", line.rstrip().split("\t"), {}


def _entries(path: Path, config: ReadingConfig, columns: Sequence[str]) -> Iterator[tuple]:
    for number, (place, (first, *others), cells) in enumerate(_texts(path, config, columns)):
        try:
            if PROBLEM in cells or not any(map(str.isalpha, first)):
                raise AudioError(cells.get(PROBLEM, "has no sentence for the teacher to read"))
            # A column such as `sr` may hold a number, and no Serbian.
            texts, _ = tidy_texts([first, *(x for x in others if any(map(str.isalpha, x)))], [])
            yield ClipRow(str(number), str(path), 0, number, path.name, captions=texts, cells=cells)
        except AudioError as error:
            yield Omitted(f"{path}, {place}: {error}")


def label_phrases(sources: Sequence[Source], prompts: Sequence[str]) -> Source | None:
    """Make a source of the commonest words and pairs of words, if there are enough sentences.

    The teacher reads each in its prompt, and the student also reads it bare. So a label in any
    language needs no prompt, which would have to be in that language too.
    """
    counts = Counter[str]()
    for about in (about for source in sources for about in source.some_annotations()):
        words = re.findall(r"[^\W\d_]+", "".join(about.captions[:1]).lower())
        counts.update(word for word in words if len(word) > 2)
        # Shorter words are mostly articles and the like.
        counts.update(" ".join(two) for two in pairwise(words) if min(map(len, two)) > 3)
    most = min(MOST_PHRASES, sum(map(len, sources)) // SENTENCES_FOR_A_PHRASE)
    rows = [
        ClipRow(phrase, "phrases", 0, number, captions=[fill_prompts(prompts, phrase)[0], phrase])
        for number, (phrase, _) in enumerate(counts.most_common(most))
    ]
    return as_sentences("phrases", build_table(rows, merge=False)) if rows else None


def as_sentences(name: str, table: ClipTable, columns: Sequence[str] = ()) -> TableSource:
    source = TableSource(name, table, columns)
    source.has_translations = True
    return source
