/* The inner loops of the resize: a weighted sum of lines, and the transposition that makes lines of columns. */
#include "resize.h"

INLINE int32_t weight_of(const Filter *filter, int output, int tap) {
    size_t at = (size_t)tap / 2 * filter->count + output;
    return (int8_t)(filter->highs[at] >> tap % 2 * 8) * 65536 + (int16_t)(filter->lows[at] >> tap % 2 * 16);
}

static void blend(const Filter *filter, int first, int stop, Lines in, size_t size, Lines out) {
    int32_t sums[BLOCK];
    for (int output = first; output < stop; output++)
        for (size_t x = 0; x < size; x += BLOCK) {
            int count = (int)MIN(size - x, BLOCK);
            for (int i = 0; i < count; i++) sums[i] = 1 << (PRECISION - 1);
            for (int tap = 0; tap < filter->taps[output]; tap++) {
                const uint8_t *line = line_at(in, filter->firsts[output] + tap * filter->direction) + x;
                int32_t weight = weight_of(filter, output, tap);
                for (int i = 0; i < count; i++) sums[i] += line[i] * weight; /* vectorised on Arm */
            }
            uint8_t *to = line_at(out, output) + x;
            for (int i = 0; i < count; i++) to[i] = (uint8_t)to_level(sums[i] >> PRECISION); /* vectorised on Arm */
        }
}

static void transpose_band(uint8_t *const *rows, int size, uint8_t *columns, int back) {
    for (int y = 0; y < BAND; y++) {
        uint8_t *row = rows[y], *column = columns + y;
        if (back) for (ptrdiff_t x = 0; x < size; x++) row[x] = column[x * BAND];
        else for (ptrdiff_t x = 0; x < size; x++) column[x * BAND] = row[x];
    }
}

#if HAVE_AVX2
/* The weights' high bytes multiply into 16 bits, and their low halves into 32, for even and odd bytes apart.
 * With sums of the type __m256i, GCC would copy each between registers on every turn. */
typedef uint16_t Shorts __attribute__((vector_size(32)));
typedef uint32_t Words __attribute__((vector_size(32)));
typedef struct { Shorts high[2]; Words even[2], odd[2]; } Sum;

AVX2 INLINE void add_pair(Sum *sum, const uint8_t *line, const uint8_t *next, uint32_t low, uint32_t high) {
    const __m256i evens = BOTH_HALVES(0, -1, 1, -1, 4, -1, 5, -1, 8, -1, 9, -1, 12, -1, 13, -1);
    const __m256i odds = BOTH_HALVES(2, -1, 3, -1, 6, -1, 7, -1, 10, -1, 11, -1, 14, -1, 15, -1);
    __m256i a = LOAD(line), b = LOAD(next), mixed[2] = {_mm256_unpacklo_epi8(a, b), _mm256_unpackhi_epi8(a, b)};
    __m256i lows = _mm256_set1_epi32((int)low), highs = _mm256_set1_epi32((int)high);
    for (int k = 0; k < 2; k++) {
        sum->high[k] += (Shorts)_mm256_maddubs_epi16(mixed[k], highs);
        sum->even[k] += (Words)_mm256_madd_epi16(_mm256_shuffle_epi8(mixed[k], evens), lows);
        sum->odd[k] += (Words)_mm256_madd_epi16(_mm256_shuffle_epi8(mixed[k], odds), lows);
    }
}

AVX2 INLINE __m256i levels_of(const Sum *sum, int k) {
    Shorts carried = (Shorts)_mm256_blend_epi16((__m256i)(sum->even[k] >> 16), (__m256i)sum->odd[k], 0xAA);
    return _mm256_srai_epi16((__m256i)(sum->high[k] + carried + (1 << (PRECISION - 17))), PRECISION - 16);
}

/* `last` goes from the last pair's first line to its second. For an odd tap it is 0, since no line may follow. */
AVX2 INLINE void blend_pairs(const uint8_t *in, ptrdiff_t step, ptrdiff_t last, const uint32_t *__restrict lows,
                             const uint32_t *__restrict highs, size_t pitch, int pairs, size_t size,
                             uint8_t *__restrict out) {
    for (size_t next = 0; next < size; next += 32) {
        size_t x = MIN(next, size - 32);
        const uint8_t *line = in + x;
        Sum sum = {0};
        for (int k = 0; k < pairs - 1; k++, line += 2 * step)
            add_pair(&sum, line, line + step, lows[k * pitch], highs[k * pitch]);
        add_pair(&sum, line, line + last, lows[(pairs - 1) * pitch], highs[(pairs - 1) * pitch]);
        STORE(out + x, _mm256_packus_epi16(levels_of(&sum, 0), levels_of(&sum, 1)));
    }
}

AVX2 INLINE void blend_outputs(Filter f, int first, int stop, Lines in, size_t size, Lines out) {
    ptrdiff_t step = in.stride * f.direction;
    for (int i = first; i < stop; i++) {
        const uint8_t *line = line_at(in, f.firsts[i]);
        int pairs = (f.taps[i] + 1) >> 1;
        ptrdiff_t last = f.taps[i] & 1 ? 0 : step;
#define BLEND(pairs) blend_pairs(line, step, last, f.lows + i, f.highs + i, f.count, pairs, size, line_at(out, i))
        if (pairs == 1) BLEND(1); /* The usual sizes, as constants for the compiler to unroll. */
        else if (pairs == 2) BLEND(2);
        else if (pairs == 3) BLEND(3);
        else BLEND(pairs);
    }
}

AVX2 static void blend_avx2(const Filter *filter, int first, int stop, Lines in, size_t size, Lines out) {
    if (size < 32) blend(filter, first, stop, in, size, out);
    else if (size == 3 * BAND) blend_outputs(*filter, first, stop, in, 3 * BAND, out);
    else blend_outputs(*filter, first, stop, in, size, out);
}

/* Three rounds of a transposition of 16 by 16 bytes, in each half of eight vectors. */
AVX2 INLINE void transpose_eight(__m256i *v) {
    __m256i a[8], b[8];
    for (int i = 0; i < 4; i++) {
        a[i] = _mm256_unpacklo_epi8(v[2 * i], v[2 * i + 1]);
        a[i + 4] = _mm256_unpackhi_epi8(v[2 * i], v[2 * i + 1]);
    }
    for (int i = 0; i < 4; i++) {
        b[i / 2 * 4 + i % 2] = _mm256_unpacklo_epi16(a[2 * i], a[2 * i + 1]);
        b[i / 2 * 4 + i % 2 + 2] = _mm256_unpackhi_epi16(a[2 * i], a[2 * i + 1]);
    }
    for (int i = 0; i < 4; i++) {
        v[2 * i] = _mm256_unpacklo_epi32(b[2 * i], b[2 * i + 1]);
        v[2 * i + 1] = _mm256_unpackhi_epi32(b[2 * i], b[2 * i + 1]);
    }
}

AVX2 INLINE void transpose_tile(uint8_t *const *rows, size_t x, uint8_t *columns, int back) {
    __m256i v[16];
#pragma GCC unroll 16
    for (int i = 0; i < 16; i++) {
        v[i] = back ? LOAD(columns + i * BAND) : load_halves(rows[i] + x, rows[i + 16] + x);
        if (i % 8 == 7) transpose_eight(v + i - 7);
    }
#pragma GCC unroll 16
    for (int i = 0; i < 16; i++) {
        __m256i upper = v[i / 2], lower = v[i / 2 + 8];
        __m256i line = i % 2 ? _mm256_unpackhi_epi64(upper, lower) : _mm256_unpacklo_epi64(upper, lower);
        if (back) store_halves(rows[i] + x, rows[i + 16] + x, line);
        else STORE(columns + i * BAND, line);
    }
}

AVX2 INLINE void transpose_tiles(uint8_t *const *rows, int size, uint8_t *columns, int back) {
    for (int next = 0; next < size; next += 16) {
        size_t x = (size_t)MIN(next, size - 16);
        transpose_tile(rows, x, columns + x * BAND, back);
    }
}

AVX2 static void transpose_band_avx2(uint8_t *const *rows, int size, uint8_t *columns, int back) {
    if (size < 16) transpose_band(rows, size, columns, back);
    else if (back) transpose_tiles(rows, size, columns, 1);
    else transpose_tiles(rows, size, columns, 0);
}
#endif

void blend_lines(const Filter *filter, int first, int stop, Lines in, size_t size, Lines out) {
    DISPATCHED(blend, filter, first, stop, in, size, out);
}

void to_columns(uint8_t *const rows[BAND], int size, uint8_t *columns) {
    DISPATCHED(transpose_band, rows, size, columns, 0);
}

void from_columns(uint8_t *const rows[BAND], int size, uint8_t *columns) {
    DISPATCHED(transpose_band, rows, size, columns, 1);
}
