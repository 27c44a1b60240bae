"""What every rank would otherwise do at its start, done once in the process that they fork from."""

import gc
import os
import weakref

import torch
from transformers import AutoModel, AutoTokenizer, ClapProcessor, RobertaModel  # noqa: F401

from training.reporting.meters import peak_flops
from training.reporting.page import template
from training.settings.flags import parse_settings

parse_settings(["--config=small"])
template("report.html")
peak_flops(torch.device("cpu"), torch.float32)
if "TRITON_LIBCUDA_PATH" in os.environ:
    # On the null GPU. This reads all of Triton's files.
    from triton.runtime.cache import triton_key

    triton_key()
# At its exit a rank would unregister, one by one, the operators that these imports defined.
for finalizer in list(weakref.finalize._registry):
    finalizer.atexit = False
# Otherwise a rank's first full collection copies every page that holds an object.
gc.freeze()
