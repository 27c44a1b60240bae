#!/usr/bin/env bash
# Build Horovod against the installed torch, and install it beside it. Run it again after
# upgrading torch. Needs g++ 12 or later, cmake and make, and takes a few minutes.
#
#   slurm/build_horovod.sh          Gloo, on the CPU
#   slurm/build_horovod.sh nccl     NCCL, for GPUs: needs nvcc and NCCL's headers. UNTESTED.
#
# PYTHON names the interpreter of the environment; by default `python`.
set -euo pipefail

python=$(command -v "${PYTHON:-python}")
python=$(realpath --no-symlinks "$python")
version=0.28.1
collectives=${1:-gloo}
if [[ $collectives != gloo && $collectives != nccl ]]; then
    echo "error: the argument must be gloo or nccl, got $collectives" >&2
    exit 2
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"$python" -m pip install wheel packaging cffi cloudpickle psutil pyyaml
# The build must see this environment's torch.
"$python" -m pip download --no-deps --no-build-isolation "horovod==$version"
tar --extract --strip-components=1 --file "horovod-$version.tar.gz"

# Horovod's last release asks for C++14, and torch's headers need C++20.
sed -i 's/CMAKE_CXX_STANDARD 14/CMAKE_CXX_STANDARD 20/' CMakeLists.txt horovod/torch/CMakeLists.txt
# Its own code only hands buffers on, so a quicker build costs no speed that matters.
sed -i '/^project(horovod/a set(CMAKE_CXX_FLAGS_RELWITHDEBINFO "-O1 -DNDEBUG")' CMakeLists.txt
# A rank that waits would spin, and take a core from the thread that it waits for.
sed -i 's/std::this_thread::yield()/std::this_thread::sleep_for(std::chrono::microseconds(100))/' \
    horovod/torch/mpi_ops_v2.cc
if [[ $collectives == nccl ]]; then
    export HOROVOD_GPU_OPERATIONS=NCCL
else
    # Or a CUDA build of torch would make it look for a CUDA toolkit.
    sed -i 's/^string(TOUPPER "${Pytorch_CUDA}".*/set(Pytorch_CUDA FALSE)/' cmake/Modules/FindPytorch.cmake
    # Compiled in a few large units, its files parse their headers once.
    sed -i '/^project(horovod/a set(CMAKE_UNITY_BUILD ON)\nset(CMAKE_UNITY_BUILD_BATCH_SIZE 16)' CMakeLists.txt
    echo 'set_source_files_properties(allreduce.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)' \
        >>third_party/gloo/gloo/CMakeLists.txt
fi

export HOROVOD_WITH_PYTORCH=1 HOROVOD_WITH_GLOO=1
export HOROVOD_WITHOUT_MPI=1 HOROVOD_WITHOUT_TENSORFLOW=1 HOROVOD_WITHOUT_MXNET=1
MAKEFLAGS="-j$(nproc)" "$python" -m pip install --no-deps --no-build-isolation --force-reinstall .

cd /
"$python" -c 'import horovod.torch as hvd; assert hvd.gloo_built()'
