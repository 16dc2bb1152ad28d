/* Crop, antialiased resize and flip in one step, straight into the batch.
 *
 * The arithmetic is that of torch's uint8 kernel, so the bytes are too: 16-bit fixed-point weights, rows
 * first, then columns, with a rounding to uint8 after each. The loader checks this before it relies on it. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "pixels.h"

#define MAX_SIDE (1 << 24)
#define GROUP 4 /* The horizontal pass takes this many rows, and this many pixels of each, at a time. */
static const char OUTSIDE[] = "the resize reads outside the image";

typedef struct {
    int taps;         /* for each output pixel; even, so the last may lie past `stop`, with no weight */
    int precision;    /* the weights' fractional bits */
    int start, stop;  /* the source pixels that have weight */
    int *firsts;      /* each output pixel's first source pixel */
    int16_t *weights; /* `taps` for each output pixel */
} Filter;

static inline double kernel(double x, int bicubic) {
    x = fabs(x);
    if (!bicubic) return x < 1 ? 1 - x : 0;
    if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
    return x < 2 ? ((-0.5 * x + 2.5) * x - 4) * x + 2 : 0;
}

static Error make_filter(Axis axis, int source_size, int bicubic, Filter *filter) {
    int origin = (int)floor(axis.start), size = (int)ceil(axis.start + axis.extent) - origin;
    double lead = axis.mirror_before ? size - (axis.start - origin) - axis.extent : axis.start - origin;
    double scale = axis.extent / axis.resized, inverse = scale >= 1 ? 1 / scale : 1;
    double support = (bicubic ? 2 : 1) * MAX(scale, 1), heaviest = 0;
    int room = 2 * (int)ceil(support) + 1, widest = 1;
    double *exact = malloc((size_t)axis.resized * ((size_t)room * sizeof(double) + 2 * sizeof(int)));
    if (!exact) return NO_MEMORY;
    int *lows = (int *)(exact + (size_t)axis.resized * (size_t)room), *counts = lows + axis.resized;

    /* The precision depends on every output pixel's weights, wanted or not. */
    for (int i = 0; i < axis.resized; i++) {
        double centre = lead + scale * (i + 0.5), total = 0, *weights = exact + (size_t)i * (size_t)room;
        int low = MAX((int)(centre - support + 0.5), 0), high = MIN((int)(centre + support + 0.5), size);
        int count = MIN(high - low, room);
        for (int j = 0; j < count; j++) total += weights[j] = kernel((j + low - centre + 0.5) * inverse, bicubic);
        if (total <= 0) {
            free(exact);
            return OUTSIDE;
        }
        for (int j = 0; j < count; j++) {
            weights[j] /= total;
            heaviest = MAX(heaviest, weights[j]);
        }
        while (weights[count - 1] == 0) count--;
        lows[i] = low;
        counts[i] = count;
        widest = MAX(widest, count);
    }
    filter->precision = 1;
    while (filter->precision < 22 && 0.5 + heaviest * (2 << filter->precision) < 1 << 15) filter->precision++;
    double one = 1 << filter->precision;

    filter->taps = (widest + 1) & ~1;
    size_t padded = (size_t)axis.count + GROUP; /* with weightless pixels */
    filter->firsts = calloc(padded, sizeof(int) + (size_t)filter->taps * sizeof(int16_t));
    if (!filter->firsts) {
        free(exact);
        return NO_MEMORY;
    }
    filter->weights = (int16_t *)(filter->firsts + padded);
    filter->start = source_size;
    filter->stop = 0;
    for (int out = 0; out < axis.count; out++) {
        int i = axis.first + (axis.mirror_after ? axis.count - 1 - out : out), count = counts[i];
        int first = origin + (axis.mirror_before ? size - lows[i] - count : lows[i]);
        const double *weights = exact + (size_t)i * (size_t)room;
        int16_t *fixed = filter->weights + (size_t)out * (size_t)filter->taps;
        for (int j = 0; j < count; j++) {
            double weight = weights[j] * one;
            fixed[axis.mirror_before ? count - 1 - j : j] = (int16_t)(int)(weight < 0 ? weight - 0.5 : weight + 0.5);
        }
        filter->firsts[out] = first;
        filter->start = MIN(filter->start, first);
        filter->stop = MAX(filter->stop, first + count);
    }
    free(exact);
    return filter->start < 0 || filter->stop > source_size ? OUTSIDE : NULL;
}

static inline uint8_t to_byte(int32_t sum, int precision) {
    return (uint8_t)(sum < 0 ? 0 : MIN(sum >> precision, 255));
}

static void filter_row(const uint8_t *row, const Filter *filter, int count, int channels, uint8_t *out) {
    const int16_t *weights = filter->weights;
    for (int x = 0; x < count; x++, weights += filter->taps)
        for (int c = 0; c < channels; c++) {
            const uint8_t *pixel = row + (size_t)filter->firsts[x] * (size_t)channels + c;
            int32_t sum = 1 << (filter->precision - 1);
            for (int tap = 0; tap < filter->taps; tap++) sum += pixel[tap * channels] * weights[tap];
            *out++ = to_byte(sum, filter->precision);
        }
}

static void filter_rows(const uint8_t *const *rows, const Filter *filter, int count, int channels,
                        uint8_t *const *outs) {
    for (int k = 0; k < GROUP; k++) filter_row(rows[k], filter, count, channels, outs[k]);
}

/* The last rows that the horizontal pass made. They are few enough to stay in the L1 cache. */
typedef struct { uint8_t *data; size_t stride, mask; } Ring;

static inline uint8_t *ring_row(Ring ring, int row) { return ring.data + ((size_t)row & ring.mask) * ring.stride; }

static void blend_rows(Ring ring, int first, const int16_t *weights, int taps, int precision, size_t size,
                       uint8_t *out) {
    for (size_t x = 0; x < size; x++) {
        int32_t sum = 1 << (precision - 1);
        for (int tap = 0; tap < taps; tap++) sum += ring_row(ring, first + tap)[x] * weights[tap];
        out[x] = to_byte(sum, precision);
    }
}

static void mirror_row(const uint8_t *row, int count, int channels, uint8_t *out) {
    for (const uint8_t *pixel = row + (size_t)count * (size_t)channels; pixel > row;) {
        pixel -= channels;
        for (int c = 0; c < channels; c++) *out++ = pixel[c];
    }
}

#if HAVE_AVX2
#define LOAD(pointer) _mm256_loadu_si256((const __m256i *)(pointer))
#define BOTH_HALVES(...) _mm256_setr_epi8(__VA_ARGS__, __VA_ARGS__)

AVX2 INLINE __m256i load_halves(const uint8_t *low, const uint8_t *high) {
    return _mm256_inserti128_si256(_mm256_castsi128_si256(_mm_loadu_si128((const __m128i *)low)),
                                   _mm_loadu_si128((const __m128i *)high), 1);
}

AVX2 INLINE void store_halves(uint8_t *low, uint8_t *high, __m256i both) {
    _mm_storeu_si128((__m128i *)low, _mm256_castsi256_si128(both));
    _mm_storeu_si128((__m128i *)high, _mm256_extracti128_si256(both, 1));
}

AVX2 INLINE __m256i pair_of(const int16_t *weights) {
    int32_t two;
    memcpy(&two, weights, 4);
    return _mm256_set1_epi32(two);
}

AVX2 INLINE __m256i narrow(const __m256i *sums, __m256i shift) {
    __m256i low = _mm256_packs_epi32(_mm256_srav_epi32(sums[0], shift), _mm256_srav_epi32(sums[1], shift));
    __m256i high = _mm256_packs_epi32(_mm256_srav_epi32(sums[2], shift), _mm256_srav_epi32(sums[3], shift));
    return _mm256_packus_epi16(low, high);
}

/* A vector holds one RGB pixel of two rows, and one multiply takes two of its taps. */
AVX2 INLINE void filter_rgb_taps(const uint8_t *const *rows, const Filter *filter, int count, int taps,
                                 uint8_t *const *outs) {
    const __m256i first_two = BOTH_HALVES(0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1);
    const __m256i next_two = BOTH_HALVES(6, -1, 9, -1, 7, -1, 10, -1, 8, -1, 11, -1, -1, -1, -1, -1);
    const __m256i compact = BOTH_HALVES(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1);
    const __m256i half = _mm256_set1_epi32(1 << (filter->precision - 1)), shift = _mm256_set1_epi32(filter->precision);
    const uint8_t *r0 = rows[0], *r1 = rows[1], *r2 = rows[2], *r3 = rows[3];
    uint8_t *o0 = outs[0], *o1 = outs[1], *o2 = outs[2], *o3 = outs[3];
    const int *firsts = filter->firsts;
    const int16_t *weights = filter->weights;
    for (size_t x = 0; x < 3 * (size_t)count; x += 12, firsts += 4, weights += 4 * taps) {
        __m256i upper[4], lower[4];
#pragma GCC unroll 4
        for (int k = 0; k < 4; k++) {
            size_t at = 3 * (size_t)firsts[k];
            __m256i a = half, b = half;
            for (int tap = 0; tap < taps; tap += 4, at += 12) {
                __m256i p = load_halves(r0 + at, r1 + at), q = load_halves(r2 + at, r3 + at);
                __m256i pair = pair_of(weights + k * taps + tap);
                a = _mm256_add_epi32(a, _mm256_madd_epi16(_mm256_shuffle_epi8(p, first_two), pair));
                b = _mm256_add_epi32(b, _mm256_madd_epi16(_mm256_shuffle_epi8(q, first_two), pair));
                if (tap + 2 == taps) break;
                pair = pair_of(weights + k * taps + tap + 2);
                a = _mm256_add_epi32(a, _mm256_madd_epi16(_mm256_shuffle_epi8(p, next_two), pair));
                b = _mm256_add_epi32(b, _mm256_madd_epi16(_mm256_shuffle_epi8(q, next_two), pair));
            }
            upper[k] = a;
            lower[k] = b;
        }
        store_halves(o0 + x, o1 + x, _mm256_shuffle_epi8(narrow(upper, shift), compact));
        store_halves(o2 + x, o3 + x, _mm256_shuffle_epi8(narrow(lower, shift), compact));
    }
}

/* Reads up to 16 bytes past the last tap, and writes up to 16 past the last pixel. */
AVX2 static void filter_rows_avx2(const uint8_t *const *rows, const Filter *filter, int count, int channels,
                                  uint8_t *const *outs) {
    if (channels != 3) {
        filter_rows(rows, filter, count, channels, outs);
        return;
    }
    switch (filter->taps) { /* The usual sizes, as constants for the compiler to unroll. */
    case 2: filter_rgb_taps(rows, filter, count, 2, outs); break;
    case 4: filter_rgb_taps(rows, filter, count, 4, outs); break;
    case 6: filter_rgb_taps(rows, filter, count, 6, outs); break;
    case 8: filter_rgb_taps(rows, filter, count, 8, outs); break;
    case 10: filter_rgb_taps(rows, filter, count, 10, outs); break;
    default: filter_rgb_taps(rows, filter, count, filter->taps, outs);
    }
}

AVX2 INLINE void blend_taps(Ring ring, int first, const int16_t *__restrict weights, int taps, int precision,
                            size_t size, uint8_t *__restrict out) {
    const __m256i half = _mm256_set1_epi32(1 << (precision - 1)), shift = _mm256_set1_epi32(precision);
    const __m256i zero = _mm256_setzero_si256();
    for (size_t next = 0; next < size; next += 32) {
        size_t x = MIN(next, size - 32);
        __m256i sums[4] = {half, half, half, half};
        for (int tap = 0; tap < taps; tap += 2) {
            __m256i a = LOAD(ring_row(ring, first + tap) + x), b = LOAD(ring_row(ring, first + tap + 1) + x);
            __m256i mixed[2] = {_mm256_unpacklo_epi8(a, b), _mm256_unpackhi_epi8(a, b)}, pair = pair_of(weights + tap);
            for (int k = 0; k < 2; k++) {
                sums[2 * k] =
                    _mm256_add_epi32(sums[2 * k], _mm256_madd_epi16(_mm256_unpacklo_epi8(mixed[k], zero), pair));
                sums[2 * k + 1] =
                    _mm256_add_epi32(sums[2 * k + 1], _mm256_madd_epi16(_mm256_unpackhi_epi8(mixed[k], zero), pair));
            }
        }
        _mm256_storeu_si256((__m256i *)(out + x), narrow(sums, shift));
    }
}

AVX2 static void blend_rows_avx2(Ring ring, int first, const int16_t *weights, int taps, int precision, size_t size,
                                 uint8_t *out) {
    if (size < 32) {
        blend_rows(ring, first, weights, taps, precision, size, out);
        return;
    }
    while (taps > 2 && !weights[taps - 1] && !weights[taps - 2]) taps -= 2;
    switch (taps) {
    case 2: blend_taps(ring, first, weights, 2, precision, size, out); break;
    case 4: blend_taps(ring, first, weights, 4, precision, size, out); break;
    case 6: blend_taps(ring, first, weights, 6, precision, size, out); break;
    default: blend_taps(ring, first, weights, taps, precision, size, out);
    }
}

AVX2 static void mirror_row_avx2(const uint8_t *row, int count, int channels, uint8_t *out) {
    const __m128i reverse = _mm_setr_epi8(13, 14, 15, 10, 11, 12, 7, 8, 9, 4, 5, 6, 1, 2, 3, -1);
    if (channels != 3) {
        mirror_row(row, count, channels, out);
        return;
    }
    for (; count > 5; count -= 5, out += 15) /* Five pixels a step; the sixth absorbs the spare byte. */
        _mm_storeu_si128((__m128i *)out,
                         _mm_shuffle_epi8(_mm_loadu_si128((const __m128i *)(row + 3 * count - 16)), reverse));
    mirror_row(row, count, 3, out);
}
#endif

static int is_copy(Axis axis) { return axis.extent == axis.resized && axis.start == floor(axis.start); }

static int copy_start(Axis axis) {
    return (int)axis.start + (axis.mirror_before ? axis.resized - axis.first - axis.count : axis.first);
}

static Error copy(Image source, Axis rows, Axis columns, uint8_t *out) {
    int top = copy_start(rows), left = copy_start(columns), channels = source.channels;
    if (top < 0 || top + rows.count > source.height || left < 0 || left + columns.count > source.width) return OUTSIDE;
    size_t size = (size_t)columns.count * (size_t)channels;
    for (int y = top; y < top + rows.count; y++, out += size) {
        const uint8_t *row = source.data + ((size_t)y * (size_t)source.width + (size_t)left) * (size_t)channels;
        if (columns.mirror_before == columns.mirror_after) memcpy(out, row, size);
        else DISPATCHED(mirror_row, row, columns.count, channels, out);
    }
    return NULL;
}

static Error apply_filters(Image source, const Filter *down, int height, const Filter *across, int width,
                           uint8_t *out) {
    int channels = source.channels;
    size_t size = (size_t)width * (size_t)channels, held = 2 * GROUP;
    size_t row_size = (size_t)source.width * (size_t)channels, source_size = row_size * (size_t)source.height;
    size_t reach = row_size + (size_t)across->taps * (size_t)channels + 16;
    while (held < (size_t)down->taps + GROUP) held *= 2;
    Ring ring = {NULL, (size + 16 + 63) & ~(size_t)63, held - 1};
    uint8_t *memory = calloc(63 + held * ring.stride + GROUP * reach, 1);
    if (!memory) return NO_MEMORY;
    ring.data = memory + (-(uintptr_t)memory & 63);
    uint8_t *padded = ring.data + held * ring.stride;

    for (int y = 0, made = down->start; y < height; y++, out += size) {
        for (; made < MIN(down->firsts[y] + down->taps, down->stop); made += GROUP) {
            const uint8_t *rows[GROUP];
            uint8_t *outs[GROUP];
            for (int k = 0; k < GROUP; k++) {
                size_t offset = (size_t)MIN(made + k, down->stop - 1) * row_size;
                rows[k] = source.data + offset;
                /* Taps of zero weight read past a row's end, so the image's last rows are copied to padding. */
                if (offset + reach > source_size) rows[k] = memcpy(padded + (size_t)k * reach, rows[k], row_size);
                outs[k] = ring_row(ring, made + k);
            }
            DISPATCHED(filter_rows, rows, across, width, channels, outs);
        }
        const int16_t *weights = down->weights + (size_t)y * (size_t)down->taps;
        DISPATCHED(blend_rows, ring, down->firsts[y], weights, down->taps, down->precision, size, out);
    }
    free(memory);
    return NULL;
}

static int is_valid(Axis axis) { /* written so that NaN fails */
    return fabs(axis.start) <= MAX_SIDE && axis.extent >= 0.0625 && axis.extent <= MAX_SIDE && axis.resized > 0 &&
           axis.resized <= MAX_SIDE && axis.first >= 0 && axis.count > 0 && axis.count <= axis.resized - axis.first;
}

Error resize_image(Image source, Axis rows, Axis columns, int bicubic, uint8_t *out) {
    if (!is_valid(rows) || !is_valid(columns) || source.width > MAX_SIDE || rows.mirror_before || rows.mirror_after)
        return "the resize's sizes are out of range";
    if (is_copy(rows) && is_copy(columns)) return copy(source, rows, columns, out);
    Filter down = {0}, across = {0};
    Error error = make_filter(rows, source.height, bicubic, &down);
    if (!error) error = make_filter(columns, source.width, bicubic, &across);
    if (!error) error = apply_filters(source, &down, rows.count, &across, columns.count, out);
    free(down.firsts);
    free(across.firsts);
    return error;
}
