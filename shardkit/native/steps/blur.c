/* torchvision's sharpness and Gaussian blur. A row is a flat run of values, whose neighbours lie a pixel apart. */
#include <stdlib.h>
#include <string.h>

#include "steps.h"

INLINE void sharpen(Image image, float weight, uint8_t *out) {
    enum { PIECE = 3 * BLOCK };
    ptrdiff_t size = (ptrdiff_t)row_size(image), c = image.channels;
    uint16_t columns[PIECE + 6];
    int16_t change[PIECE];
    float values[PIECE];
    for (ptrdiff_t y = 1; y < image.height - 1; y++)
        for (ptrdiff_t x = c; x < size - c; x += PIECE) {
            const uint8_t *in = image.data + y * size + x;
            int count = (int)MIN(size - c - x, PIECE);
            for (ptrdiff_t i = -c; i < count + c; i++) /* vectorised */
                columns[i + c] = (uint16_t)(in[i - size] + in[i] + in[i + size]);
            /* A thirteenth is never near a half, so integers round as torch's floats do. */
            for (ptrdiff_t i = 0; i < count; i++) { /* vectorised */
                uint16_t sum = (uint16_t)(columns[i] + columns[i + c] + columns[i + 2 * c] + 4 * in[i] + 6);
                change[i] = (int16_t)(sum / 13 - in[i]);
            }
            for (int i = 0; i < count; i++) /* vectorised */
                values[i] = clamp(FUSED((float)change[i], weight, (float)in[i]), 0, 255);
            to_levels(values, count, out + y * size + x);
        }
}
AVX2_COPY(sharpen, (Image image, float weight, uint8_t *out), (image, weight, out))

Error sharpness(Image image, double factor, uint8_t *out) {
    if (!(factor >= 0 && factor <= 1e30)) return "a factor must be from 0 to 1e30";
    memcpy(out, image.data, pixel_count(image) * image.channels); /* The outermost pixels stay. */
    DISPATCHED(sharpen, image, (float)(1.0 - factor), out);
    return NULL;
}

/* weights[k] is for both pixels at a distance of k. */
typedef struct { float *weights; int radius; } Taps;

enum { STRIP = 64 }; /* The sums that stay in registers. Rows are padded to whole strips. */

/* Leaves out the far taps, which together move a value by less than a float's rounding does. */
static Taps gaussian_taps(int radius, double sigma, float *weights) {
    double total = 1;
    int kept = 0;
    weights[0] = 1;
    for (int k = 1; k <= radius; k++) {
        double weight = exp(-0.5 * (k / sigma) * (k / sigma));
        if (weight < 2e-7 * total) break;
        weights[kept = k] = (float)weight;
        total += 2 * weight;
    }
    for (int k = 0; k <= kept; k++) weights[k] = (float)(weights[k] / total);
    return (Taps){weights, kept};
}

/* lines[k], for k from -radius to radius, holds the values at that distance. */
INLINE void convolve(const float *const *lines, Taps taps, size_t size, int round, float *__restrict out) {
    for (size_t x = 0; x < size; x += STRIP) {
        float sums[STRIP];
        for (int i = 0; i < STRIP; i++) sums[i] = lines[0][x + i] * taps.weights[0];
        for (int k = 1; k <= taps.radius; k++) {
            const float *before = lines[-k] + x, *after = lines[k] + x, weight = taps.weights[k];
            for (int i = 0; i < STRIP; i++) sums[i] = FUSED(before[i] + after[i], weight, sums[i]); /* vectorised */
        }
        for (int i = 0; i < STRIP; i++) out[x + i] = round ? MIN(rounded(sums[i]), 255.0f) : sums[i];
    }
}

INLINE int reflected(int i, int length) { return i < 0 ? -i : i < length ? i : 2 * (length - 1) - i; }

typedef struct { Taps across, down; size_t stride; float *ring, *row; const float **lines; } Blur;

/* `ring` holds the last rows as floats, and `row` one row that is blurred downwards, between its reflections. */
INLINE void blur_rows(Image image, const Blur *b, uint8_t *out) {
    size_t size = row_size(image);
    int c = image.channels, reach = b->down.radius, slots = 2 * reach + 1;
    float *result = b->ring + slots * b->stride;
    for (int y = 0, read = 0; y < image.height; y++) {
        for (; read < image.height && read <= y + reach; read++) {
            const uint8_t *in = image.data + read * size;
            float *__restrict line = b->ring + read % slots * b->stride;
            for (size_t i = 0; i < size; i++) line[i] = in[i]; /* vectorised */
        }
        for (int k = -reach; k <= reach; k++) b->lines[k] = b->ring + reflected(y + k, image.height) % slots * b->stride;
        convolve(b->lines, b->down, size, 0, b->row);
        float *first = b->row, *last = b->row + size - c;
        for (int k = c; k <= b->across.radius * c; k += c)
            for (int i = 0; i < c; i++) first[i - k] = first[i + k], last[i + k] = last[i - k];
        for (int k = -b->across.radius; k <= b->across.radius; k++) b->lines[k] = b->row + k * c;
        convolve(b->lines, b->across, size, 1, result);
        to_levels(result, (int)size, out + y * size);
    }
}
AVX2_COPY(blur_rows, (Image image, const Blur *b, uint8_t *out), (image, b, out))

Error gaussian_blur(Image image, const int kernel_size[2], const double sigma[2], uint8_t *out) {
    for (int axis = 0; axis < 2; axis++) {
        if (kernel_size[axis] < 1 || kernel_size[axis] % 2 == 0) return "a kernel's size must be odd and positive";
        if (kernel_size[axis] / 2 >= (axis ? image.height : image.width)) return "the kernel is too large for the image";
        if (!(sigma[axis] >= 1e-9 && sigma[axis] <= 1e30)) return "a sigma must be from 1e-9 to 1e30";
    }
    size_t radius = (size_t)MAX(kernel_size[0], kernel_size[1]) / 2;
    float *weights = malloc(2 * (radius + 1) * sizeof(float)), *floats = NULL;
    const float **lines = malloc((2 * radius + 1) * sizeof(float *));
    if (weights && lines) {
        Blur b;
        b.across = gaussian_taps(kernel_size[0] / 2, sigma[0], weights);
        b.down = gaussian_taps(kernel_size[1] / 2, sigma[1], weights + radius + 1);
        b.lines = lines + radius;
        b.stride = (row_size(image) + STRIP - 1) / STRIP * STRIP + 16; /* Not all rows in the same sets of the cache. */
        size_t margin = ((size_t)b.across.radius * 3 + 15) / 16 * 16, rows = 2 * (size_t)b.down.radius + 2;
        uint64_t count = (uint64_t)(rows + 1) * b.stride + 2 * margin + 16;
        if (count <= SIZE_MAX / sizeof(float) && (floats = calloc((size_t)count, sizeof(float)))) {
            b.ring = floats + (64 - (uintptr_t)floats % 64) / sizeof(float);
            b.row = b.ring + rows * b.stride + margin;
            DISPATCHED(blur_rows, image, &b, out);
        }
    }
    Error error = floats ? NULL : NO_MEMORY;
    free(floats);
    free((void *)lines);
    free(weights);
    return error;
}
