"""Fetch encoders and tokenizers from the Hugging Face Hub or a folder."""

from collections.abc import Iterator
from contextlib import contextmanager

from open_clap.errors import InputError

ALIASES = {"roberta": "roberta-base", "bert": "bert-base-uncased", "bart": "facebook/bart-base"}


@contextmanager
def fetching(what: str, name: str) -> Iterator[str]:
    """Yield the full name to load; a failure to load it becomes an `InputError`.

    transformers is kept quiet meanwhile: it would list, on every rank, the heads that an
    encoder has no use for.
    """
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield ALIASES.get(name, name)
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot load the {what} {name!r}: {reason}") from error
    finally:
        logging.set_verbosity(verbosity)
