/* Pillow's blend, from + factor * (to - from) in floats, without its fraction and within 0 to 255. */
#include "steps.h"

/* Whether 16 fractional bits give what the floats do for every change, from any level. The floats' second rounding
 * shows only just short of a whole number. */
INLINE void try_fixed(Blend *blend) {
    int wrong = 0;
    for (int change = -255; change <= 255; change++) { /* vectorised */
        float moved = (float)change * blend->factor, whole = (float)(change * blend->fixed >> 16);
        wrong |= (moved < whole) | (moved - whole >= 1 - 1.0f / 65536);
    }
    blend->has_fixed = !wrong;
}
AVX2_COPY(try_fixed, (Blend *blend), (blend))

/* Fractions whose denominators are under 256 lie more than 2^-16 apart. So one of a factor's two neighbours in fixed
 * point acts as it does, unless it is nearly such a fraction itself. Past 256, every change ends at 0 or 255. */
Blend make_blend(double factor) {
    Blend blend = {clamp((float)factor, -256, 256), 0, 0};
    for (int up = 0; up < 2 && !blend.has_fixed && fabs(factor) < 100; up++) {
        blend.fixed = (int)floor(blend.factor * 65536) + up;
        DISPATCHED(try_fixed, &blend);
    }
    return blend;
}

static void mix(const uint8_t *from, const uint8_t *to, Blend blend, int count, uint8_t *out) {
    for (int i = 0; i < count; i++) /* vectorised on Arm */
        out[i] = (uint8_t)to_level((int)(from[i] + blend.factor * (float)(to[i] - from[i])));
}

#if HAVE_AVX2
AVX2 INLINE __m256i mix_fixed(__m256i from, __m256i to, int fixed) {
    __m256i change = _mm256_sub_epi16(to, from);
    __m256i whole = _mm256_mullo_epi16(change, _mm256_set1_epi16((short)((fixed + 0x8000) >> 16)));
    __m256i rest = _mm256_mulhi_epi16(change, _mm256_set1_epi16((short)fixed));
    return _mm256_add_epi16(_mm256_add_epi16(from, whole), rest);
}

/* Under this exponent, a level is a float that is 2^23 more. */
AVX2 INLINE __m256i mix_floats(__m256i from, __m256i to, float factor) {
    __m256i exponent = _mm256_set1_epi16(0x4B00), halves[2];
    for (int k = 0; k < 2; k++) {
        __m256 a = (__m256)(k ? _mm256_unpackhi_epi16(from, exponent) : _mm256_unpacklo_epi16(from, exponent));
        __m256 b = (__m256)(k ? _mm256_unpackhi_epi16(to, exponent) : _mm256_unpacklo_epi16(to, exponent));
        halves[k] = _mm256_cvttps_epi32((a - 8388608.0f) + (b - a) * factor);
    }
    return _mm256_packs_epi32(halves[0], halves[1]);
}

AVX2 static void mix_avx2(const uint8_t *from, const uint8_t *to, Blend blend, int count, uint8_t *out) {
    int i = 0;
    for (; i + 32 <= count; i += 32) {
        __m256i halves[2];
        for (int k = 0; k < 2; k++) {
            __m256i a = widen(LOAD(from + i), k), b = widen(LOAD(to + i), k);
            halves[k] = blend.has_fixed ? mix_fixed(a, b, blend.fixed) : mix_floats(a, b, blend.factor);
        }
        STORE(out + i, _mm256_packus_epi16(halves[0], halves[1]));
    }
    if (i < count) mix(from + i, to + i, blend, count - i, out + i);
}
#endif

void blend_levels(const uint8_t *from, const uint8_t *to, Blend blend, int count, uint8_t *out) {
    DISPATCHED(mix, from, to, blend, count, out);
}
