// Vectors of floats, in the notation that GCC and Clang turn into any processor's instructions, and
// the functions of them that the kernels share.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>

#ifdef __AVX512F__
constexpr int LANES = 16;
#else
constexpr int LANES = 8;
#endif

template <typename Lane, int N>
struct Lanes {
    typedef Lane Vector __attribute__((vector_size(sizeof(Lane) * N), aligned(sizeof(Lane)), may_alias));
};
template <typename Lane, int N = LANES>
using Vector = typename Lanes<Lane, N>::Vector;
using Floats = Vector<float>;

// The upper half of a float.
using Bf16 = uint16_t;

inline Floats& at(float* place) { return *reinterpret_cast<Floats*>(place); }

template <int N = LANES>
Vector<float, N> load(const float* from) {
    return *reinterpret_cast<const Vector<float, N>*>(from);
}

template <int N = LANES>
Vector<float, N> load(const Bf16* from) {
    auto halves = *reinterpret_cast<const Vector<Bf16, N>*>(from);
    return Vector<float, N>(__builtin_convertvector(halves, Vector<uint32_t, N>) << 16);
}

template <typename Values>
void store(float* to, Values values) {
    memcpy(to, &values, sizeof values);
}

// Rounds to the nearest, and ties to even. NaN stays NaN.
template <typename Values, int N = sizeof(Values) / sizeof(float)>
void store(Bf16* to, Values values) {
    auto bits = Vector<uint32_t, N>(values);
    auto rounded = values == values ? bits + 0x7FFF + (bits >> 16 & 1) : bits | 0x400000;
    *reinterpret_cast<Vector<Bf16, N>*>(to) = __builtin_convertvector(rounded >> 16, Vector<Bf16, N>);
}

inline Floats larger(Floats one, Floats other) { return one > other ? one : other; }

// For x <= 0, to 2e-7. Below -60 it gives 0, since subnormal numbers slow every later product.
inline Floats exponential(Floats x) {
    // Adding this leaves the nearest whole number in a float's lowest bits.
    constexpr float ROUNDER = 0x1.8p23f;
    Floats shifted = x * 1.44269504f + ROUNDER, twos = shifted - ROUNDER;
    Floats rest = x - twos * 0.693359375f + twos * 2.12194440e-4f;
    Floats series = rest * (1.f / 720) + 1.f / 120;
    for (float term : {1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) series = series * rest + term;
    return x < -60 ? 0 : series * Floats((Vector<uint32_t>(shifted) + 127) << 23);
}

struct Normal {
    Floats density, below;

    // The tail is formula 26.2.17 of Abramowitz and Stegun, which is right to 8e-8.
    explicit Normal(Floats x) {
        density = 0.39894228f * exponential(-0.5f * x * x);
        Floats t = 1 / (1 + 0.2316419f * larger(x, -x)), series = 1.330274429f * t;
        for (float term : {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f})
            series = (series + term) * t;
        below = x < 0 ? density * series : 1 - density * series;
    }
};

constexpr int TOKENS = 64;
constexpr float MASKED = -100;
using Scores = float[TOKENS][TOKENS];

// Adds a window's bias and mask to its scores, both [key][query], and takes the softmax over keys.
inline void softmax(Scores& weights, const float* bias, const int64_t* regions) {
    for (int first = 0; first < TOKENS; first += LANES) {
        Vector<int32_t> own;
        for (int lane = 0; lane < LANES; lane++) own[lane] = regions[first + lane];
        Floats top = Floats{} - __builtin_inff(), sum = {};
        for (int k = 0; k < TOKENS; k++) {
            Floats score = at(&weights[k][first]) + load(bias + k * TOKENS + first);
            score = own == int32_t(regions[k]) ? score : score + MASKED;
            top = larger(top, at(&weights[k][first]) = score);
        }
        for (auto& row : weights) sum += at(row + first) = exponential(at(row + first) - top);
        for (auto& row : weights) at(row + first) *= 1 / sum;
    }
}
