"""Run the Triton kernels on each case in a file, and write their results over it.

Triton reads TRITON_INTERPRET when it is imported, so this takes a process of its own.
"""

import sys

import torch
from triton.runtime import interpreter

from open_clap.kernels.windows_triton import backward, forward
from tests.null_gpu.null_gpu.bfloat16 import mend_bfloat16

if __name__ == "__main__":
    mend_bfloat16(interpreter)
    cases = torch.load(sys.argv[1])
    torch.save([(forward(*case[:-1]), *backward(*case)) for case in cases], sys.argv[1])
