"""Hash all that decides what a module computes: its tensors, its attributes and its code.

A user's code is hashed as it is loaded, with the functions, classes and constants that it names.
So an edit is noticed in a notebook too. A library's code is known by its version.
"""

import hashlib
import sys
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import cache, cached_property, partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

VERSIONED = ("av", "numpy", "soxr", "torch", "torchaudio", "transformers")
LIBRARIES = {*VERSIONED, *sys.stdlib_module_names, "open_clap", "peft", "tokenizers", "training"}
OWN_CODE = ("audio/*", "kernels/*", "towers/*", "model.py", "frame_head.py", "detection.py")
# These say how a module is run or where it came from, and not what it gives in evaluation mode.
IGNORED = {"training", "kernels", "row_width", "gradient_checkpointing", "name_or_path"}
IGNORED |= {"transformers_version", "dtype", "torch_dtype", "architectures"}
PARTS = ("_parameters", "_buffers", "_modules")
BOOKKEEPING = vars(nn.Module()).keys()
PLAIN = bool | int | float | complex | str | bytes | Enum | Path | range | torch.dtype | None
CONTAINERS = list | tuple | dict | set | frozenset
# A list that holds itself would never end.
MOST_VALUES = 10_000_000


def fingerprint_of(*values: Any) -> str:
    """Hash modules and plain values, together with the versions of the code that runs them."""
    digest = hashlib.sha1(code_versions().encode(), usedforsecurity=False)
    pending, seen, tensors = deque(values), dict[int, Any](), []
    for _ in range(MOST_VALUES):
        if not pending:
            break
        value = pending.popleft()
        if isinstance(value, Tensor):
            digest.update(f"{value.dtype}{[*value.shape]}".encode())
            tensors.append(value.detach())
        elif isinstance(value, PLAIN):
            digest.update(f"{value!a}\0".encode())
        elif isinstance(value, CONTAINERS) or id(value) not in seen:
            seen[id(value)] = value
            pending += (parts := _parts_of(value))
            digest.update(f"{len(parts)} parts\0".encode())
    # Hashing releases the interpreter's lock.
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        digest.update(b"".join(pool.map(_hash_tensor, tensors)))
    return digest.hexdigest()[:32]


def _hash_tensor(tensor: Tensor) -> bytes:
    content = tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data
    return hashlib.sha1(content, usedforsecurity=False).digest()


@cache
def code_versions() -> str:
    """Hash the libraries' versions, and our own code from the decoder to the towers."""
    digest, package = hashlib.sha256(), Path(__file__).parents[1]
    for name in VERSIONED:
        with suppress(PackageNotFoundError):
            digest.update(version(name).encode())
    for path in sorted(one for some in OWN_CODE for one in package.glob(some) if one.is_file()):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [part for pair in value.items() for part in pair]
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, list | tuple):
        return [*value]
    if isinstance(value, np.ndarray | np.generic):
        return [str(value.dtype), value.shape, value.tobytes()]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType | staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property | cached_property):
        return [value.fget if isinstance(value, property) else value.func]
    if isinstance(value, ModuleType):
        return [value.__name__, getattr(value, "__version__", None)]
    if isinstance(value, type | FunctionType):
        return [value.__qualname__, *(_code_of(value) if _is_users(value) else [value.__module__])]
    return [type(value), getattr(value, "__name__", None), _attributes_of(value)]


def _attributes_of(value: Any) -> dict[str, Any]:
    kind, own = type(value), getattr(value, "__dict__", {})
    if kind.__module__.startswith("transformers.") and hasattr(kind, "to_dict"):
        own = value.to_dict()
    elif not (isinstance(value, nn.Module) or is_dataclass(value) or _is_users(kind)):
        return {}

    is_a_librarys = not (_is_users(kind) or kind.__module__.startswith("open_clap."))

    def counts(name: str) -> bool:
        # The trainer puts compiled and graphed methods in the place of the class's own.
        is_stand_in = callable(getattr(kind, name, None)) and not _is_users(own[name])
        is_private = name.startswith("_") and (name in BOOKKEEPING or is_a_librarys)
        return not (is_stand_in or is_private or name in IGNORED)

    found = {name: own[name] for name in sorted(own) if counts(name)}
    if isinstance(value, nn.Module):
        hooks = [*value._forward_pre_hooks.values(), *value._forward_hooks.values()]
        found |= {name: own[name] for name in PARTS} | {"hooks": [*filter(_is_users, hooks)]}
    return found


def _code_of(thing: Any) -> Iterator[Any]:
    """Yield what a user's class or function is made of."""
    if isinstance(thing, type):
        yield thing.__bases__
        for name, member in vars(thing).items():
            if isinstance(member, FunctionType) or not name.startswith(("__", "_abc")):
                yield name, member
        return
    yield thing.__code__, thing.__defaults__, thing.__kwdefaults__
    for cell in thing.__closure__ or ():
        # A list or a dict there is most likely what a hook has collected.
        with suppress(ValueError):
            yield None if isinstance(cell.cell_contents, list | dict) else cell.cell_contents
    names = sorted({*_names_in(thing.__code__)})
    scopes = [thing.__globals__]
    for scope in scopes:
        for used in (scope[name] for name in names if name in scope):
            yield used
            is_users = isinstance(used, ModuleType) and not _is_library(used.__name__)
            if is_users and not any(vars(used) is one for one in scopes):
                scopes.append(vars(used))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def _is_users(thing: Any) -> bool:
    while isinstance(thing, partial):
        thing = thing.func
    return not _is_library(getattr(thing, "__module__", None) or "builtins")


def _is_library(module: str) -> bool:
    return module != "__main__" and module.partition(".")[0] in LIBRARIES
