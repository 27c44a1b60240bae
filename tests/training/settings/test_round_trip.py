"""Any settings that can be typed come back unchanged from the `config.yaml` of their run."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import get_args

from hypothesis import HealthCheck, example, given, reject, settings
from hypothesis import strategies as st

from open_clap import InputError
from open_clap.errors import choices_of, flag
from training.settings.config_file import config_text
from training.settings.flags import PRETRAINING, parse_settings
from training.settings.schema import NESTED, TYPES, is_switch, takes_several
from training.settings.sections import PRETRAINED, flatten

# These are opened as they are parsed.
NAMES = sorted(PRETRAINING - {*NESTED, *PRETRAINED, "fork_from", "amodel"})
LOOK_LIKE_YAML = ["null", "~", "no", "007", "1e3", "1:30", "a: b", "[a]", "#", "*a", " a ", "", "="]
TEXTS = st.sampled_from(LOOK_LIKE_YAML) | st.text(st.characters(codec="utf-8"), max_size=8)


def values_of(kind):
    if choices := choices_of(kind):
        return st.sampled_from(choices)
    kinds = (kind, *get_args(kind))
    if float in kinds:
        return st.floats(1e-12, 0.99)
    return st.integers(1, 10**6) if int in kinds else TEXTS


def flags_for(name):
    if is_switch(name):
        return st.sampled_from([[flag(name)], [flag(f"no_{name}")]])
    values = values_of(TYPES[name])
    values = values.map(lambda text: text + "{}") if name == "prompt" else values
    words = values.map(lambda value: f"{flag(name)}={value}")
    return st.lists(words, min_size=1, max_size=3 if takes_several(name) else 1)


def assert_survives(typed):
    with TemporaryDirectory() as folder:
        (path := Path(folder, "config.yaml")).write_text(
            config_text(flatten(typed), {}), encoding="utf-8"
        )
        assert parse_settings(["--config", str(path)]) == typed


@settings(derandomize=True, deadline=None, max_examples=40, suppress_health_check=[*HealthCheck])
@given(st.lists(st.sampled_from(NAMES).flatmap(flags_for), min_size=2, max_size=5))
def test_flags_survive_the_config_file(some):
    try:
        typed = parse_settings([word for words in some for word in words])
    except InputError:
        reject()
    assert_survives(typed)


@settings(derandomize=True, deadline=None, max_examples=10)
@given(st.lists(TEXTS, min_size=20, max_size=20))
@example([*LOOK_LIKE_YAML, "a\x85b", "a\u2028b", "a\r\nb", "\ufeff", "caf\udce9"])
def test_any_text_survives_the_config_file(texts):
    assert_survives(parse_settings([f"--datasetinfos={text}" for text in texts]))
