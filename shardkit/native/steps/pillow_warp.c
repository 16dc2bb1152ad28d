/* Pillow's bilinear and bicubic affine transforms. Pillow drops a result's fraction, and round shears put many
 * results on a whole number, so only doubles in Pillow's order of operations give its bytes. */
#include <stdlib.h>
#include <string.h>

#include "steps.h"

enum { BORDER = 2, RUN = 128 }; /* The border repeats the edge, as far as a bicubic reads. */

typedef struct { const uint32_t *words; int stride, height, width; const double *matrix; uint32_t fill; } Source;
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
    int offsets[RUN] = {0}, stride = s->stride, before = n / 2 - 1;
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

INLINE int is_inside(const Source *s, double x, double y) { return x >= 0 && x < s->width && y >= 0 && y < s->height; }

INLINE void transform_rows(const Source *s, int bicubic, Image out) {
    const double *m = s->matrix;
    double xs[RUN], ys[RUN];
    uint32_t words[RUN];
    for (int row = 0; row < out.height; row++)
        for (int column = 0; column < out.width; column += RUN) {
            int count = MIN(out.width - column, RUN), first = 0, last = count;
            for (int i = 0; i < count; i++) { /* vectorised */
                xs[i] = m[0] * (column + i + 0.5) + m[1] * (row + 0.5) + m[2];
                ys[i] = m[3] * (column + i + 0.5) + m[4] * (row + 0.5) + m[5];
            }
            /* Rounding keeps a line's points in order, so all that lie between two inside are inside. */
            while (first < last && !is_inside(s, xs[first], ys[first])) words[first++] = s->fill;
            while (first < last && !is_inside(s, xs[last - 1], ys[last - 1])) words[--last] = s->fill;
            if (bicubic) sample(s, 4, xs + first, ys + first, last - first, out.channels, words + first);
            else sample(s, 2, xs + first, ys + first, last - first, out.channels, words + first);
            from_words(words, count, out.channels, out.data + row * row_size(out) + (size_t)column * out.channels);
        }
}
AVX2_COPY(transform_rows, (const Source *s, int bicubic, Image out), (s, bicubic, out))

Error pillow_warp(Image image, const double matrix[6], int bicubic, const uint8_t fill[3], Image out) {
    for (int i = 0; i < 6; i++)
        if (!(fabs(matrix[i]) <= 1e9)) return "the matrix must hold numbers from -1e9 to 1e9";
    int stride = image.width + 2 * BORDER;
    uint32_t *words = malloc((size_t)stride * (image.height + 2 * BORDER) * sizeof(uint32_t));
    if (!words) return NO_MEMORY;
    for (int y = -BORDER; y < image.height + BORDER; y++) {
        uint32_t *line = words + (size_t)(y + BORDER) * stride + BORDER;
        to_words(image.data + MIN(MAX(y, 0), image.height - 1) * row_size(image), image.width, image.channels, 0, line);
        for (int x = 0; x < BORDER; x++) line[-1 - x] = line[0], line[image.width + x] = line[image.width - 1];
    }
    Source s = {words + BORDER * stride + BORDER, stride, image.height, image.width, matrix, 0};
    to_words(fill, 1, 3, 0, &s.fill);
    DISPATCHED(transform_rows, &s, bicubic, out);
    free(words);
    return NULL;
}
