/* torchvision's Gaussian blur. A row is a flat run of values, whose neighbours lie a pixel apart. */
#include <stdlib.h>

#include "steps.h"

enum { STRIP = 64 }; /* The sums that stay in registers. Rows are padded to whole strips. */
enum { BAND = 8 };   /* The rows that a strip goes down while what it reads is in the first cache. */

/* One strip from `x`. lines[k], for k from -radius to radius, holds the values at that distance. */
INLINE void convolve(const float *const *lines, Taps taps, size_t x, int round, float *__restrict out) {
    float sums[STRIP];
    for (int i = 0; i < STRIP; i++) sums[i] = lines[0][x + i] * taps.weights[0];
    /* GCC would interleave the turns of a loop that it can count, and no longer vectorise the one inside. */
    for (ptrdiff_t k = 1; taps.weights[k] > 0; k++) {
        const float *before = lines[-k] + x, *after = lines[k] + x, weight = taps.weights[k];
        for (int i = 0; i < STRIP; i++) sums[i] = FUSED(before[i] + after[i], weight, sums[i]); /* vectorised */
    }
    /* As a bare copy, GCC would take the sums through memory. */
    for (int i = 0; i < STRIP; i++) out[x + i] = MIN(round ? rounded(sums[i]) : sums[i], 255.0f);
}

INLINE int reflected(int i, int length) { return i < 0 ? -i : i < length ? i : 2 * (length - 1) - i; }

/* `ring` holds the last rows as floats, and then one result. `band` holds rows that are blurred downwards, each
 * between its reflections. */
typedef struct { Taps across, down; size_t stride; float *ring, *band; const float **lines; } Blur;

INLINE void blur_across(const Blur *b, float *row, size_t size, int c, float *result) {
    float *last = row + size - c;
    for (int k = c; k <= b->across.radius * c; k += c)
        for (int i = 0; i < c; i++) row[i - k] = row[i + k], last[i + k] = last[i - k];
    for (int k = -b->across.radius; k <= b->across.radius; k++) b->lines[k] = row + k * c;
    for (size_t x = 0; x < size; x += STRIP) convolve(b->lines, b->across, x, 1, result);
}

INLINE void blur_rows(Image image, const Blur *b, uint8_t *out) {
    size_t size = row_size(image);
    int reach = b->down.radius, slots = 2 * reach + BAND;
    float *result = b->ring + slots * b->stride;
    for (int top = 0, read = 0; top < image.height; top += BAND) {
        int rows = MIN(image.height - top, BAND);
        for (; read < image.height && read < top + rows + reach; read++) {
            const uint8_t *in = image.data + read * size;
            float *__restrict line = b->ring + read % slots * b->stride;
            for (size_t i = 0; i < size; i++) line[i] = in[i]; /* vectorised */
        }
        for (int k = -reach; k < rows + reach; k++)
            b->lines[k] = b->ring + reflected(top + k, image.height) % slots * b->stride;
        for (size_t x = 0; x < size; x += STRIP)
            for (int y = 0; y < rows; y++) convolve(b->lines + y, b->down, x, 0, b->band + y * b->stride);
        for (int y = 0; y < rows; y++) {
            blur_across(b, b->band + y * b->stride, size, image.channels, result);
            to_levels(result, (int)size, out + (top + y) * size);
        }
    }
}
AVX2_COPY(blur_rows, (Image image, const Blur *b, uint8_t *out), (image, b, out))

Error torch_blur(Image image, const int kernel_size[2], const double sigma[2], uint8_t *out) {
    size_t radius = (size_t)MAX(kernel_size[0], kernel_size[1]) / 2;
    float *weights = malloc(2 * (radius + 2) * sizeof(float)), *floats = NULL;
    const float **lines = malloc((2 * radius + BAND) * sizeof(float *));
    if (weights && lines) {
        Blur b;
        b.across = gaussian_taps(kernel_size[0] / 2, sigma[0], weights);
        b.down = gaussian_taps(kernel_size[1] / 2, sigma[1], weights + radius + 2);
        b.lines = lines + radius;
        size_t margin = ((size_t)b.across.radius * 3 + 15) / 16 * 16, rows = 2 * (size_t)b.down.radius + BAND + 1;
        /* An odd number of cache lines, so that the rows spread over the cache's sets. */
        b.stride = ((row_size(image) + STRIP - 1) / STRIP * STRIP + 2 * margin) | 16;
        uint64_t count = (uint64_t)(rows + BAND) * b.stride + 16;
        if (count <= SIZE_MAX / sizeof(float) && (floats = calloc((size_t)count, sizeof(float)))) {
            b.ring = floats + (64 - (uintptr_t)floats % 64) / sizeof(float);
            b.band = b.ring + rows * b.stride + margin;
            DISPATCHED(blur_rows, image, &b, out);
        }
    }
    Error error = floats ? NULL : NO_MEMORY;
    free(floats);
    free((void *)lines);
    free(weights);
    return error;
}
