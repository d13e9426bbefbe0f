// SwiGLU, or with `GEGLU` GeGLU, and its gradient. `len` is `rows * width`.
#include "common.cuh"

constexpr int N = WHOLE ? VECTOR<T> : 1, RUNS = 2;

// Where one of a thread's runs lies in `[rows, width]`, and its gate and up in `[rows, 2 * width]`.
struct Place {
    Run<N> flat, gate, up;

    DEVICE static Place of(int run, u64 len, u64 width) {
        const u64 index = (block_from_last() * RUNS + run) * THREADS + threadIdx.x;
        const Run<N> flat = {index * N, index * N < len ? N : 0, true};
        const u64 gate = flat.first + index / (width / N) * width;
        return {flat, flat.at(gate), flat.at(gate + width)};
    }
};

KERNEL(THREADS) swiglu(const T* input, T* out, u64 len, u64 width, float* amax_out) {
    follow_previous_kernel();
    Place places[RUNS];
    Packed<T, N> gates[RUNS], ups[RUNS];
    UNROLL for (int r = 0; r < RUNS; ++r) places[r] = Place::of(r, len, width);
    UNROLL for (int r = 0; r < RUNS; ++r) {
        gates[r] = places[r].gate.load(input);
        ups[r] = places[r].up.load(input);
    }
    Amax<T> amax;
    UNROLL for (int r = 0; r < RUNS; ++r) {
        places[r].flat.store(out, generate<T, N>([&](int i) {
            return amax.note(gated<T, GEGLU>(gates[r][i], ups[r][i]));
        }));
    }
    amax.publish(amax_out);
}

KERNEL(THREADS, 4) swiglu_backward(const T* input, const T* gradient, T* out, u64 len, u64 width,
                                   float* amax_out) {
    follow_previous_kernel();
    Place places[RUNS];
    Packed<T, N> gates[RUNS], ups[RUNS], gradients[RUNS];
    UNROLL for (int r = 0; r < RUNS; ++r) places[r] = Place::of(r, len, width);
    UNROLL for (int r = 0; r < RUNS; ++r) {
        gates[r] = places[r].gate.load(input);
        ups[r] = places[r].up.load(input);
        gradients[r] = places[r].flat.load(gradient);
    }
    Amax<T> amax;
    UNROLL for (int r = 0; r < RUNS; ++r) {
        Floats<N> of_gate, of_up;
        UNROLL for (int i = 0; i < N; ++i) {
            const GatedGradients both =
                gated_gradients<T, GEGLU>(gates[r][i], ups[r][i], gradients[r][i]);
            of_gate[i] = amax.note(both.of_gate);
            of_up[i] = amax.note(both.of_up);
        }
        places[r].gate.store(out, pack<T>(of_gate));
        places[r].up.store(out, pack<T>(of_up));
    }
    amax.publish(amax_out);
}
