/* The steps that map each channel's levels by what the whole channel holds. */
#include <string.h>

#include "steps.h"

enum { RUN = 96 }; /* Whole pixels and whole vectors, so that a place in a run is always the same channel. */

INLINE void stretch(Image image, uint8_t *__restrict out) {
    const uint8_t *in = image.data;
    size_t size = pixel_count(image) * image.channels;
    uint8_t least[RUN], most[RUN];
    memset(least, 255, RUN);
    memset(most, 0, RUN);
    for (size_t at = 0; at < size; at += RUN)
        for (size_t i = 0, count = MIN(size - at, RUN); i < count; i++) { /* vectorised */
            least[i] = MIN(least[i], in[at + i]);
            most[i] = MAX(most[i], in[at + i]);
        }
    float start[BLOCK * 3], step[BLOCK * 3], values[BLOCK * 3];
    for (int c = 0; c < image.channels; c++) {
        int low = 255, high = 0;
        for (int i = c; i < RUN; i += image.channels) low = MIN(low, least[i]), high = MAX(high, most[i]);
        for (int i = c; i < BLOCK * 3; i += image.channels) {
            start[i] = low == high ? 0.0f : (float)low;
            step[i] = low == high ? 1.0f : (float)(high - low) * (float)(1.0 / 255);
        }
    }
    for (size_t at = 0; at < size; at += BLOCK * 3) {
        int count = (int)MIN(size - at, BLOCK * 3);
        for (int i = 0; i < count; i++) values[i] = clamp((in[at + i] - start[i]) / step[i], 0, 255); /* vectorised */
        to_levels(values, count, out + at);
    }
}
AVX2_COPY(stretch, (Image image, uint8_t *out), (image, out))

void autocontrast(Image image, uint8_t *out) { DISPATCHED(stretch, image, out); }

/* Neighbours often share a level, and would wait for one counter. So each place in a run of 12 has its own. */
enum { PLACES = 12 };

static void equalizing_table(uint32_t counts[PLACES][256], int channel, int channels, size_t total, uint8_t *table) {
    uint32_t histogram[256] = {0};
    for (int place = channel; place < PLACES; place += channels)
        for (int level = 0; level < 256; level++) histogram[level] += counts[place][level];
    int top = 255;
    while (top && !histogram[top]) top--;
    uint32_t step = ((uint32_t)total - histogram[top]) / 255, below = step / 2;
    for (int level = 0; level < 256; below += histogram[level++])
        table[level] = (uint8_t)(step ? MIN(below / step, 255) : (uint32_t)level);
}

void equalize(Image image, uint8_t *out) {
    const uint8_t *in = image.data;
    size_t size = pixel_count(image) * image.channels, at;
    uint32_t counts[PLACES][256] = {{0}};
    for (at = 0; at + PLACES <= size; at += PLACES)
        for (int place = 0; place < PLACES; place++) counts[place][in[at + place]]++;
    for (; at < size; at++) counts[at % PLACES][in[at]]++;
    uint8_t tables[3][256];
    for (int c = 0; c < 3; c++)
        equalizing_table(counts, c % image.channels, image.channels, pixel_count(image), tables[c]);
    for (at = 0; at + PLACES <= size; at += PLACES)
        for (int place = 0; place < PLACES; place++) out[at + place] = tables[place % 3][in[at + place]];
    for (; at < size; at++) out[at] = tables[at % 3][in[at]];
}
