import argparse
import logging
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from open_clap import InputError
from open_clap.weights.tensor_file import read_tensor_file, write_safetensors


class Hyperparameters(dict):
    pass


class Call:
    """Unpickling this calls the function."""

    def __init__(self, function, argument):
        self.call = function, (argument,)

    def __reduce__(self):
        return self.call


NUMPY = {"score": np.float64(0.4), "sampler": {"indexes": np.arange(5)}}
OBJECTS = {"args": argparse.Namespace(lr=1), "more": Hyperparameters(a=1), Call: Path("run")}


@pytest.mark.parametrize(("zipped", "extras"), [(True, NUMPY | OBJECTS), (False, NUMPY)])
def test_tensors_are_read_from_among_a_trainers_objects(tmp_path, zipped, extras):
    content = {"model": {"weight": torch.arange(3)}, **extras}
    torch.save(content, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    assert read_tensor_file(tmp_path / "a.pt")["model"]["weight"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("function", [os.mkdir, os.makedirs])
def test_nothing_that_a_file_names_is_called(tmp_path, zipped, function):
    path, trace = tmp_path / "a.pt", tmp_path / "trace"
    torch.save({"x": Call(function, str(trace))}, path, _use_new_zipfile_serialization=zipped)
    with pytest.raises(InputError, match="only by running code"):
        read_tensor_file(path)
    assert not trace.exists()
    torch.load(path, weights_only=False)
    assert trace.exists()


def test_an_unknown_function_is_replaced_not_called(tmp_path):
    torch.save({"x": Call(logging.FileHandler, str(tmp_path / "trace"))}, tmp_path / "a.pt")
    assert read_tensor_file(tmp_path / "a.pt") == {"x": {}}
    assert not (tmp_path / "trace").exists()


@pytest.mark.parametrize("damage", ["empty", "cut", "page", "pointer"])
def test_a_failed_download_is_named(tmp_path, damage):
    path = tmp_path / "a.pt"
    torch.save({"weight": torch.zeros(999)}, path)
    contents = {
        "empty": b"",
        "cut": path.read_bytes()[:2000],
        "page": b"<!doctype html>",
        "pointer": b"version https://git-lfs.github.com/spec/v1\n",
    }
    path.write_bytes(contents[damage])
    with pytest.raises(InputError, match=r"cannot read the weights .*a\.pt"):
        read_tensor_file(path)


def test_tensors_that_share_memory_or_are_views_are_written_whole(tmp_path):
    tied, fused, large = torch.randn(3, 4, 6).unbind()
    tensors = {"tied": tied, "again": tied, "columns": fused[:, :2], "rows": large[1:3]}
    tensors |= {"turned": torch.randn(3, 5).T, "tail": torch.randn(9)[4:], "none": torch.zeros(0)}
    tensors["trained"] = torch.nn.Parameter(torch.randn(2))
    write_safetensors(tensors, path := tmp_path / "tensors.safetensors")
    torch.testing.assert_close(load_file(path), tensors, rtol=0, atol=0)
