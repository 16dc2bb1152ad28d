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
    split_from(pixels, i, count, p);
}

AVX2 static void join_from_avx2(const Levels *p, int i, int count, uint8_t *out) {
    for (; i + 32 <= count; i += 32) {
        __m256i v[3];
        for (int c = 0; c < 3; c++) v[c] = _mm256_shuffle_epi8(LOAD(p->channel[c] + i), EVERY(11, 5 * c));
        for (int k = 0; k < 3; k++)
            store_halves(out + 3 * i + 16 * k, out + 3 * i + 16 * k + 48,
                         by_thirds(v[k], v[(k + 1) % 3], v[(k + 2) % 3]));
    }
    join_from(p, i, count, out);
}

AVX2 INLINE __m256i blend_eight(const uint8_t *from, const uint8_t *to, __m256 factor) {
    __m256i start = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)from));
    __m256i change = _mm256_sub_epi32(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)to)), start);
    __m256 moved = _mm256_mul_ps(_mm256_cvtepi32_ps(change), factor);
    return _mm256_cvttps_epi32(_mm256_add_ps(_mm256_cvtepi32_ps(start), moved));
}

AVX2 static void blend_avx2(const uint8_t *from, const uint8_t *to, float factor, int count, uint8_t *out) {
    int i = 0;
    for (; i + 32 <= count; i += 32) {
        __m256i v[4];
        for (int k = 0; k < 4; k++) v[k] = blend_eight(from + i + 8 * k, to + i + 8 * k, _mm256_set1_ps(factor));
        __m256i bytes = _mm256_packus_epi16(_mm256_packs_epi32(v[0], v[1]), _mm256_packs_epi32(v[2], v[3]));
        STORE(out + i, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
    }
    blend(from + i, to + i, factor, count - i, out + i);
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
