"""`--remote-sync`: keep a copy of a run's folder in a bucket, and resume from it on an empty disk.

A bucket cannot rename, so a checkpoint or a model counts there only once it has its last file.
Only rank 0 uses this.
"""

import logging
import os
import re
import shutil
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

from open_clap.errors import InputError
from open_clap.io.atomic import new_file, new_folder, writing_to
from open_clap.io.cache import Stamp, stamp
from open_clap.io.connections import BLOCK_BYTES, RemoteError, opened_store
from open_clap.io.formats import parse_json
from open_clap.io.remote import wait_to_retry
from open_clap.io.urls import redacted
from open_clap.weights.checkpoint import STATE_FILE, DamagedCheckpointError, read_state
from open_clap.weights.folder import CONFIG_FILE
from training.checkpoint.folder import WRITTEN_BY_A_RUN, RunFolder
from training.checkpoint.identity import Identity
from training.checkpoint.retention import Retention
from training.settings.config_file import RUN_FILE

log = logging.getLogger(__name__)

SECONDS_BETWEEN = 60
CHECKPOINT, MODEL = r"checkpoints/step_\d{9}", "model"
# The folders that are of use only whole, and the files that lie loose.
WHOLE = rf"({CHECKPOINT}|model|model-ema)/"
LOOSE = rf"(?!{WHOLE}|checkpoints/|frozen-outputs/|wandb/|\.)(?!.*/\.)."

Files = dict[str, Stamp]
"""By their paths within the run's folder."""


class _HurriedError(Exception):
    """The run has ended, and its newest checkpoint is to go first."""


class RemoteCopy:
    def __init__(self, url: str, folder: RunFolder, timeout: float) -> None:
        """List what the bucket has."""
        self._url, self._folder, self._timeout = url.rstrip("/"), folder, timeout
        with self._store("read") as (store, root):
            found = store.find(f"{root}/", detail=True)
        self._sizes = {name[len(root) + 1 :]: about["size"] for name, about in found.items()}
        self._sent: Files = {}
        self._states: dict[Path, Any] = {}
        """Of the bucket's whole checkpoints, by where each would lie here."""
        self._retention: Retention | None = None
        self._woken, self._hurried = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._keep_up, daemon=True)

    def earlier_run(self, local: Identity | None) -> Identity | None:
        """Return the run to continue, from this disk or else from the bucket."""
        advice = "choose another --remote-sync"
        if RUN_FILE not in self._sizes:
            tops = {name.partition("/")[0] for name in self._sizes}
            if clash := [top for top in tops for one in WRITTEN_BY_A_RUN if fnmatch(top, one)]:
                raise InputError(f"{self} holds no run, and has a {clash[0]} of its own: {advice}")
            return local
        with TemporaryDirectory() as scratch:
            self._get(RUN_FILE, path := Path(scratch, RUN_FILE))
            try:
                remote = Identity.read(path)
            except InputError as error:
                raise InputError(f"{self}/{RUN_FILE} is no record that can be read") from error
        if not self._whole_there():
            return local
        if local and local.run_id != remote.run_id:
            raise InputError(f"{self} holds another run than {self._folder.path}: {advice}")
        return local or remote

    def is_ahead(self) -> bool:
        """Whether the bucket has got further than the folder, as when the disk is new."""
        here = self._folder.latest_weights()
        there = [name for name in self._whole_there() if name != "model-ema"]
        return max(there, default="") > (self._name_of(here) if here else "")

    def restore(self) -> None:
        """Fetch the logs, the newest sound checkpoint and any model. Call it under the lock."""
        log.info("Fetching the run from %s", self)
        for name in sorted(self._sizes, key=RUN_FILE.__ne__):
            if re.match(LOOSE, name):
                with writing_to((path := self._folder.path / name).parent), new_file(path) as new:
                    self._get(name, new)
        whole = self._whole_there()
        saved = [name for name in whole if re.match(CHECKPOINT, name)]
        if not any(map(self._restore_folder, reversed(saved))) and MODEL not in whole:
            raise InputError(f"no checkpoint in {self} can be read; move them away to start afresh")
        for name in ("model-ema", MODEL) if MODEL in whole else ():
            if name in whole:
                self._restore_folder(name)

    def start(self, retention: Retention | None) -> None:
        """Copy what there is, so that a bucket which cannot be written is refused, and go on."""
        self._retention, whole = retention, self._whole_there()
        for name in (name for name in whole if retention and re.match(CHECKPOINT, name)):
            with self._store("read") as (store, root), suppress(ValueError):
                state = parse_json(store.cat_file(f"{root}/{name}/{STATE_FILE}"))
                self._states[self._folder.path / name] = state
        # The run must be able to go back to its best.
        for path in retention.choose(self._states)[0] if retention else ():
            self._restore_folder(self._name_of(path))
        for name, files in self._files_here().items():
            if name in self._whole_there() or name.startswith("base-"):
                same = all(self._sizes.get(file) == one.size for file, one in files.items())
                self._sent |= files if same else {}
        self._send({RUN_FILE: self._files_here()[RUN_FILE]})
        self._thread.start()
        self.wake()

    def wake(self, *_: object) -> None:
        self._woken.set()

    def finish(self) -> None:
        """Copy all that is left, or raise an `InputError`."""
        if not self._thread.is_alive():
            return
        self._hurried.set()
        self._woken.set()
        self._thread.join()
        self._hurried.clear()
        log.info("Copying the run to %s", self)
        failures = 0
        while True:
            try:
                return self._send(self._files_here())
            except InputError as error:
                if not wait_to_retry(error.__cause__ or error, failures := failures + 1):
                    advice = f"{self._folder.path} is whole, and the same command copies it"
                    raise InputError(f"{error}. {advice}") from error

    def finish_after_error(self) -> None:
        """Copy what a run saved on its way out, and leave its own error to be reported."""
        try:
            self.finish()
        except InputError as error:
            log.warning("%s", error)

    def __str__(self) -> str:
        return redacted(self._url)

    def _keep_up(self) -> None:
        while not self._hurried.is_set():
            self._woken.wait(SECONDS_BETWEEN)
            self._woken.clear()
            try:
                self._send(self._files_here())
            except _HurriedError:
                return
            except InputError as error:
                log.warning("%s; that is tried again within a minute", error)

    def _send(self, groups: dict[str, Files]) -> None:
        """Copy what has changed, and then delete the checkpoints that are not to be kept."""
        for name, files in groups.items():
            if changed := [file for file, now in files.items() if self._sent.get(file) != now]:
                # The run may have just deleted it.
                with suppress(FileNotFoundError):
                    self._send_group(name, changed)
                    self._sent |= files
        states = dict(sorted(self._states.items()))
        for path in states.keys() - self._retention.choose(states)[1] if self._retention else ():
            with self._store("write to") as (store, root), suppress(FileNotFoundError):
                name = f"{root}/{self._name_of(path)}"
                store.rm_file(f"{name}/{STATE_FILE}")
                store.rm(name, recursive=True)
            del self._states[path]

    def _send_group(self, name: str, changed: list[str]) -> None:
        last, folder = _last_file(name), self._folder.path
        if last:
            changed = [*(file for file in changed if file != last), last]
        with ExitStack() as stack:
            # Once they are open, deleting them does no harm.
            files = {file: stack.enter_context((folder / file).open("rb")) for file in changed}
            if last and len(changed) > 1 and last in self._sizes:
                self._states.pop(folder / name, None)
                with self._store("write to") as (store, root), suppress(FileNotFoundError):
                    store.rm_file(f"{root}/{last}")
            for file, content in files.items():
                self._put(content, file)
            if last and re.match(CHECKPOINT, name):
                files[last].seek(0)
                self._states[folder / name] = parse_json(files[last].read())

    def _put(self, content: IO[bytes], name: str) -> None:
        """Write a file, which appears whole or not at all."""
        with self._store("write to") as (store, root):
            with store.open(f"{root}/{name}", "wb", autocommit=False) as file:
                while not self._hurried.is_set() and (block := content.read(BLOCK_BYTES)):
                    file.write(block)
            (file.discard if (is_hurried := self._hurried.is_set()) else file.commit)()
        if is_hurried:
            raise _HurriedError
        self._sizes[name] = content.tell()

    def _get(self, name: str, path: Path) -> None:
        with path.open("wb") as copy, self._store("read") as (store, root):
            file = store.open(f"{root}/{name}", block_size=8 * BLOCK_BYTES)
            with file:
                shutil.copyfileobj(file, copy, 8 * BLOCK_BYTES)

    def _restore_folder(self, name: str) -> bool:
        """Fetch a checkpoint or a model, and return whether it is sound."""
        if (path := self._folder.path / name).exists():
            return True
        try:
            with new_folder(path) as partial:
                for file in self._sizes:
                    if file.startswith(f"{name}/") and ".." not in file.split("/"):
                        (copy := partial / file[len(name) + 1 :]).parent.mkdir(exist_ok=True)
                        self._get(file, copy)
                if re.match(CHECKPOINT, name):
                    read_state(partial, verify=True)
        except DamagedCheckpointError:
            log.warning("%s/%s is damaged, and is passed over", self, name)
            self._sizes[f"{name}/{STATE_FILE}"] = -1
            self._states.pop(path, None)
            return False
        return True

    def _whole_there(self) -> list[str]:
        """List the bucket's checkpoints, oldest first, and then its models."""
        folders = {found[1] for name in self._sizes if (found := re.match(WHOLE, name))}
        whole = {name for name in folders if self._sizes.get(_last_file(name), -1) >= 0}
        # A run is finished only once it has `model`.
        return sorted(whole if MODEL in whole else whole - {"model-ema"})

    def _files_here(self) -> dict[str, Files]:
        """List the folder's files, in the groups and the order in which they are to be sent."""
        groups: dict[str, Files] = defaultdict(dict)
        for parent, _, names in os.walk(self._folder.path):
            for path in (Path(parent, name) for name in names):
                whole = re.match(WHOLE, name := self._name_of(path))
                if (whole or re.match(LOOSE, name)) and (found := stamp(path)):
                    groups[whole[1] if whole else name][name] = found
        # The logs go before a checkpoint, so that they have all of its steps.
        loose = sorted((name for name in groups if not _last_file(name)), key=RUN_FILE.__ne__)
        saved = sorted((name for name in groups if re.match(CHECKPOINT, name)), reverse=True)
        models = [name for name in ("model-ema", MODEL) if name in groups]
        return {name: groups[name] for name in (*loose, *saved[:1], *models, *saved[1:])}

    def _name_of(self, path: Path) -> str:
        return path.relative_to(self._folder.path).as_posix()

    @contextmanager
    def _store(self, verb: str) -> Iterator[tuple[Any, str]]:
        try:
            with opened_store(self._url, self._timeout) as store:
                yield store, store._strip_protocol(self._url)
        except RemoteError as error:
            raise InputError(f"cannot {verb} {self}: {error}") from error


def _last_file(name: str) -> str:
    """Name the file that makes a folder whole; empty for what is no such folder."""
    if not re.fullmatch(WHOLE, f"{name}/"):
        return ""
    return f"{name}/{STATE_FILE if re.match(CHECKPOINT, name) else CONFIG_FILE}"
