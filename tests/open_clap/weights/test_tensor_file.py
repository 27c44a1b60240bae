import torch
from safetensors.torch import load_file

from open_clap.weights.tensor_file import write_safetensors


def test_tensors_that_share_memory_or_are_views_are_written_whole(tmp_path):
    tied, fused, large = torch.randn(3, 4, 6).unbind()
    tensors = {"tied": tied, "again": tied, "columns": fused[:, :2], "rows": large[1:3]}
    tensors |= {"turned": torch.randn(3, 5).T, "tail": torch.randn(9)[4:], "none": torch.zeros(0)}
    tensors["trained"] = torch.nn.Parameter(torch.randn(2))
    write_safetensors(tensors, path := tmp_path / "tensors.safetensors")
    torch.testing.assert_close(load_file(path), tensors, rtol=0, atol=0)
