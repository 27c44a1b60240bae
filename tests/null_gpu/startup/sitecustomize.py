"""Python runs this as it starts, under `run --compute` and `run --traffic`."""

import os
from importlib import import_module

from null_gpu.patching import after_import

after_import("torch", lambda _: import_module(f"null_gpu.{os.environ['NULL_GPU_MODE']}").install())
