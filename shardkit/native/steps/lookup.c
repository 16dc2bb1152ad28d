/* Turns a batch's levels into the items that a table holds for them, as ToTensor and Normalize come to. */
#include <string.h>

#include "steps.h"

/* One image from the pixel `first` on. `item` is a constant, so that each copy is one move. */
INLINE void look_up_items(const uint8_t *__restrict levels, Batch b, size_t first, const uint8_t *__restrict table,
                          size_t item, uint8_t *__restrict out) {
    if (b.channels == 1) {
        for (size_t i = first; i < b.pixels; i++) memcpy(out + i * item, table + levels[i] * item, item);
        return;
    }
    size_t step = b.planar ? item : 3 * item, plane = b.planar ? b.pixels * item : item;
    for (size_t i = first; i < b.pixels; i++)
        for (size_t c = 0; c < 3; c++)
            memcpy(out + i * step + c * plane, table + (256 * c + levels[3 * i + c]) * item, item);
}

static void look_up_image(const uint8_t *levels, Batch batch, size_t first, const uint8_t *table, uint8_t *out) {
    if (batch.item == 2) look_up_items(levels, batch, first, table, 2, out);
    else if (batch.item == 4) look_up_items(levels, batch, first, table, 4, out);
    else look_up_items(levels, batch, first, table, 8, out);
}

#if HAVE_AVX2
enum { UNCACHED = 1 << 19 }; /* The floats of this many pixels would only push other things out of the caches. */

/* RGB to floats, but for the last few pixels. The plain loop is held to one item a store, and gathers are slower still
 * on many processors. */
AVX2 INLINE void look_up_fours(const uint8_t *levels, size_t pixels, const uint8_t *table, int planar, int streams,
                               uint8_t *out) {
    for (size_t i = 0; i + 4 <= pixels; i += 4) {
        uint32_t words[3];
        for (int k = 0; k < 3; k++) memcpy(words + k, levels + 3 * i + 4 * k, 4);
#pragma GCC unroll 3
        for (int k = 0; k < 3; k++) {
            int32_t items[4];
            for (int j = 0; j < 4; j++) {
                int n = planar ? 3 * j + k : 4 * k + j;
                memcpy(items + j, table + n % 3 * 1024 + 4 * (size_t)(words[n / 4] >> n % 4 * 8 & 255), 4);
            }
            __m128i *to = (__m128i *)(out + 4 * (planar ? k * pixels + i : 3 * i + 4 * k));
            __m128i four = _mm_insert_epi32(_mm_cvtsi32_si128(items[0]), items[1], 1);
            four = _mm_insert_epi32(_mm_insert_epi32(four, items[2], 2), items[3], 3);
            if (streams) _mm_stream_si128(to, four);
            else _mm_storeu_si128(to, four);
        }
    }
    if (streams) _mm_sfence();
}

AVX2 static void look_up_image_avx2(const uint8_t *levels, Batch b, size_t first, const uint8_t *table, uint8_t *out) {
    if (b.channels == 3 && b.item == 4) {
        if (b.planar) look_up_fours(levels, b.pixels, table, 1, 0, out);
        else if (b.pixels >= UNCACHED && (uintptr_t)out % 16 == 0) look_up_fours(levels, b.pixels, table, 0, 1, out);
        else look_up_fours(levels, b.pixels, table, 0, 0, out);
        first = b.pixels / 4 * 4;
    }
    look_up_image(levels, b, first, table, out);
}
#endif

void look_up(const uint8_t *levels, Batch batch, const void *table, void *out) {
    if (!batch.planar) batch.pixels *= batch.count, batch.count = 1;
    for (size_t n = 0, size = batch.pixels * batch.channels; n < batch.count; n++)
        DISPATCHED(look_up_image, levels + n * size, batch, 0, table, (uint8_t *)out + n * size * batch.item);
}
