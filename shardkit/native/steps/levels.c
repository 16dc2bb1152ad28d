/* Pixels as planes of bytes, which Pillow's colour operations work on: there and back, and their grey. */
#include <string.h>

#include "steps.h"

static void split_from(const uint8_t *__restrict pixels, int first, int count, Levels *__restrict p) {
    for (ptrdiff_t i = first; i < count; i++) /* vectorised on Arm */
        p->channel[0][i] = pixels[3 * i], p->channel[1][i] = pixels[3 * i + 1], p->channel[2][i] = pixels[3 * i + 2];
}

static void join_from(const Levels *__restrict p, int first, int count, uint8_t *__restrict out) {
    for (ptrdiff_t i = first; i < count; i++) /* vectorised on Arm */
        out[3 * i] = p->channel[0][i], out[3 * i + 1] = p->channel[1][i], out[3 * i + 2] = p->channel[2][i];
}

/* The weights 19595, 38470 and 7471 by their bytes, as 16-bit lanes are twice as many. */
static void grey_from(const Levels *__restrict p, int first, int count, uint8_t *__restrict out) {
    for (int i = first; i < count; i++) { /* vectorised on Arm */
        uint16_t r = p->channel[0][i], g = p->channel[1][i], b = p->channel[2][i];
        uint16_t low = (uint16_t)(r * 139 + g * 70 + b * 47), high = (uint16_t)(r * 76 + g * 150 + b * 29 + 128);
        out[i] = (uint8_t)((uint16_t)(high + (low >> 8)) >> 8);
    }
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

/* The weights add up to 2^16, so grey is green plus shares of the other channels' differences from it. */
AVX2 static void grey_from_avx2(const Levels *p, int i, int count, uint8_t *out) {
    for (; i + 32 <= count; i += 32) {
        __m256i halves[2], weights = _mm256_set1_epi32(19595 | 7471 << 16);
        for (int k = 0; k < 2; k++) {
            __m256i g = widen(LOAD(p->channel[1] + i), k);
            __m256i r = _mm256_sub_epi16(widen(LOAD(p->channel[0] + i), k), g);
            __m256i b = _mm256_sub_epi16(widen(LOAD(p->channel[2] + i), k), g);
            __m256i low = _mm256_srai_epi32(_mm256_madd_epi16(_mm256_unpacklo_epi16(r, b), weights), 15);
            __m256i high = _mm256_srai_epi32(_mm256_madd_epi16(_mm256_unpackhi_epi16(r, b), weights), 15);
            __m256i twice = _mm256_add_epi16(_mm256_packs_epi32(low, high), _mm256_add_epi16(g, g));
            halves[k] = _mm256_avg_epu16(twice, _mm256_setzero_si256());
        }
        STORE(out + i, _mm256_packus_epi16(halves[0], halves[1]));
    }
    if (i < count) grey_from(p, i, count, out);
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

void grey_levels(const Levels *p, int count, uint8_t *out) { DISPATCHED(grey_from, p, 0, count, out); }
