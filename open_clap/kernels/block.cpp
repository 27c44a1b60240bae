// A whole Swin block for a CPU, in float32 and with no gradient: a window at a time, which so stays
// in the core's own cache from the first norm to the last sum.
//
// A window is held as [channel][token]. Every step then works on whole vectors of tokens, and the
// weights are read as PyTorch keeps them. Built with HEAD_DIM defined.
#include <omp.h>

#include "vectors.h"

using Row = float[TOKENS];
constexpr int ACROSS = LANES == 16 ? 4 : 2;
static_assert(HEAD_DIM % 2 == 0);

struct Layer {
    const float *weight, *bias;
};

// Gives `finish` a row, a first token, and the sum over k of a[row * row_step + k * K_STEP] * b[k],
// for an even number of rows. DOWN of them fill the registers.
template <int K_STEP, int DOWN = 6, typename Finish>
void multiply(const float* a, int64_t row_step, int64_t rows, const Row* b, int64_t depth, Finish finish, int64_t row = 0) {
    for (; row + DOWN <= rows; row += DOWN)
        for (int first = 0; first < TOKENS; first += ACROSS * LANES) {
            const float* some = a + row * row_step;
            Floats sums[DOWN][ACROSS] = {};
#pragma GCC unroll 2
            for (int64_t k = 0; k < depth; k++) {
                // The next rows of weights, which are not in this core's cache.
                __builtin_prefetch(some + DOWN * (row_step + k));
                for (int i = 0; i < DOWN; i++)
                    for (int j = 0; j < ACROSS; j++)
                        sums[i][j] += some[i * row_step + k * K_STEP] * load(&b[k][first + j * LANES]);
            }
#pragma GCC unroll 6
            for (int i = 0; i < DOWN; i++)
#pragma GCC unroll 4
                for (int j = 0; j < ACROSS; j++) finish(row + i, first + j * LANES, sums[i][j]);
        }
    if constexpr (DOWN > 2) multiply<K_STEP, 2>(a, row_step, rows, b, depth, finish, row);
}

template <bool ADDS>
void linear(Layer layer, const Row* from, int64_t inputs, Row* to, int64_t outputs) {
    multiply<1>(layer.weight, inputs, outputs, from, inputs, [=](int64_t row, int first, Floats sum) {
        sum += layer.bias[row];
        at(&to[row][first]) = ADDS ? at(&to[row][first]) + sum : sum;
    });
}

void normalise(Layer layer, float epsilon, const Row* from, Row* to, int64_t width) {
    for (int first = 0; first < TOKENS; first += LANES) {
        Floats mean = {}, squares = {}, scale;
        for (int64_t c = 0; c < width; c++) mean += load(&from[c][first]);
        mean /= float(width);
        for (int64_t c = 0; c < width; c++)
            squares += (load(&from[c][first]) - mean) * (load(&from[c][first]) - mean);
        for (int lane = 0; lane < LANES; lane++) scale[lane] = 1 / __builtin_sqrtf(squares[lane] / width + epsilon);
        for (int64_t c = 0; c < width; c++)
            at(&to[c][first]) = (load(&from[c][first]) - mean) * scale * layer.weight[c] + layer.bias[c];
    }
}

// One head. `bias` is [key][query].
void attend(const Row* query, const Row* key, const Row* value, const float* bias, const int64_t* regions, Row* to) {
    alignas(64) Scores weights;
    multiply<TOKENS>(*key, 1, TOKENS, query, HEAD_DIM, [&](int64_t row, int first, Floats sum) {
        at(&weights[row][first]) = sum * (1 / __builtin_sqrtf(HEAD_DIM));
    });
    softmax(weights, bias, regions);
    multiply<1>(*value, TOKENS, HEAD_DIM, weights, TOKENS, [=](int64_t row, int first, Floats sum) {
        at(&to[row][first]) = sum;
    });
}

// x and result: (batch, tokens, width). layers: six, in the order of their use. epsilons: of the two
// norms. bias: (heads, key, query). members and regions: (windows, TOKENS). scratch: (threads,
// 6 * width, TOKENS).
extern "C" void forward(
    const float* x, const Layer* layers, const float* epsilons, const float* bias, const int64_t* members,
    const int64_t* regions, Row* scratch, float* result,
    int64_t batch, int64_t windows, int64_t width, int64_t threads
) {
    // A core that is also decoding audio takes fewer windows.
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t number = 0; number < batch * windows; number++) {
        Row *stream = scratch + omp_get_thread_num() * 6 * width, *narrow = stream + width, *wide = narrow + width;
        int64_t first = number % windows * TOKENS, clip = number * TOKENS - first;
        for (int token = 0; token < TOKENS; token++)
            for (int64_t c = 0; c < width; c++) stream[c][token] = x[(clip + members[first + token]) * width + c];

        normalise(layers[0], epsilons[0], stream, narrow, width);
        linear<false>(layers[1], narrow, width, wide, 3 * width);
        for (int64_t c = 0; c < width; c += HEAD_DIM)
            attend(wide + c, wide + width + c, wide + 2 * width + c, bias + c / HEAD_DIM * TOKENS * TOKENS, regions + first, narrow + c);
        linear<true>(layers[2], narrow, width, stream, width);

        normalise(layers[3], epsilons[1], stream, narrow, width);
        linear<false>(layers[4], narrow, width, wide, 4 * width);
        for (float* some = *wide; some < wide[4 * width]; some += LANES) at(some) *= Normal(at(some)).below;
        linear<true>(layers[5], wide, 4 * width, stream, width);

        for (int token = 0; token < TOKENS; token++)
            for (int64_t c = 0; c < width; c++) result[(clip + members[first + token]) * width + c] = stream[c][token];
    }
}
