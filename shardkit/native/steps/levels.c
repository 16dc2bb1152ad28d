/* Pixels as planes of bytes, which Pillow's colour operations work on: there and back, and Pillow's blend. */
#include <string.h>

#include "steps.h"

static void split_from(const uint8_t *__restrict pixels, int first, int count, Levels *__restrict p) {
    for (ptrdiff_t i = first; i < count; i++)
        p->channel[0][i] = pixels[3 * i], p->channel[1][i] = pixels[3 * i + 1], p->channel[2][i] = pixels[3 * i + 2];
}

static void join_from(const Levels *__restrict p, int first, int count, uint8_t *__restrict out) {
    for (ptrdiff_t i = first; i < count; i++)
        out[3 * i] = p->channel[0][i], out[3 * i + 1] = p->channel[1][i], out[3 * i + 2] = p->channel[2][i];
}

static void blend(const uint8_t *from, const uint8_t *to, float factor, int count, uint8_t *out) {
    for (int i = 0; i < count; i++) out[i] = (uint8_t)to_level((int)(from[i] + factor * (float)(to[i] - from[i])));
}

#if HAVE_AVX2
/* Sixteen pixels fill three halves of vectors, in which every place holds each channel once. This takes the bytes
 * 0, 3, 6 and so on from `a`, 1, 4, 7 from `b`, and the rest from `c`. */
AVX2 INLINE __m256i by_thirds(__m256i a, __m256i b, __m256i c) {
    a = _mm256_blendv_epi8(a, b, BOTH_HALVES(0, -1, 0, 0, -1, 0, 0, -1, 0, 0, -1, 0, 0, -1, 0, 0));
    return _mm256_blendv_epi8(a, c, BOTH_HALVES(0, 0, -1, 0, 0, -1, 0, 0, -1, 0, 0, -1, 0, 0, -1, 0));
}

/* The bytes `first`, `first + step` and so on, around 16. */
#define EVERY(step, first) _mm256_and_si256(_mm256_set1_epi8(15), _mm256_add_epi8(_mm256_set1_epi8(first), \
    _mm256_mullo_epi16(BOTH_HALVES(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15), _mm256_set1_epi16(step))))

AVX2 static void split_from_avx2(const uint8_t *pixels, int i, int count, Levels *p) {
    for (; i + 32 <= count; i += 32) {
        __m256i v[3];
        for (int k = 0; k < 3; k++) v[k] = load_halves(pixels + 3 * i + 16 * k, pixels + 3 * i + 16 * k + 48);
        for (int c = 0; c < 3; c++)
            STORE(p->channel[c] + i, _mm256_shuffle_epi8(by_thirds(v[c], v[(c + 2) % 3], v[(c + 1) % 3]), EVERY(3, c)));
    }
    if (i < count) split_from(pixels, i, count, p);
}

AVX2 static void join_from_avx2(const Levels *p, int i, int count, uint8_t *out) {
    for (; i + 32 <= count; i += 32) {
        __m256i v[3];
        for (int c = 0; c < 3; c++) v[c] = _mm256_shuffle_epi8(LOAD(p->channel[c] + i), EVERY(11, 5 * c));
        for (int k = 0; k < 3; k++)
            store_halves(out + 3 * i + 16 * k, out + 3 * i + 16 * k + 48,
                         by_thirds(v[k], v[(k + 1) % 3], v[(k + 2) % 3]));
    }
    if (i < count) join_from(p, i, count, out);
}

/* As floats that are 2^23 more, in the order that two packs undo. */
AVX2 INLINE void raise_levels(const uint8_t *levels, __m256 floats[4]) {
    __m256i bytes = LOAD(levels), zero = _mm256_setzero_si256(), exponent = _mm256_set1_epi16(0x4B00);
    for (int k = 0; k < 4; k += 2) {
        __m256i half = k ? _mm256_unpackhi_epi8(bytes, zero) : _mm256_unpacklo_epi8(bytes, zero);
        floats[k] = _mm256_castsi256_ps(_mm256_unpacklo_epi16(half, exponent));
        floats[k + 1] = _mm256_castsi256_ps(_mm256_unpackhi_epi16(half, exponent));
    }
}

AVX2 static void blend_avx2(const uint8_t *from, const uint8_t *to, float factor, int count, uint8_t *out) {
    int i = 0;
    for (; i + 32 <= count; i += 32) {
        __m256 a[4], b[4];
        __m256i v[4];
        raise_levels(from + i, a), raise_levels(to + i, b);
        for (int k = 0; k < 4; k++) v[k] = _mm256_cvttps_epi32((a[k] - 8388608.0f) + (b[k] - a[k]) * factor);
        STORE(out + i, _mm256_packus_epi16(_mm256_packs_epi32(v[0], v[1]), _mm256_packs_epi32(v[2], v[3])));
    }
    if (i < count) blend(from + i, to + i, factor, count - i, out + i);
}
#endif

void split_levels(const uint8_t *pixels, int count, int channels, Levels *p) {
    if (channels == 3) DISPATCHED(split_from, pixels, 0, count, p);
    else memcpy(p->channel[0], pixels, (size_t)count);
}

void join_levels(const Levels *p, int count, int channels, uint8_t *out) {
    if (channels == 3) DISPATCHED(join_from, p, 0, count, out);
    else memcpy(out, p->channel[0], (size_t)count);
}

/* Past 256, a factor takes every change to 0 or 255. */
void blend_levels(const uint8_t *from, const uint8_t *to, float factor, int count, uint8_t *out) {
    DISPATCHED(blend, from, to, clamp(factor, -256, 256), count, out);
}
