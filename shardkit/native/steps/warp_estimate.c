/* Interpolates in floats, eight pixels at a time. That gives Pillow's level unless the result is nearly a whole number,
 * so only a few pixels in a hundred are left for its doubles. Without AVX2 all are. */
#include "warp.h"

static int estimate_pixels(const Source *s, int x, int y, int count, uint32_t *words, int *doubtful) {
    for (int i = 0; i < count; i++) doubtful[i] = i;
    return count;
}

#if HAVE_AVX2
/* The places of eight pixels along one axis, in 32.32 fixed point. Over a run they stray from Pillow's by less than
 * DRIFT units. They start that much ahead, so a place whose fraction is at least twice that has Pillow's pixel. */
enum { DRIFT = 256 };
typedef struct { __m256i places[2], step; } Walk;

INLINE int64_t to_fixed(double value) { return (int64_t)floor(value * 4294967296.0 + 0.5); }

INLINE int is_moderate(const double *m, int x, int y) { return fabs(m[0]) * x + fabs(m[1]) * y + fabs(m[2]) < 1 << 20; }

AVX2 INLINE Walk start_walk(const double *m, int x, int y) {
    int64_t start = to_fixed(source_place(m, x, y) - 0.5) + DRIFT, step = to_fixed(m[0]);
    __m256i places = _mm256_setr_epi64x(start, start + step, start + 4 * step, start + 5 * step);
    return (Walk){{places, places + 2 * step}, _mm256_set1_epi64x(8 * step)};
}

/* Gives the next pixels and their fractions, and marks those that Pillow may put in the pixel before. */
AVX2 INLINE __m256i advance(Walk *walk, int taps, float *fractions, __m256i *unsure) {
    __m256 a = _mm256_castsi256_ps(walk->places[0]), b = _mm256_castsi256_ps(walk->places[1]);
    walk->places[0] += walk->step, walk->places[1] += walk->step;
    if (taps > 1) {
        __m256i half = _mm256_srli_epi32(_mm256_castps_si256(_mm256_shuffle_ps(a, b, 0x88)), 1);
        half = _mm256_sub_epi32(half, _mm256_set1_epi32(DRIFT / 2));
        *unsure |= _mm256_cmpgt_epi32(_mm256_set1_epi32(DRIFT / 2), half);
        _mm256_storeu_ps(fractions, _mm256_cvtepi32_ps(half) * (1.0f / 2147483648.0f));
    }
    return _mm256_castps_si256(_mm256_shuffle_ps(a, b, 0xDD));
}

AVX2 INLINE void weigh(const float *fractions, int taps, float scale, __m256 weights[4]) {
    weights[0] = _mm256_set1_ps(scale);
    if (taps == 1) return;
    __m256 d = _mm256_loadu_ps(fractions), rest = 1.0f - d, after = d * scale, before = rest * scale, both = -d * rest;
    if (taps == 2) weights[0] = before, weights[1] = after;
    if (taps == 4) {
        weights[0] = both * before, weights[3] = both * after;
        weights[1] = before - weights[0], weights[2] = after - weights[3];
    }
}

/* taps[k] gets the word k past each of eight offsets. */
AVX2 INLINE void fetch(const uint32_t *words, const int *offsets, int count, __m256i taps[4]) {
    __m256i v[4];
    for (int i = 0; i < 4; i++)
        v[i] = load_halves((const uint8_t *)(words + offsets[i]), (const uint8_t *)(words + offsets[i + 4]));
    for (int k = 0; k < count; k += 2) {
        __m256i a = k ? _mm256_unpackhi_epi32(v[0], v[1]) : _mm256_unpacklo_epi32(v[0], v[1]);
        __m256i b = k ? _mm256_unpackhi_epi32(v[2], v[3]) : _mm256_unpacklo_epi32(v[2], v[3]);
        taps[k] = _mm256_unpacklo_epi64(a, b), taps[k + 1] = _mm256_unpackhi_epi64(a, b);
    }
}

/* 2^23 more than one channel of each word. */
AVX2 INLINE __m256 raised(__m256i words, int c) {
    __m256i order = BOTH_HALVES(c, -1, -1, 3, c + 4, -1, -1, 7, c + 8, -1, -1, 11, c + 12, -1, -1, 15);
    return _mm256_castsi256_ps(_mm256_shuffle_epi8(words, order));
}

/* In 256ths of a level, from each tap's difference from the first. So a channel whose taps are all alike gives just
 * that level, as it does in doubles. `varies` is 0 in the bytes of those channels.
 *
 * Each weight is within 3e-7, and the sizes of an axis's add up to 1.5 at most. With nine roundings of the sums, the
 * error is under 255 * (2 * 4 * 3e-7 * 1.5 + 9 * 6e-8 * 3.25), or 0.0014 levels, which is less than half a 256th. */
typedef struct { __m256 sums[3]; __m256i varies; } Eight;

AVX2 INLINE Eight interpolate(const uint32_t *words, int stride, const int *offsets, const float *xs, const float *ys,
                              int across, int down) {
    __m256 wx[4], wy[4];
    __m256i taps[4][4];
    Eight e = {0};
    weigh(xs, across, down == 1 ? 256 : 1, wx), weigh(ys, down, 256, wy);
#pragma GCC unroll 4
    for (int j = 0; j < down; j++) {
        fetch(words + j * stride, offsets, across, taps[j]);
        for (int k = 0; k < across; k++) e.varies |= taps[j][k] ^ taps[0][0];
#pragma GCC unroll 3
        for (int c = 0; c < 3; c++) {
            __m256 base = raised(taps[0][0], c), row = _mm256_setzero_ps();
            if (j) row = (raised(taps[j][0], c) - base) * wx[0];
            else e.sums[c] = _mm256_fmsub_ps(base, _mm256_set1_ps(256), _mm256_set1_ps(256 * 8388608.0f));
            if (down == 1) row = e.sums[c];
            for (int k = 1; k < across; k++) row = _mm256_fmadd_ps(raised(taps[j][k], c) - base, wx[k], row);
            if (down == 1) e.sums[c] = row;
            else if (j || across > 1) e.sums[c] = _mm256_fmadd_ps(row, wy[j], e.sums[c]);
        }
    }
    return e;
}

/* Byte `which` of each channel's 16 bits, as words. */
AVX2 INLINE __m256i bytes_of(__m256i red_green, __m256i blue, char which) {
    __m256i first = BOTH_HALVES(0, 8, -2, -2, 2, 10, -2, -2, 4, 12, -2, -2, 6, 14, -2, -2) | _mm256_set1_epi8(which);
    __m256i second = BOTH_HALVES(-2, -2, 0, -2, -2, -2, 2, -2, -2, -2, 4, -2, -2, -2, 6, -2) | _mm256_set1_epi8(which);
    return _mm256_shuffle_epi8(red_green, first) | _mm256_shuffle_epi8(blue, second);
}

/* Returns a bit for each pixel that is in doubt. */
AVX2 INLINE int settle(const Eight *e, __m256i unsure, uint32_t *out) {
    __m256i red_green = _mm256_packus_epi32(_mm256_cvtps_epi32(e->sums[0]), _mm256_cvtps_epi32(e->sums[1]));
    __m256i blue = _mm256_cvtps_epi32(e->sums[2]), zero = _mm256_setzero_si256();
    blue = _mm256_packus_epi32(blue, blue);
    STORE(out, bytes_of(red_green, blue, 1));
    __m256i doubts = (_mm256_cmpeq_epi8(bytes_of(red_green, blue, 0), zero) & e->varies) | unsure;
    return 255 ^ _mm256_movemask_ps(_mm256_castsi256_ps(_mm256_cmpeq_epi32(doubts, zero)));
}

/* Three short loops, since a processor overlaps few turns of one long chain. */
AVX2 INLINE int estimate_run(const Source *s, int x, int y, int count, int across, int down, uint32_t *out,
                             int *doubtful) {
    int offsets[RUN + 8], stride = s->stride, found = 0;
    float xs[RUN], ys[RUN];
    __m256i unsure[RUN / 8];
    Eight eights[RUN / 8];
    uint64_t doubts[RUN / 64] = {0};
    Walk columns = start_walk(s->matrix, x, y), rows = start_walk(s->matrix + 3, x, y);
    for (int i = 0; 8 * i < count; i++) {
        unsure[i] = _mm256_setzero_si256();
        __m256i above = _mm256_mullo_epi32(advance(&rows, down, ys + 8 * i, unsure + i), _mm256_set1_epi32(stride));
        STORE(offsets + 8 * i, _mm256_add_epi32(above, advance(&columns, across, xs + 8 * i, unsure + i)));
    }
    STORE(offsets + count, _mm256_setzero_si256()); /* What fills the last vector may lie outside the image. */
    const uint32_t *words = s->words - (across - 1) / 2 - (down - 1) / 2 * stride;
    for (int i = 0; 8 * i < count; i++)
        eights[i] = interpolate(words, stride, offsets + 8 * i, xs + 8 * i, ys + 8 * i, across, down);
    for (int i = 0; 8 * i < count; i++) ((uint8_t *)doubts)[i] = (uint8_t)settle(eights + i, unsure[i], out + 8 * i);
    for (int i = 0; i < count; i += 64)
        for (uint64_t bits = doubts[i / 64]; bits; bits &= bits - 1)
            found += (doubtful[found] = i + __builtin_ctzll(bits)) < count;
    return found;
}

AVX2 static int estimate_pixels_avx2(const Source *s, int x, int y, int count, uint32_t *words, int *doubtful) {
    int moderate = is_moderate(s->matrix, x + count + 1, y + 1) && is_moderate(s->matrix + 3, x + count + 1, y + 1);
#define WITH_TAPS(across, down) \
    if (moderate && s->taps_across == across && s->taps_down == down) \
        return estimate_run(s, x, y, count, across, down, words, doubtful)
    WITH_TAPS(4, 4);
    WITH_TAPS(4, 1);
    WITH_TAPS(1, 4);
    WITH_TAPS(2, 2);
    WITH_TAPS(2, 1);
    WITH_TAPS(1, 2);
    return estimate_pixels(s, x, y, count, words, doubtful);
}
#endif

int estimate(const Source *s, int x, int y, int count, uint32_t *words, int *doubtful) {
    return DISPATCHED(estimate_pixels, s, x, y, count, words, doubtful);
}
