/* Pillow's and torchvision's sharpness, which smooth alike and blend differently.
 * The image is one flat run of values, whose neighbours lie a pixel apart. */
#include <string.h>

#include "steps.h"

enum { PIECE = 3 * BLOCK };

INLINE void blend_like_torch(const uint8_t *smooth, const uint8_t *in, float weight, int count, uint8_t *out) {
    float values[PIECE];
    for (int i = 0; i < count; i++) /* vectorised */
        values[i] = clamp(FUSED((float)(smooth[i] - in[i]), weight, (float)in[i]), 0, 255);
    to_levels(values, count, out);
}

INLINE void sharpen(Image image, double factor, int like_torch, uint8_t *out) {
    ptrdiff_t size = (ptrdiff_t)row_size(image), c = image.channels, stop = (image.height - 1) * size - c;
    Blend blend = make_blend(factor);
    uint16_t columns[PIECE + 6];
    uint8_t smooth[PIECE];
    for (ptrdiff_t at = size + c; at < stop; at += PIECE) {
        const uint8_t *in = image.data + at;
        int count = (int)MIN(stop - at, PIECE);
        for (ptrdiff_t i = -c; i < count + c; i++) /* vectorised */
            columns[i + c] = (uint16_t)(in[i - size] + in[i] + in[i + size]);
        /* A thirteenth is never near a half, so integers round as their floats do. */
        for (ptrdiff_t i = 0; i < count; i++) /* vectorised */
            smooth[i] = (uint8_t)((uint16_t)(columns[i] + columns[i + c] + columns[i + 2 * c] + 4 * in[i] + 6) / 13);
        if (like_torch) blend_like_torch(smooth, in, (float)(1.0 - factor), count, out + at);
        else blend_levels(smooth, in, blend, count, out + at);
    }
}
AVX2_COPY(sharpen, (Image image, double factor, int like_torch, uint8_t *out), (image, factor, like_torch, out))

void sharpness(Image image, double factor, int like_torch, uint8_t *out) {
    DISPATCHED(sharpen, image, factor, like_torch, out);
    /* The outermost pixels stay. */
    size_t size = row_size(image), c = (size_t)image.channels, last = (image.height - 1) * size;
    memcpy(out, image.data, size);
    memcpy(out + last, image.data + last, size);
    for (size_t at = size; at <= last; at += size)
        for (size_t i = at - c; i < at + c; i++) out[i] = image.data[i];
}
