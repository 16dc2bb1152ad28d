/* torchvision's affine warp: its grid and torch's grid_sample, in their order of float32 operations.
 * A block of a row takes three loops: find each pixel's source, fetch it, and blend. Only the fetch is scalar. */
#include <stdlib.h>
#include <string.h>

#include "steps.h"

enum { BORDER = 2 }; /* Both pixels of a pair that lies outside the image fall in it. */

/* Along one axis of the source. A place on the grid runs from -1 to 1. */
typedef struct { float per_x, per_y, offset, half, size; } GridAxis;
typedef struct { const uint32_t *words; int stride; GridAxis x, y; float fill[3]; const Warp *how; } Source;

static GridAxis grid_axis(const double *row, int size) {
    float half = 0.5f * (float)size;
    return (GridAxis){(float)row[0] / half, (float)row[1] / half, (float)row[2] / half, half, (float)size};
}

/* The source coordinates of `count` pixels from (x, y), which are counted from the output's centre. */
INLINE void locate(GridAxis a, float x, float y, int count, int fused, float *__restrict out) {
    for (int i = 0; i < count; i++) { /* vectorised */
        float across = (x + (float)i) * a.per_x;
        float place = (fused ? FUSED(y, a.per_y, across) : across + y * a.per_y) + a.offset;
        out[i] = clamp(FUSED(place + 1.0f, a.half, -0.5f), -BORDER, a.size);
    }
}

INLINE void sample_nearest(const Source *s, const float *xs, const float *ys, int count, int channels, uint8_t *out) {
    int offsets[BLOCK], stride = s->stride;
    uint32_t words[BLOCK];
    for (int i = 0; i < count; i++) offsets[i] = (int)rounded(ys[i]) * stride + (int)rounded(xs[i]); /* vectorised */
    for (int i = 0; i < count; i++) words[i] = s->words[offsets[i]];
    from_words(words, count, channels, out);
}

INLINE float blend(const uint32_t *upper, const uint32_t *lower, int shift, const float weights[4]) {
    float sum = (float)(int)(upper[0] >> shift & 255) * weights[0];
    sum = FUSED((float)(int)(upper[1] >> shift & 255), weights[1], sum);
    sum = FUSED((float)(int)(lower[0] >> shift & 255), weights[2], sum);
    return FUSED((float)(int)(lower[1] >> shift & 255), weights[3], sum);
}

INLINE void sample_bilinear(const Source *s, float *xs, float *ys, int count, int channels, uint8_t *out) {
    int offsets[BLOCK], stride = s->stride;
    uint32_t upper[2 * BLOCK], lower[2 * BLOCK];
    float inside[BLOCK];
    Planes p;
    for (int i = 0; i < count; i++) { /* vectorised */
        int column = (int)xs[i], row = (int)ys[i];
        column -= (float)column > xs[i], row -= (float)row > ys[i];
        offsets[i] = row * stride + column;
        xs[i] -= (float)column, ys[i] -= (float)row;
    }
    const uint32_t *words = s->words, *below = words + stride;
    for (ptrdiff_t i = 0; i < count; i++) {
        memcpy(upper + 2 * i, words + offsets[i], 8);
        memcpy(lower + 2 * i, below + offsets[i], 8);
    }
    for (ptrdiff_t i = 0; i < count; i++) { /* vectorised */
        float x = xs[i], y = ys[i], weights[4] = {(1 - y) * (1 - x), (1 - y) * x, y * (1 - x), y * x};
        p.channel[0][i] = blend(upper + 2 * i, lower + 2 * i, 0, weights);
        p.channel[1][i] = blend(upper + 2 * i, lower + 2 * i, 8, weights);
        p.channel[2][i] = blend(upper + 2 * i, lower + 2 * i, 16, weights);
        inside[i] = blend(upper + 2 * i, lower + 2 * i, 24, weights);
    }
    for (int c = 0; c < channels; c++) {
        float *values = p.channel[c], fill = s->fill[c];
        if (s->how->has_fill)
            for (int i = 0; i < count; i++) values[i] = rounded((values[i] - fill) * inside[i] + fill); /* vectorised */
        else
            for (int i = 0; i < count; i++) values[i] = rounded(values[i]); /* vectorised */
    }
    join(p.channel[0], p.channel[1], p.channel[2], count, channels, out);
}

INLINE void warp_rows(const Source *s, Image out) {
    float xs[BLOCK], ys[BLOCK];
    for (int row = 0; row < out.height; row++)
        for (int column = 0; column < out.width; column += BLOCK) {
            int count = MIN(out.width - column, BLOCK);
            float x = (float)column - 0.5f * (float)(out.width - 1), y = (float)row - 0.5f * (float)(out.height - 1);
            uint8_t *pixels = out.data + row * row_size(out) + (size_t)column * out.channels;
            if (s->how->fused_grid) locate(s->x, x, y, count, 1, xs), locate(s->y, x, y, count, 1, ys);
            else locate(s->x, x, y, count, 0, xs), locate(s->y, x, y, count, 0, ys);
            if (s->how->resample) sample_bilinear(s, xs, ys, count, out.channels, pixels);
            else sample_nearest(s, xs, ys, count, out.channels, pixels);
        }
}
AVX2_COPY(warp_rows, (const Source *s, Image out), (s, out))

/* Whether every output pixel lies so near a source pixel that blending gives just that pixel, or the fill. */
static int moves_whole_pixels(Image image, const Warp *how, Image out) {
    const double *m = how->matrix, *fill = how->fill;
    return m[0] == 1 && m[1] == 0 && m[2] == floor(m[2]) && m[3] == 0 && m[4] == 1 && m[5] == floor(m[5]) &&
           out.height == image.height && out.width == image.width && out.height + out.width <= 2048 &&
           fill[0] == floor(fill[0]) && fill[1] == floor(fill[1]) && fill[2] == floor(fill[2]);
}

Error torch_warp(Image image, const Warp *how, Image out) {
    int stride = image.width + 2 * BORDER;
    Source s = {NULL, stride, grid_axis(how->matrix, image.width), grid_axis(how->matrix + 3, image.height), {0}, how};
    uint32_t fill = 0;
    for (int c = 0; c < 3; c++) {
        s.fill[c] = (float)how->fill[c];
        if (how->has_fill) fill |= (uint32_t)rounded(s.fill[c]) << 8 * c;
    }
    if (moves_whole_pixels(image, how, out)) {
        uint8_t levels[3];
        from_words(&fill, 1, 3, levels);
        paste(image, -(int)how->matrix[5], -(int)how->matrix[2], levels, out);
        return NULL;
    }
    uint32_t border = how->resample ? 0 : fill;
    /* A word's fourth byte is 1 inside the image, and is blended into the share that is not fill. */
    uint32_t *words = malloc((size_t)stride * (image.height + 2 * BORDER) * sizeof(uint32_t));
    if (!words) return NO_MEMORY;
    for (int y = -BORDER; y < image.height + BORDER; y++) {
        uint32_t *line = words + (size_t)(y + BORDER) * stride + BORDER;
        if (y >= 0 && y < image.height)
            to_words(image.data + y * row_size(image), image.width, image.channels, 1, line);
        else
            for (int x = 0; x < image.width; x++) line[x] = border;
        for (int x = 0; x < BORDER; x++) line[-1 - x] = line[image.width + x] = border;
    }
    s.words = words + BORDER * stride + BORDER;
    DISPATCHED(warp_rows, &s, out);
    free(words);
    return NULL;
}
