"""What every rank would otherwise do at its start, done once in the process that they fork from."""

import gc
import os

from transformers import AutoModel, AutoTokenizer, ClapProcessor, RobertaModel  # noqa: F401

from training.reporting.page import template
from training.settings.flags import parse_settings

parse_settings(["--config=small"])
template("report.html")
if "TRITON_LIBCUDA_PATH" in os.environ:
    # On the null GPU. This reads all of Triton's files.
    from triton.runtime.cache import triton_key

    triton_key()
# Otherwise a rank's first full collection copies every page that holds an object.
gc.freeze()
