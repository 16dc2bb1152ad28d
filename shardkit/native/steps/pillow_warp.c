/* Pillow's affine transforms. Pillow drops an interpolated result's fraction, and round shears put many
 * results on a whole number, so only doubles in Pillow's order of operations give its bytes. */
#include <stdlib.h>
#include <string.h>

#include "../pixels/gather.h"
#include "warp.h"

enum { MARGIN = 2 }; /* as far as a bicubic reads */

typedef struct { double channel[3][RUN]; } Values;

/* `taps` are the n words around a point, `step` apart. The point lies `d` past the first of the middle two. */
INLINE double between_bytes(const uint32_t *taps, ptrdiff_t step, int n, int shift, double d) {
    int a = taps[0] >> shift & 255, b = taps[step] >> shift & 255;
    if (n == 2) return a + (b - a) * d;
    int c = taps[2 * step] >> shift & 255, e = taps[3 * step] >> shift & 255, cube = (b - a) + (e - c);
    return b + d * ((c - a) + d * ((a - b - cube) + d * cube));
}

/* The taps of one point start `pitch` after those of the last. */
INLINE void interpolate(const uint32_t *taps, ptrdiff_t pitch, ptrdiff_t step, int n, const double *d, int count,
                        Values *__restrict out) {
    for (ptrdiff_t i = 0; i < count; i++) { /* vectorised */
        out->channel[0][i] = between_bytes(taps + pitch * i, step, n, 0, d[i]);
        out->channel[1][i] = between_bytes(taps + pitch * i, step, n, 8, d[i]);
        out->channel[2][i] = between_bytes(taps + pitch * i, step, n, 16, d[i]);
    }
}

/* Into the first row. */
INLINE void interpolate_rows(Values *rows, int n, const double *d, int count, int channels) {
    for (int k = 0; k < channels; k++)
        for (int i = 0; i < count; i++) { /* vectorised */
            double a = rows[0].channel[k][i], b = rows[1].channel[k][i];
            if (n == 2) {
                rows[0].channel[k][i] = a + (b - a) * d[i];
            } else {
                double c = rows[2].channel[k][i], e = rows[3].channel[k][i];
                rows[0].channel[k][i] = b + d[i] * ((c - a) + d[i] * ((2 * (a - b) + c - e) + d[i] * (b - a - c + e)));
            }
        }
}

INLINE uint32_t level(double value) { return (uint32_t)to_level((int)value); }

/* Leaves each coordinate's fraction in its place, adds its pixel to `offsets`, and says whether any has a fraction. */
INLINE int to_fractions(double *places, int count, int step, int *offsets) {
    uint64_t bits = 0;
    for (int i = 0; i < count; i++) { /* vectorised */
        double place = places[i] - 0.5, nearest = (place + 6755399441055744.0) - 6755399441055744.0;
        double pixel = nearest - (nearest > place ? 1.0 : 0.0);
        union { double value; uint64_t bits; } fraction = {place - pixel};
        offsets[i] += (int)pixel * step;
        places[i] = fraction.value;
        bits |= fraction.bits;
    }
    return bits != 0;
}

/* A shear or a shift along one axis has no fraction along the other, and needs one interpolation in five. */
INLINE void sample(const Source *s, int n, double *xs, double *ys, int count, int channels, uint32_t *out) {
    int offsets[RUN], stride = s->stride, before = n / 2 - 1;
    memset(offsets, 0, count * sizeof(int));
    int across = to_fractions(xs, count, 1, offsets), down = to_fractions(ys, count, stride, offsets);
    uint32_t taps[4 * RUN];
    Values rows[4];
    if (across && down) {
        for (int row = 0; row < n; row++) {
            const uint32_t *words = s->words + (row - before) * stride - before;
            for (ptrdiff_t i = 0; i < count; i++) memcpy(taps + n * i, words + offsets[i], n * sizeof(uint32_t));
            interpolate(taps, n, 1, n, xs, count, rows + row);
        }
        interpolate_rows(rows, n, ys, count, channels);
    } else {
        ptrdiff_t step = across ? 1 : stride;
        const uint32_t *words = s->words - before * step;
        int scattered = 0;
        for (int i = 0; i < count; i++) scattered |= offsets[i] - offsets[0] - i; /* vectorised */
        if (scattered)
            for (ptrdiff_t i = 0; i < count; i++)
                for (ptrdiff_t k = 0; k < n; k++) taps[k * RUN + i] = words[offsets[i] + k * step];
        interpolate(scattered ? taps : words + offsets[0], 1, scattered ? RUN : step, n, across ? xs : ys, count, rows);
    }
    for (int i = 0; i < count; i++) /* vectorised */
        out[i] = level(rows->channel[0][i]) | level(rows->channel[1][i]) << 8 | level(rows->channel[2][i]) << 16;
}

INLINE int is_inside(const Source *s, int column, int row) {
    double x = source_place(s->matrix, column, row), y = source_place(s->matrix + 3, column, row);
    return x >= 0 && x < s->width && y >= 0 && y < s->height;
}

INLINE void transform_run(const Source *s, int x, int y, int count, int channels, uint32_t *words) {
    double xs[RUN], ys[RUN];
    int doubtful[RUN];
    uint32_t exact[RUN];
    if (!(count = estimate(s, x, y, count, words, doubtful))) return;
    for (; count % 8; count++) doubtful[count] = doubtful[0]; /* A whole vector costs less than a part of one. */
    for (int i = 0; i < count; i++) { /* vectorised */
        xs[i] = source_place(s->matrix, x + doubtful[i], y);
        ys[i] = source_place(s->matrix + 3, x + doubtful[i], y);
    }
    if (MAX(s->taps_across, s->taps_down) == 4) sample(s, 4, xs, ys, count, channels, exact);
    else sample(s, 2, xs, ys, count, channels, exact);
    for (int i = 0; i < count; i++) words[doubtful[i]] = exact[i];
}

INLINE void transform_rows(const Source *s, Image out) {
    uint32_t words[RUN + 8];
    for (int y = 0; y < out.height; y++)
        for (int x = 0; x < out.width; x += RUN) {
            int count = MIN(out.width - x, RUN), first = 0, last = count;
            /* Rounding keeps a line's points in order, so all that lie between two inside are inside. */
            while (first < last && !is_inside(s, x + first, y)) first++;
            while (first < last && !is_inside(s, x + last - 1, y)) last--;
            transform_run(s, x + first, y, last - first, out.channels, words + first);
            for (int i = 0; i < first; i++) words[i] = s->fill;
            for (int i = last; i < count; i++) words[i] = s->fill;
            from_words(words, count, out.channels, out.data + y * row_size(out) + (size_t)x * out.channels);
        }
}
AVX2_COPY(transform_rows, (const Source *s, Image out), (s, out))

/* `fixed` is the matrix in fixed point. The word before the first is the fill. */
INLINE void nearest_rows(const Source *s, const uint32_t fixed[6], Image out) {
    uint32_t f[6], words[BLOCK], width = (uint32_t)s->width, height = (uint32_t)s->height;
    memcpy(f, fixed, sizeof f);
    int offsets[BLOCK], stride = s->stride;
    for (int row = 0; row < out.height; row++)
        for (int column = 0; column < out.width; column += BLOCK) {
            int count = MIN(out.width - column, BLOCK);
            uint32_t x = f[0] * column + f[1] * row + f[2], y = f[3] * column + f[4] * row + f[5];
            for (int i = 0; i < count; i++, x += f[0], y += f[3]) { /* vectorised */
                uint32_t left = (uint32_t)((int32_t)x >> 16), top = (uint32_t)((int32_t)y >> 16);
                offsets[i] = (int32_t)(top * stride + left) | -((left >= width) | (top >= height));
            }
            for (int i = 0; i < count; i++) words[i] = s->words[offsets[i]];
            from_words(words, count, out.channels, out.data + row * row_size(out) + (size_t)column * out.channels);
        }
}
AVX2_COPY(nearest_rows, (const Source *s, const uint32_t fixed[6], Image out), (s, fixed, out))

static Error scale_nearest(Image image, const double *m, const uint8_t fill[3], Image out) {
    int32_t *from = malloc(((size_t)out.height + out.width) * sizeof(int32_t));
    if (!from) return NO_MEMORY;
    Lookup rows = {from, out.height, image.height}, columns = {from + out.height, out.width, image.width};
    scaled_axis(m[4], m[5], out.height, image.height, from);
    scaled_axis(m[0], m[2], out.width, image.width, from + out.height);
    gather(image.data, rows, columns, (Span){fill, (size_t)out.channels}, out.data);
    free(from);
    return NULL;
}

Error pillow_warp(Image image, const Warp *how, Image out) {
    const double *m = how->matrix;
    uint8_t fill[3] = {(uint8_t)how->fill[0], (uint8_t)how->fill[1], (uint8_t)how->fill[2]};
    int taps = how->resample == BICUBIC ? 4 : 2, stride = image.width + 2 * MARGIN;
    Source s = {NULL, stride, image.height, image.width, taps, taps, m, 0};
    if (m[0] == 1 && m[1] == 0 && m[2] == floor(m[2])) s.taps_across = 1;
    if (m[3] == 0 && m[4] == 1 && m[5] == floor(m[5])) s.taps_down = 1;
    if (s.taps_across == 1 && s.taps_down == 1) {
        paste(image, -(int)m[5], -(int)m[2], fill, out);
        return NULL;
    }
    if (how->resample == NEAREST && m[1] == 0 && m[3] == 0) return scale_nearest(image, m, fill, out);
    uint32_t fixed[6];
    Error error = how->resample == NEAREST ? to_fixed_point(m, out, fixed) : NULL;
    if (error) return error;

    /* A word more, since the estimate loads four whatever the taps. */
    uint32_t *words = malloc(((size_t)stride * (image.height + 2 * MARGIN) + 1) * sizeof(uint32_t));
    if (!words) return NO_MEMORY;
    for (int y = -MARGIN; y < image.height + MARGIN; y++) {
        uint32_t *line = words + (size_t)(y + MARGIN) * stride + MARGIN;
        const uint8_t *row = image.data + MIN(MAX(y, 0), image.height - 1) * row_size(image);
        to_words(row, image.width, image.channels, EXPONENT, line);
        for (int x = 0; x < MARGIN; x++) line[-1 - x] = line[0], line[image.width + x] = line[image.width - 1];
    }
    s.words = words + MARGIN * stride + MARGIN;
    to_words(fill, 1, 3, 0, &s.fill);
    if (how->resample == NEAREST) {
        words[MARGIN * stride + MARGIN - 1] = s.fill;
        DISPATCHED(nearest_rows, &s, fixed, out);
    } else {
        DISPATCHED(transform_rows, &s, out);
    }
    free(words);
    return NULL;
}
