"""What makes a step faster without changing its result: kernels, compiling and CUDA graphs."""
