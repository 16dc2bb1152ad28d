/* The operations that map each channel's levels through a table: how each makes its own, and how one is applied. */
#include <string.h>

#include "steps.h"

enum { RUN = 96 }; /* Whole pixels and whole vectors, so that a place in a run is always the same channel. */

INLINE void find_extremes(Image image, uint8_t *__restrict least, uint8_t *__restrict most) {
    const uint8_t *in = image.data;
    size_t size = pixel_count(image) * image.channels, at = 0;
    for (; at + RUN <= size; at += RUN)
        for (size_t i = 0; i < RUN; i++) /* vectorised */
            least[i] = MIN(least[i], in[at + i]), most[i] = MAX(most[i], in[at + i]);
    for (size_t i = 0; at + i < size; i++) least[i] = MIN(least[i], in[at + i]), most[i] = MAX(most[i], in[at + i]);
}
AVX2_COPY(find_extremes, (Image image, uint8_t *least, uint8_t *most), (image, least, most))

static void stretching_tables(Image image, int like_torch, uint8_t tables[3][256]) {
    uint8_t least[RUN], most[RUN] = {0};
    memset(least, 255, RUN);
    DISPATCHED(find_extremes, image, least, most);
    for (int c = 0; c < image.channels; c++) {
        int low = 255, high = 0;
        for (int i = c; i < RUN; i += image.channels) low = MIN(low, least[i]), high = MAX(high, most[i]);
        double scale = 255.0 / MAX(high - low, 1), offset = -low * scale;
        float step = (float)MAX(high - low, 1) * (float)(1.0 / 255);
        for (int i = 0; i < 256; i++) {
            int level = like_torch ? (int)((float)(i - low) / step) : (int)(i * scale + offset);
            tables[c][i] = (uint8_t)(low == high ? i : to_level(level));
        }
    }
}

/* Neighbours often share a level, and would wait for one counter. So each place in a run of 12 has its own. */
enum { PLACES = 12 };

static void equalizing_tables(Image image, uint8_t tables[3][256]) {
    const uint8_t *in = image.data;
    size_t size = pixel_count(image) * image.channels, at;
    uint32_t counts[PLACES][256] = {{0}};
    for (at = 0; at + PLACES <= size; at += PLACES)
        for (int place = 0; place < PLACES; place++) counts[place][in[at + place]]++;
    for (; at < size; at++) counts[at % PLACES][in[at]]++;
    for (int c = 0; c < image.channels; c++) {
        uint32_t *histogram = counts[c];
        for (int place = c + image.channels; place < PLACES; place += image.channels)
            for (int level = 0; level < 256; level++) histogram[level] += counts[place][level];
        int top = 255;
        while (top && !histogram[top]) top--;
        uint32_t step = ((uint32_t)pixel_count(image) - histogram[top]) / 255, below = step / 2;
        for (int level = 0; level < 256; below += histogram[level++])
            tables[c][level] = (uint8_t)(step ? MIN(below / step, 255) : (uint32_t)level);
    }
}

static Blend blending_tables(int from, double factor, uint8_t tables[3][256]) {
    uint8_t flat[256];
    Blend blend = make_blend(factor);
    for (int i = 0; i < 256; i++) flat[i] = (uint8_t)from, tables[0][i] = (uint8_t)i;
    blend_levels(flat, tables[0], blend, 256, tables[0]);
    for (int c = 1; c < 3; c++) memcpy(tables[c], tables[0], 256);
    return blend;
}

void add_table(Image image, const Op *op, int folds, Table tables[3]) {
    uint8_t own[3][256];
    Blend blend = {0}, none = {0};
    int from = op->code == CONTRAST ? mean_grey(image) : 0;
    if (op->code == TABLE) memcpy(own, op->as.table, sizeof own);
    else if (op->code == BRIGHTNESS || op->code == CONTRAST) blend = blending_tables(from, op->as.factor, own);
    else if (op->code == EQUALIZE) equalizing_tables(image, own);
    else stretching_tables(image, op->code == TORCH_AUTOCONTRAST, own);
    for (int c = 0; c < op->result.channels; c++) {
        Table *t = tables + c;
        if (folds) for (int i = 0; i < 256; i++) t->levels[i] = own[c][t->levels[i]];
        else memcpy(t->levels, own[c], 256);
        memcpy(t->changes, t->levels, 256);
        for (int i = 16; i < 128; i++) t->changes[i] ^= t->levels[i - 16], t->changes[i + 128] ^= t->levels[i + 112];
        memset(t->flat, from, LEVELS);
        t->blend = folds ? none : blend;
    }
}

static void map_levels(const Table *table, const uint8_t *in, size_t count, uint8_t *out) {
    for (size_t i = 0; i < count; i++) out[i] = table->levels[in[i]];
}

#if HAVE_AVX2
/* A shuffle looks up 16 levels, and gives 0 for a negative index. So as 16 is taken from the index again and again,
 * the changes up to the level's own sixteen add up to its entry. Each half of the table is done so. */
AVX2 static void map_levels_avx2(const Table *table, const uint8_t *in, size_t count, uint8_t *out) {
    const __m128i *changes = (const __m128i *)table->changes;
    size_t i = 0;
    for (; i + 64 <= count; i += 64) {
        __m256i index[2], sums[2][2] = {0};
        for (int v = 0; v < 2; v++) index[v] = LOAD(in + i + 32 * v) & _mm256_set1_epi8(127);
#pragma GCC unroll 1 /* Unrolled, GCC makes every index first and runs out of registers. */
        for (int k = 0; k < 8; k++)
            for (int v = 0; v < 2; v++) {
                for (int half = 0; half < 2; half++) {
                    __m256i sixteen = _mm256_broadcastsi128_si256(_mm_loadu_si128(changes + 8 * half + k));
                    sums[v][half] ^= _mm256_shuffle_epi8(sixteen, index[v]);
                }
                index[v] = _mm256_sub_epi8(index[v], _mm256_set1_epi8(16));
            }
        for (int v = 0; v < 2; v++)
            STORE(out + i + 32 * v, _mm256_blendv_epi8(sums[v][0], sums[v][1], LOAD(in + i + 32 * v)));
    }
    map_levels(table, in + i, count - i, out + i);
}
#endif

void apply_table(const Table *table, const uint8_t *in, size_t count, uint8_t *out) {
    if (!table->blend.has_fixed) DISPATCHED(map_levels, table, in, count, out);
    else
        for (size_t at = 0; at < count; at += LEVELS)
            blend_levels(table->flat, in + at, table->blend, (int)MIN(count - at, LEVELS), out + at);
}
