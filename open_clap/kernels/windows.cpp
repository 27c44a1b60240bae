// Window attention for a CPU: one window and head at a time, all within the core's own cache.
//
// Scores are held as [key][query], so that softmax runs down the columns, a vector at a time.
// Built with Number (float or Bf16) and HEAD_DIM defined.
#include <omp.h>

#include "vectors.h"

constexpr int PADDED = (HEAD_DIM + 2 * LANES - 1) / (2 * LANES) * (2 * LANES);
// The lanes in which a token's channels are copied.
constexpr int PIECE = HEAD_DIM % LANES == 0 ? LANES : HEAD_DIM % 8 == 0 ? 8 : 4;
static_assert(HEAD_DIM % 4 == 0);

using ByToken = float[TOKENS][PADDED];
using ByChannel = float[HEAD_DIM][TOKENS];

// result[row] = the sum over k of a[row * ROW_STEP + k * K_STEP] * b[k], a tile of registers at once.
template <int ROW_STEP, int K_STEP, int DEPTH, int ROWS, int WIDTH>
void multiply(const float* a, const float (&b)[DEPTH][WIDTH], float (&result)[ROWS][WIDTH]) {
    constexpr int ACROSS = LANES == 16 && WIDTH % 64 == 0 ? 4 : 2;
    constexpr int DOWN = LANES == 16 && ACROSS == 2 && ROWS % 8 == 0 ? 8 : 4;
    for (int row = 0; row < ROWS; row += DOWN)
        for (int column = 0; column < WIDTH; column += ACROSS * LANES) {
            Floats sums[DOWN][ACROSS] = {};
#pragma GCC unroll 2
            for (int k = 0; k < DEPTH; k++)
                for (int i = 0; i < DOWN; i++)
                    for (int j = 0; j < ACROSS; j++)
                        sums[i][j] += a[(row + i) * ROW_STEP + k * K_STEP] * load(&b[k][column + j * LANES]);
            for (int i = 0; i < DOWN; i++)
                for (int j = 0; j < ACROSS; j++) at(&result[row + i][column + j * LANES]) = sums[i][j];
        }
}

void transpose(const ByToken& from, ByChannel& to) {
    for (int channel = 0; channel < HEAD_DIM; channel++)
        for (int token = 0; token < TOKENS; token++) to[channel][token] = from[token][channel];
}

// One head of one window, in a tensor whose tokens each have `step` numbers.
struct Place {
    const int64_t* members;
    int64_t first_token, offset, step;

    int64_t of(int token) const { return (first_token + members[token]) * step + offset; }
    Place in_part(int part) const { return {members, first_token, offset + part * step, 3 * step}; }

    void read(const Number* tensor, ByToken& to, float scale = 1) const {
        for (int token = 0; token < TOKENS; token++) {
            const Number* row = tensor + of(token);
            // The next head's numbers follow these.
            __builtin_prefetch(row + 2 * HEAD_DIM);
            for (int c = 0; c < HEAD_DIM; c += PIECE) store(&to[token][c], scale * load<PIECE>(row + c));
        }
    }

    void write(const ByToken& from, Number* tensor, float scale = 1) const {
        for (int token = 0; token < TOKENS; token++) {
            Number* row = tensor + of(token);
            for (int c = 0; c < HEAD_DIM; c += PIECE) store(row + c, scale * load<PIECE>(&from[token][c]));
        }
    }
};

const float SCALE = 1 / __builtin_sqrtf(HEAD_DIM);

struct alignas(64) Head {
    ByToken query, key, value, incoming, rows;
    ByChannel columns;
    Scores weights;

    // `bias` is [key][query].
    void attend(const Number* qkv, const float* bias, const int64_t* regions, Place place) {
        place.in_part(0).read(qkv, query, SCALE);
        place.in_part(1).read(qkv, key);
        place.in_part(2).read(qkv, value);
        transpose(query, columns);
        multiply<PADDED, 1>(*key, columns, weights);
        softmax(weights, bias, regions);
    }
};

// qkv: (batch, tokens, 3, heads, HEAD_DIM). bias: (heads, key, query). members and regions:
// (windows, TOKENS). result: (batch, tokens, heads, HEAD_DIM).
extern "C" void forward(
    const Number* qkv, const float* bias, const int64_t* members, const int64_t* regions,
    Number* result, int64_t batch, int64_t windows, int64_t heads, int64_t threads
) {
    Head one = {};
#pragma omp parallel for collapse(2) schedule(static) firstprivate(one) num_threads(threads)
    for (int64_t number = 0; number < batch * windows; number++)
        for (int64_t head = 0; head < heads; head++) {
            int64_t first = number % windows * TOKENS;
            Place place{members + first, number * TOKENS - first, head * HEAD_DIM, heads * HEAD_DIM};
            one.attend(qkv, bias + head * TOKENS * TOKENS, regions + first, place);
            multiply<1, TOKENS>(*one.weights, one.value, one.rows);
            place.write(one.rows, result);
        }
}

// Recomputes the weights. Each thread adds to its own part of of_bias (threads, heads, key, query).
extern "C" void backward(
    const Number* qkv, const float* bias, const int64_t* members, const int64_t* regions,
    const Number* of_result, Number* of_qkv, float* of_bias,
    int64_t batch, int64_t windows, int64_t heads, int64_t threads
) {
    Head one = {};
#pragma omp parallel for collapse(2) schedule(static) firstprivate(one) num_threads(threads)
    for (int64_t number = 0; number < batch * windows; number++)
        for (int64_t head = 0; head < heads; head++) {
            int64_t first = number % windows * TOKENS;
            Place place{members + first, number * TOKENS - first, head * HEAD_DIM, heads * HEAD_DIM};
            one.attend(qkv, bias + head * TOKENS * TOKENS, regions + first, place);

            place.read(of_result, one.incoming);
            multiply<TOKENS, 1>(*one.weights, one.incoming, one.rows);
            place.in_part(2).write(one.rows, of_qkv);

            alignas(64) Scores of_scores;
            transpose(one.incoming, one.columns);
            multiply<PADDED, 1>(*one.value, one.columns, of_scores);
            float* own_bias = of_bias + (omp_get_thread_num() * heads + head) * TOKENS * TOKENS;
            for (int q = 0; q < TOKENS; q += LANES) {
                Floats mean = {};
                for (int k = 0; k < TOKENS; k++) mean += at(&one.weights[k][q]) * at(&of_scores[k][q]);
                for (int k = 0; k < TOKENS; k++) {
                    at(&of_scores[k][q]) = at(&one.weights[k][q]) * (at(&of_scores[k][q]) - mean);
                    at(own_bias + k * TOKENS + q) += at(&of_scores[k][q]);
                }
            }
            multiply<1, TOKENS>(*of_scores, one.key, one.rows);
            place.in_part(0).write(one.rows, of_qkv, SCALE);
            multiply<TOKENS, 1>(*of_scores, one.query, one.rows);
            place.in_part(1).write(one.rows, of_qkv);
        }
}
