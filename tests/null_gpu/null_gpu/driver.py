"""The functions of null.cpp that Python calls."""

import ctypes
from contextlib import contextmanager
from ctypes import c_bool, c_int, c_long, c_void_p

# None of them waits for Python, so they keep the GIL.
_LIBRARY = ctypes.PyDLL(None)


def _function(name, result, *arguments):
    return ctypes.PYFUNCTYPE(result, *arguments)((f"null_gpu_{name}", _LIBRARY))


set_hooks = _function("set_hooks", None, c_void_p)
mute = _function("mute", c_bool, c_bool)
muted_launches = _function("muted_launches", c_long)
muted_stream = _function("muted_stream", c_void_p)
is_mapped = _function("is_mapped", c_bool, c_void_p)
queued = _function("queued", c_long, c_void_p)
count_launch = _function("count_launch", c_int, c_void_p)
capture_id = _function("capture_id", c_long, c_void_p)
submit = _function("submit", c_bool, c_void_p, c_long, c_void_p, c_long)
next_ticket = _function("next_ticket", c_long, c_void_p, c_long)


@contextmanager
def muting(on=True):
    """Within this block, what the thread launches is only counted. Yields whether it was before."""
    before = mute(on)
    try:
        yield before
    finally:
        mute(before)
