/* The steps that only move pixels: crops, mirrors, quarter turns and borders. */
#include <string.h>

#include "steps.h"

/* `in` is the first pixel to copy, and `step` the bytes from it to the next. */
static void copy_row(const uint8_t *in, ptrdiff_t step, int count, int channels, uint8_t *out) {
    if (channels == 1) for (ptrdiff_t x = 0; x < count; x++) out[x] = in[x * step];
    else for (ptrdiff_t x = 0; x < count; x++) memcpy(out + 3 * x, in + x * step, 3);
}

#if HAVE_AVX2
AVX2 static void copy_row_avx2(const uint8_t *in, ptrdiff_t step, int count, int channels, uint8_t *out) {
    const __m128i reverse = _mm_setr_epi8(13, 14, 15, 10, 11, 12, 7, 8, 9, 4, 5, 6, 1, 2, 3, -1);
    if (channels == 3 && step == -3)
        for (; count > 5; count -= 5, in -= 15, out += 15) /* Five pixels a step; the sixth absorbs the spare byte. */
            _mm_storeu_si128((__m128i *)out, _mm_shuffle_epi8(_mm_loadu_si128((const __m128i *)(in - 13)), reverse));
    copy_row(in, step, count, channels, out);
}
#endif

void copy_pixels(const uint8_t *corner, ptrdiff_t down, ptrdiff_t across, Image out) {
    size_t size = row_size(out);
    for (ptrdiff_t y = 0; y < out.height; y++)
        if (across == out.channels) memcpy(out.data + y * size, corner + y * down, size);
        else DISPATCHED(copy_row, corner + y * down, across, out.width, out.channels, out.data + y * size);
}

void transpose(Image image, int method, Image out) {
    ptrdiff_t x = image.channels, y = (ptrdiff_t)row_size(image);
    const uint8_t *corner = image.data;
    if (method == FLIP_LEFT_RIGHT || method == ROTATE_90 || method == ROTATE_180 || method == TRANSVERSE)
        corner += (image.width - 1) * x, x = -x;
    if (method == FLIP_TOP_BOTTOM || method == ROTATE_180 || method == ROTATE_270 || method == TRANSVERSE)
        corner += (image.height - 1) * y, y = -y;
    if (swaps_axes(method)) copy_pixels(corner, x, y, out);
    else copy_pixels(corner, y, x, out);
}

void paste(Image image, int top, int left, const uint8_t fill[3], Image out) {
    size_t size = row_size(out), c = (size_t)out.channels;
    memcpy(out.data, fill, c);
    for (size_t done = c; done < size; done *= 2) memcpy(out.data + done, out.data, MIN(done, size - done));
    int first = MAX(left, 0), stop = MIN(left + image.width, out.width);
    for (int y = out.height - 1; y >= 0; y--) { /* The first row holds the fill until the end. */
        uint8_t *row = out.data + y * size;
        if (y) memcpy(row, out.data, size);
        if (y >= top && y - top < image.height && first < stop)
            memcpy(row + first * c, image.data + (y - top) * row_size(image) + (first - left) * c, (stop - first) * c);
    }
}
