"""What every rank would otherwise do at its start, done once in the process that they fork from."""

import gc

from transformers import AutoModel, AutoTokenizer, ClapProcessor, RobertaModel  # noqa: F401

from training.reporting.page import _template
from training.settings.flags import parse_settings

parse_settings(["--config=small"])
_template()
# Otherwise a rank's first full collection copies every page that holds an object.
gc.freeze()
