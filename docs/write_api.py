"""Print docs/api.md, from the signatures and docstrings of the Python interface."""

import ast
import inspect
import re
from pkgutil import resolve_name
from textwrap import dedent

SECTIONS = {
    "Loading and saving": "load save export_model interpolate model_config create_model load_probe",
    "The model": """CLAP CLAP.embed_audio CLAP.embed_windows CLAP.embed_text CLAP.similarities
        CLAP.classify CLAP.frame_scores CLAP.detect CLAP.truncate CLAP.encode_audio
        CLAP.encode_text CLAP.forward Probe.classify""",
    "Scores and distances": "clap_score fad kad",
    "Search": """SearchIndex SearchIndex.search SearchIndex.moments
        Library Library.search Library.search_many Library.mark""",
    "Training": "training.Trainer training.Trainer.fit training.evaluate_model",
    "Other libraries": """CLAP_Module integrations.mteb.MTEBEncoder
        integrations.sentence_transformers.as_sentence_transformer""",
    "Errors": "InputError AudioError",
}
HEAD = """# Python interface

<!-- Written by `make docs`, from the docstrings. -->

[Models](models.md#from-python) and [Python](python.md) show these in use.
"""


def api_reference():
    parts = [HEAD]
    for title, names in SECTIONS.items():
        full = (one if one.startswith("training.") else f"open_clap.{one}" for one in names.split())
        parts += [f"## {title}\n", *map(_entry, full)]
    return "\n".join(parts)


def _entry(name):
    thing = resolve_name(name)
    function = vars(thing).get("__init__") if inspect.isclass(thing) else thing
    texts = [inspect.getdoc(thing), function is not thing and function and function.__doc__]
    text = "\n\n".join(_markdown(inspect.cleandoc(one)) for one in texts if one)
    call = f"```python\n{thing.__name__}({_arguments(function, name)})\n```\n\n" if function else ""
    return f"### `{name}`\n\n{call}{text}\n"


def _arguments(function, name):
    """Spell the arguments as the source does, without their types or a method's first."""
    arguments = ast.parse(dedent(inspect.getsource(function))).body[0].args
    for node in ast.walk(arguments):
        node.annotation = None
    is_method = "." in function.__qualname__ or ".CLAP." in name
    arguments.args = arguments.args[is_method:]
    return ast.unparse(arguments)


def _markdown(docstring):
    """Turn the indented parts under `Args:` and the like into lists and paragraphs."""

    def section(found):
        body = dedent(found[2])
        if found[1] != "Returns":
            body = re.sub(r"^(\S[^:\n]*):", r"- `\1`:", body, flags=re.M).replace("\n    ", "\n  ")
        return f"{found[1].replace('Args', 'Arguments')}:\n\n{body}"

    return re.sub(
        r"^(Args|Returns|Raises):\n((?:(?: .*)?(?:\n|$))+)", section, docstring, flags=re.M
    )


if __name__ == "__main__":
    print(api_reference(), end="")
