// The short causal convolution with SiLU, and its gradients.
//
// A thread takes a few channels through a strip of tokens, with the latest `TAPS` of them in
// registers. A filter with fewer taps gets zeros for its oldest.
#include "common.cuh"

constexpr int N = 16 / TAPS;
// Tokens in a strip, and those whose loads are in flight together.
constexpr int STRIP = 64, BATCH = 4;

struct Problem {
    const T *input, *weight;
    const int* positions;
    u64 tokens;
    int sequence, channels, taps;
    // Every row is a whole number of aligned runs.
    bool whole;
};

struct Strip {
    const Problem& problem;
    int channel;
    u64 index, first, end;
    // Both by the distance back from the latest token.
    Floats<N> weights[TAPS], window[TAPS] = {};
    // The latest token's index in its sequence, and how far back its document goes.
    int at, reach;

    DEVICE explicit Strip(const Problem& problem) : problem(problem) {
        const u32 runs = (problem.channels - 1) / N + 1;
        channel = thread_in_grid() % runs * N, index = thread_in_grid() / runs;
        first = index * STRIP, end = min(first + STRIP, problem.tokens);
    }

    DEVICE bool has(int i, int distance) const {
        return channel + i < problem.channels && distance < problem.taps;
    }
    DEVICE u64 weight_place(int i, int distance) const {
        return (u64)(channel + i + 1) * problem.taps - 1 - distance;
    }

    DEVICE Run<N> run(u64 token) const {
        const int count = token < problem.tokens ? problem.channels - channel : 0;
        return {token * problem.channels + channel, count, problem.whole};
    }

    DEVICE int position(u64 token) const {
        return problem.positions && token < problem.tokens ? problem.positions[token] : TAPS;
    }

    // Loads the weights, and the tokens before the strip.
    DEVICE void start() {
        UNROLL for (int distance = 0; distance < TAPS; ++distance) {
            UNROLL for (int i = 0; i < N; ++i) {
                const u64 place = weight_place(i, distance);
                weights[distance][i] = has(i, distance) ? load_one(problem.weight, place) : 0.0f;
            }
            if (distance < TAPS - 1 && distance < first) {
                window[distance] = run(first - 1 - distance).load(problem.input).unpack();
            }
        }
        at = (int)(first % problem.sequence) - 1;
    }

    // Takes in the next token, and gives its sums.
    DEVICE Floats<N> advance(const Packed<T, N>& values, int position) {
        at = at + 1 == problem.sequence ? 0 : at + 1;
        reach = min(min(at, max(position, 0)), problem.taps - 1);
        UNROLL for (int distance = TAPS - 1; distance > 0; --distance) {
            window[distance] = window[distance - 1];
        }
        window[0] = values.unpack();
        Floats<N> sums = {};
        UNROLL for (int distance = 0; distance < TAPS; ++distance) {
            if (distance > reach) continue;
            UNROLL for (int i = 0; i < N; ++i) {
                sums[i] = fmaf(weights[distance][i], window[distance][i], sums[i]);
            }
        }
        return sums;
    }
};

KERNEL(THREADS) convolution(Problem problem, T* out) {
    follow_previous_kernel();
    Strip strip(problem);
    if (strip.first >= problem.tokens) return;
    strip.start();
    DO_NOT_UNROLL for (u64 token = strip.first; token < strip.end; token += BATCH) {
        Packed<T, N> values[BATCH];
        int positions[BATCH];
        UNROLL for (int b = 0; b < BATCH; ++b) {
            values[b] = strip.run(token + b).load(problem.input);
            positions[b] = strip.position(token + b);
        }
        UNROLL for (int b = 0; b < BATCH; ++b) {
            const Floats<N> sums = strip.advance(values[b], positions[b]);
            const auto silu = [&](int i) { return sums[i] * sigmoid<T>(sums[i]); };
            strip.run(token + b).store(out, generate<T, N>(silu));
        }
    }
}

// `partials` gets each strip's share of the weight's gradient.
KERNEL(THREADS) convolution_backward(Problem problem, const T* gradient, T* out, float* partials) {
    follow_previous_kernel();
    Strip strip(problem);
    if (strip.first >= problem.tokens) return;
    strip.start();
    Floats<N> of_weights[TAPS] = {}, of_window[TAPS] = {};
    // A token's gradient is complete once it leaves the window.
    DO_NOT_UNROLL for (u64 token = strip.first; token < strip.end + TAPS - 1; token += BATCH) {
        Packed<T, N> values[BATCH], gradients[BATCH];
        int positions[BATCH];
        UNROLL for (int b = 0; b < BATCH; ++b) {
            values[b] = strip.run(token + b).load(problem.input);
            gradients[b] = strip.run(token + b).load(gradient);
            positions[b] = strip.position(token + b);
        }
        UNROLL for (int b = 0; b < BATCH; ++b) {
            Floats<N> slopes = strip.advance(values[b], positions[b]);
            UNROLL for (int i = 0; i < N; ++i) {
                slopes[i] = gradients[b][i] * silu_slope(slopes[i], sigmoid<T>(slopes[i]));
            }
            UNROLL for (int distance = TAPS - 1; distance >= 0; --distance) {
                Floats<N>& of_token = of_window[distance];
                of_token = distance > 0 ? of_window[max(distance - 1, 0)] : Floats<N>{};
                if (distance > strip.reach) continue;
                UNROLL for (int i = 0; i < N; ++i) {
                    of_token[i] = fmaf(slopes[i], strip.weights[distance][i], of_token[i]);
                    float& sum = of_weights[distance][i];
                    if (token < strip.end) sum = fmaf(slopes[i], strip.window[distance][i], sum);
                }
            }
            const u64 leaving = token + b - (TAPS - 1);
            if (leaving >= strip.first && leaving < strip.end) {
                strip.run(leaving).store(out, pack<T>(of_window[TAPS - 1]));
            }
        }
    }
    partials += strip.index * problem.channels * problem.taps;
    UNROLL for (int i = 0; i < N; ++i) {
        UNROLL for (int back = 0; back < TAPS; ++back) {
            if (strip.has(i, back)) partials[strip.weight_place(i, back)] = of_weights[back][i];
        }
    }
}
