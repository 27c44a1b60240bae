// A linear layer's bias and the exact GELU after it, in one pass over the activations.
// Built with Number (float or Bf16) defined. Widths are multiples of 16.
#include <omp.h>

#include "vectors.h"

// x and result: (rows, width). bias: (width,).
extern "C" void forward(
    const Number* x, const float* bias, Number* result, int64_t rows, int64_t width, int64_t threads
) {
#pragma omp parallel for schedule(static) num_threads(threads)
    for (int64_t row = 0; row < rows; row++)
#pragma GCC unroll 2
        for (int64_t column = 0; column < width; column += LANES) {
            Floats sum = load(x + row * width + column) + load(bias + column);
            store(result + row * width + column, sum * Normal(sum).below);
        }
}

// Each thread adds to its own row of of_bias (threads, width).
extern "C" void backward(
    const Number* x, const float* bias, const Number* of_result, Number* of_x, float* of_bias,
    int64_t rows, int64_t width, int64_t threads
) {
#pragma omp parallel for schedule(static) num_threads(threads)
    for (int64_t row = 0; row < rows; row++) {
        float* own_bias = of_bias + omp_get_thread_num() * width;
#pragma GCC unroll 2
        for (int64_t column = 0; column < width; column += LANES) {
            int64_t place = row * width + column;
            Floats sum = load(x + place) + load(bias + column);
            Normal normal(sum);
            Floats gradient = load(of_result + place) * (normal.below + sum * normal.density);
            store(of_x + place, gradient);
            at(own_bias + column) += gradient;
        }
    }
}
