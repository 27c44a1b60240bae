"""The store gives back what was put in it or nothing, and a cache spares what a job holds."""

import gc
import os
import subprocess
import sys

import numpy as np
import pytest

from open_clap import InputError
from open_clap.io.cache import Cache
from open_clap.io.store import Store, key_of

VALUES = {key_of(b"%d" % n): np.random.RandomState(n).bytes(1 + 9 * n) for n in range(40)}


def filled(folder, values=VALUES):
    store = Store(Cache(folder), "f")
    for key, value in values.items():
        store.put(key, value)
    store.flush()


def read_back(folder):
    store = Store(Cache(folder), "f")
    return {key: value for key in VALUES if (value := store.get(key)) is not None}


def test_no_damage_gives_a_wrong_value_and_a_new_copy_mends_it(tmp_path):
    filled(tmp_path)
    (segment,) = tmp_path.glob("f-*")
    whole, lost = segment.read_bytes(), []
    for at in [*range(0, len(whole), 37), *range(len(whole) - 8, len(whole))]:
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 0xFF]) + whole[at + 1 :]):
            segment.write_bytes(damaged)
            found = read_back(tmp_path)
            assert found.items() <= VALUES.items()
            lost.append(len(VALUES) - len(found))
    assert min(lost) <= 1 and max(lost) == len(VALUES)
    segment.write_bytes(bytes(2000) + whole[2000:])
    filled(tmp_path)
    assert read_back(tmp_path) == VALUES


def test_processes_write_at_once(tmp_path):
    code = """import sys, pathlib
from open_clap.io.cache import Cache
from open_clap.io.store import Store, key_of
store = Store(Cache(pathlib.Path(sys.argv[1])), "f")
for n in range(int(sys.argv[2]), 300, 3):
    store.put(key_of(b"%d" % n), b"%d" % n)
    store.flush()"""
    jobs = [subprocess.Popen([sys.executable, "-c", code, tmp_path, str(n)]) for n in range(3)]
    assert [job.wait() for job in jobs] == [0, 0, 0]
    store = Store(Cache(tmp_path), "f")
    assert [int(store.get(key_of(b"%d" % n))) for n in range(300)] == [*range(300)]


def test_a_folder_that_cannot_be_written_costs_only_a_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    filled(tmp_path / "file" / "store")
    assert caplog.text.count("not kept for later") == 1


def test_pruning_takes_the_oldest_and_spares_what_is_held(tmp_path):
    holder = Cache(tmp_path)
    holder.hold("a")
    for age, name in enumerate(["d.arrow", "c.arrow", "b/audio", "a.arrow"]):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_bytes(bytes(100))
        os.utime(tmp_path / name.partition("/")[0], (1000 - age, 1000 - age))

    def left(limit):
        Cache(tmp_path).prune(limit)
        return "".join(sorted(path.name[0] for path in tmp_path.glob("[!.]*")))

    assert [left(400), left(250), left(0)] == ["abcd", "ad", "a"]
    del holder
    gc.collect()
    assert left(0) == ""


def test_a_store_keeps_to_its_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("OPEN_CLAP_CACHE_GB", "3e-5")
    for _ in range(10):
        filled(tmp_path)
    assert 20_000 < Cache(tmp_path).size() <= 30_000
    monkeypatch.setenv("OPEN_CLAP_CACHE_GB", "plenty")
    with pytest.raises(InputError, match="OPEN_CLAP_CACHE_GB must be a number"):
        filled(tmp_path)
