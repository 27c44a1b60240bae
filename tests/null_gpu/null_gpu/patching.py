"""Change a library from outside, without importing it any sooner than the program does."""

import sys
from functools import wraps
from importlib.util import find_spec


def after_import(name, change):
    """Call `change(module)` once the module of that name has been imported."""
    if name in sys.modules:
        change(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, change))


def around(owner, name):
    """Make a decorator that puts `function(original, ...)` in the place of `owner.name`."""
    original = getattr(owner, name)

    def replace(function):
        setattr(owner, name, wraps(original)(lambda *a, **k: function(original, *a, **k)))

    return replace


class _Watcher:
    def __init__(self, name, change):
        self._name, self._change, self._is_searching = name, change, False

    def find_spec(self, name, path, target=None):
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = find_spec(name)
        finally:
            self._is_searching = False
        if spec:
            around(spec.loader, "exec_module")(self._load)
        return spec

    def _load(self, execute, module):
        execute(module)
        self._change(module)
