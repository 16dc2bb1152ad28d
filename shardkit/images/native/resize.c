/* Crop, antialiased resize and flip in one step, straight into the batch.
 *
 * The arithmetic is that of torch's uint8 kernel, so the bytes are too: 16-bit fixed-point weights, rows
 * first, then columns, with a rounding to uint8 after each. The loader checks this before it relies on it. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "native.h"

#if HAVE_AVX2
#include <immintrin.h>
#endif

#define MAX_SIDE (1 << 24)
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
    filter->firsts = calloc((size_t)axis.count, sizeof(int) + (size_t)filter->taps * sizeof(int16_t));
    if (!filter->firsts) {
        free(exact);
        return NO_MEMORY;
    }
    filter->weights = (int16_t *)(filter->firsts + axis.count);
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

static void blend_rows(const uint8_t *rows, size_t stride, const int16_t *weights, int taps, int precision,
                       size_t size, uint8_t *out) {
    for (size_t x = 0; x < size; x++) {
        int32_t sum = 1 << (precision - 1);
        for (int tap = 0; tap < taps; tap++) sum += rows[(size_t)tap * stride + x] * weights[tap];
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
/* The horizontal filter laid out for eight RGB pixels at a time. A vector holds pixels k and k + 4, and one
 * multiply takes two taps of each, so the table has: the eight byte offsets, then for each pair of taps and
 * each k, the two pixels' weights repeated across their halves. */
static int32_t *spread_filter(const Filter *filter, int count) {
    size_t groups = ((size_t)count + 7) / 8, pairs = (size_t)filter->taps / 2;
    int32_t *table = malloc(groups * (8 + 32 * pairs) * sizeof *table), *next = table;
    for (int x = 0; table && x < count; x += 8, next += 8 + 32 * pairs)
        for (int k = 0; k < 8; k++) {
            int pixel = MIN(x + k, count - 1);
            next[k] = 3 * filter->firsts[pixel];
            for (size_t pair = 0; pair < pairs; pair++) {
                int32_t two, *lanes = next + 8 + 32 * pair + 8 * (k % 4) + 4 * (k / 4);
                memcpy(&two, filter->weights + 2 * ((size_t)pixel * pairs + pair), 4);
                lanes[0] = lanes[1] = lanes[2] = lanes[3] = two;
            }
        }
    return table;
}

#define LOAD(pointer) _mm256_loadu_si256((const __m256i *)(pointer))
#define BOTH_HALVES(...) _mm256_setr_epi8(__VA_ARGS__, __VA_ARGS__)

AVX2 static inline __attribute__((always_inline)) void filter_rgb_pairs(const uint8_t *row, const int32_t *table,
                                                                       int count, int pairs, int precision,
                                                                       uint8_t *out) {
    const __m256i first_two = BOTH_HALVES(0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1);
    const __m256i next_two = BOTH_HALVES(6, -1, 9, -1, 7, -1, 10, -1, 8, -1, 11, -1, -1, -1, -1, -1);
    const __m256i compact = BOTH_HALVES(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1);
    const __m256i half = _mm256_set1_epi32(1 << (precision - 1)), shift = _mm256_set1_epi32(precision);
    for (int x = 0; x < count; x += 8, table += 8 + 32 * pairs, out += 24) {
        __m256i sums[4] = {half, half, half, half};
        for (int pair = 0; pair < pairs; pair += 2)
            for (int k = 0; k < 4; k++) {
                const uint8_t *from = row + 6 * pair;
                const int32_t *weights = table + 8 + 32 * pair + 8 * k;
                __m256i pixels = _mm256_inserti128_si256(
                    _mm256_castsi128_si256(_mm_loadu_si128((const __m128i *)(from + table[k]))),
                    _mm_loadu_si128((const __m128i *)(from + table[k + 4])), 1);
                __m256i part = _mm256_madd_epi16(_mm256_shuffle_epi8(pixels, first_two), LOAD(weights));
                if (pair + 1 < pairs)
                    part = _mm256_add_epi32(
                        part, _mm256_madd_epi16(_mm256_shuffle_epi8(pixels, next_two), LOAD(weights + 32)));
                sums[k] = _mm256_add_epi32(sums[k], part);
            }
        for (int k = 0; k < 4; k++) sums[k] = _mm256_srav_epi32(sums[k], shift);
        __m256i bytes = _mm256_shuffle_epi8(
            _mm256_packus_epi16(_mm256_packs_epi32(sums[0], sums[1]), _mm256_packs_epi32(sums[2], sums[3])), compact);
        _mm_storeu_si128((__m128i *)out, _mm256_castsi256_si128(bytes));
        _mm_storeu_si128((__m128i *)(out + 12), _mm256_extracti128_si256(bytes, 1));
    }
}

/* Reads up to 16 bytes past the last tap, and writes up to 32 past the last pixel. */
AVX2 static void filter_rgb_row(const uint8_t *row, const int32_t *table, int count, const Filter *filter,
                                uint8_t *out) {
    switch (filter->taps) { /* The usual sizes, as constants for the compiler to unroll. */
    case 2: filter_rgb_pairs(row, table, count, 1, filter->precision, out); break;
    case 4: filter_rgb_pairs(row, table, count, 2, filter->precision, out); break;
    case 6: filter_rgb_pairs(row, table, count, 3, filter->precision, out); break;
    default: filter_rgb_pairs(row, table, count, filter->taps / 2, filter->precision, out);
    }
}

/* `size` is at least 32. */
AVX2 static void blend_rows_avx2(const uint8_t *rows, size_t stride, const int16_t *weights, int taps,
                                 int precision, size_t size, uint8_t *out) {
    const __m256i half = _mm256_set1_epi32(1 << (precision - 1)), shift = _mm256_set1_epi32(precision);
    const __m256i zero = _mm256_setzero_si256();
    for (size_t next = 0; next < size; next += 32) {
        size_t x = MIN(next, size - 32);
        __m256i sums[4] = {half, half, half, half};
        const uint8_t *upper = rows + x;
        for (int tap = 0; tap < taps; tap += 2, upper += 2 * stride) {
            int32_t two;
            memcpy(&two, weights + tap, 4);
            __m256i pair = _mm256_set1_epi32(two), a = LOAD(upper), b = LOAD(upper + stride);
            __m256i mixed[2] = {_mm256_unpacklo_epi8(a, b), _mm256_unpackhi_epi8(a, b)};
            for (int k = 0; k < 2; k++) {
                sums[2 * k] =
                    _mm256_add_epi32(sums[2 * k], _mm256_madd_epi16(_mm256_unpacklo_epi8(mixed[k], zero), pair));
                sums[2 * k + 1] =
                    _mm256_add_epi32(sums[2 * k + 1], _mm256_madd_epi16(_mm256_unpackhi_epi8(mixed[k], zero), pair));
            }
        }
        for (int k = 0; k < 4; k++) sums[k] = _mm256_srav_epi32(sums[k], shift);
        _mm256_storeu_si256((__m256i *)(out + x), _mm256_packus_epi16(_mm256_packs_epi32(sums[0], sums[1]),
                                                                      _mm256_packs_epi32(sums[2], sums[3])));
    }
}

AVX2 static void mirror_rgb_row(const uint8_t *row, int count, uint8_t *out) {
    const __m128i reverse = _mm_setr_epi8(13, 14, 15, 10, 11, 12, 7, 8, 9, 4, 5, 6, 1, 2, 3, -1);
    for (; count > 5; count -= 5, out += 15) /* Five pixels a step; the sixth absorbs the spare byte. */
        _mm_storeu_si128((__m128i *)out,
                         _mm_shuffle_epi8(_mm_loadu_si128((const __m128i *)(row + 3 * count - 16)), reverse));
    mirror_row(row, count, 3, out);
}
#else
#define spread_filter(...) NULL
#define filter_rgb_row(...) abort()
#define blend_rows_avx2(...) abort()
#define mirror_rgb_row(...) abort()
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
        else if (channels == 3 && cpu_has_avx2()) mirror_rgb_row(row, columns.count, out);
        else mirror_row(row, columns.count, channels, out);
    }
    return NULL;
}

static Error apply_filters(Image source, const Filter *down, int height, const Filter *across, int width,
                           uint8_t *out) {
    int avx2 = cpu_has_avx2(), channels = source.channels;
    size_t size = (size_t)width * (size_t)channels, stride = (size + 63) & ~(size_t)31;
    size_t row_size = (size_t)source.width * (size_t)channels, source_size = row_size * (size_t)source.height;
    size_t reach = row_size + (size_t)across->taps * (size_t)channels + 16, used = (size_t)(down->stop - down->start);
    uint8_t *between = malloc((used + (size_t)down->taps) * stride + reach);
    if (!between) return NO_MEMORY;
    uint8_t *padded = between + (used + (size_t)down->taps) * stride;
    memset(between + used * stride, 0, (size_t)down->taps * stride + reach);
    int32_t *table = avx2 && channels == 3 ? spread_filter(across, width) : NULL;

    for (size_t y = 0; y < used; y++) {
        size_t offset = ((size_t)down->start + y) * row_size;
        const uint8_t *row = source.data + offset;
        if (offset + reach > source_size) row = memcpy(padded, row, row_size); /* Weightless taps overrun. */
        if (table) filter_rgb_row(row, table, width, across, between + y * stride);
        else filter_row(row, across, width, channels, between + y * stride);
    }
    for (int y = 0; y < height; y++, out += size) {
        const uint8_t *rows = between + (size_t)(down->firsts[y] - down->start) * stride;
        const int16_t *weights = down->weights + (size_t)y * (size_t)down->taps;
        if (avx2 && size >= 32) blend_rows_avx2(rows, stride, weights, down->taps, down->precision, size, out);
        else blend_rows(rows, stride, weights, down->taps, down->precision, size, out);
    }
    free(table);
    free(between);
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
