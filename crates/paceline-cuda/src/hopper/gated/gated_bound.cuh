// The scale of an FP8 output, for a product that quantizes it before its amax can be known.
//
// The product is launched on a sample of the tokens, and stores nothing. A multiple of the sample's
// amax is the guess with which it then quantizes all tokens, and finds the true amax. A third launch
// ends at once if that is within the guess, and otherwise quantizes again with the true amax.
#pragma once
#include "common.cuh"

struct Bounding {
    enum Launch : u32 { SAMPLE, GUESS, CORRECT } launch;
    float headroom, floor;
    // The amaxes that the first two launches find. They start at zero.
    float* found;
    // The last launch writes the bound that was used, and the scale.
    float *bound, *scale;

    DEVICE float guess() const { return fmaxf(fminf(headroom * found[0], 3e38f), floor); }
    DEVICE bool has_guessed_right() const { return found[1] <= guess(); }
    DEVICE float* amax() const { return launch == CORRECT ? nullptr : found + launch; }

    DEVICE float present() const {
        if (launch == SAMPLE) return 1.0f;
        const bool corrects = launch == CORRECT && !has_guessed_right();
        return corrects ? quantizing_bound(found[1], floor) : guess();
    }

    template <class Format>
    DEVICE float multiplier(Format) const { return largest(Format{}) / present(); }

    // Whether this launch has nothing more to do. All its threads call it, first.
    template <class Format>
    DEVICE bool settle(Format) const {
        if (launch != CORRECT) return false;
        if (blockIdx.x == 0 && threadIdx.x == 0) {
            *bound = present();
            *scale = present() / largest(Format{});
        }
        return has_guessed_right();
    }
};
