/* Pillow's Gaussian blur: three box blurs across and three down, each rounded to bytes, with the edges repeated. */
#include <stdlib.h>
#include <string.h>

#include "steps.h"

enum { PASSES = 3, PIECE = 3 * BLOCK };

/* (middle * inner + ends * outer + 2^23) >> 24, by halves of the weights, as 16-bit lanes are twice as many. */
INLINE uint8_t weigh(uint16_t middle, uint16_t ends, Box box) {
    uint16_t low = (uint16_t)((uint32_t)middle * box.inner_low);
    uint16_t lows = (uint16_t)(low + (uint32_t)ends * box.outer_low);
    uint16_t carried = (uint16_t)((uint16_t)((uint32_t)middle * box.inner_low >> 16) +
                                  (uint16_t)((uint32_t)ends * box.outer_low >> 16) + (lows < low));
    return (uint8_t)((uint16_t)(middle * box.inner_high + ends * box.outer_high + carried + 128) >> 8);
}

/* lines[k], for k up to one past the radius on both sides, holds the values at that distance. */
static void box_line(const uint8_t *const *lines, Box box, size_t size, uint8_t *__restrict out) {
    const uint8_t *middle = lines[0], *first = lines[-box.radius - 1], *last = lines[box.radius + 1];
    for (size_t x = 0; x < size; x += PIECE) {
        uint16_t sums[PIECE];
        size_t count = MIN(size - x, PIECE);
        for (size_t i = 0; i < count; i++) sums[i] = middle[x + i];
        for (int k = 1; k <= box.radius; k++) {
            const uint8_t *before = lines[-k] + x, *after = lines[k] + x;
            for (size_t i = 0; i < count; i++) sums[i] += before[i] + after[i]; /* vectorised on Arm */
        }
        for (size_t i = 0; i < count; i++) /* vectorised on Arm */
            out[x + i] = weigh(sums[i], first[x + i] + last[x + i], box);
    }
}

#if HAVE_AVX2
/* sums[0] is for the even bytes, and sums[1] for the odd ones. */
AVX2 INLINE void add_line(const uint8_t *line, __m256i sums[2]) {
    sums[0] = _mm256_add_epi16(sums[0], LOAD(line) & _mm256_set1_epi16(255));
    sums[1] = _mm256_add_epi16(sums[1], _mm256_srli_epi16(LOAD(line), 8));
}

/* The multiply-add takes signed halves, so a low half that looks negative has borrowed from the high one. */
AVX2 INLINE void box_vectors(const uint8_t *const *__restrict lines, Box box, int radius, size_t size,
                             uint8_t *__restrict out) {
    __m256i lows = _mm256_set1_epi32((int)(box.inner_low | (uint32_t)box.outer_low << 16));
    __m256i inner = _mm256_set1_epi16((short)(box.inner_high + (box.inner_low >> 15)));
    __m256i outer = _mm256_set1_epi16((short)(box.outer_high + (box.outer_low >> 15)));
    for (size_t next = 0; next < size; next += 32) {
        size_t x = MIN(next, size - 32);
        __m256i middle[2] = {0}, ends[2] = {0}, sums[2];
        for (int k = -radius; k <= radius; k++) add_line(lines[k] + x, middle);
        add_line(lines[-radius - 1] + x, ends), add_line(lines[radius + 1] + x, ends);
        for (int k = 0; k < 2; k++) {
            __m256i a = _mm256_srai_epi32(_mm256_madd_epi16(_mm256_unpacklo_epi16(middle[k], ends[k]), lows), 16);
            __m256i b = _mm256_srai_epi32(_mm256_madd_epi16(_mm256_unpackhi_epi16(middle[k], ends[k]), lows), 16);
            __m256i high = _mm256_add_epi16(_mm256_mullo_epi16(middle[k], inner), _mm256_mullo_epi16(ends[k], outer));
            sums[k] = _mm256_add_epi16(_mm256_add_epi16(high, _mm256_set1_epi16(128)), _mm256_packs_epi32(a, b));
        }
        STORE(out + x, _mm256_srli_epi16(sums[0], 8) | _mm256_andnot_si256(_mm256_set1_epi16(255), sums[1]));
    }
}

AVX2 static void box_line_avx2(const uint8_t *const *lines, Box box, size_t size, uint8_t *out) {
    if (size < 32) box_line(lines, box, size, out);
    else if (box.radius == 0) box_vectors(lines, box, 0, size, out);
    else if (box.radius == 1) box_vectors(lines, box, 1, size, out);
    else box_vectors(lines, box, box.radius, size, out);
}
#endif

/* `spare` holds an image, and then two rows with their margins. */
static void box_passes(Image image, Box across, Box down, uint8_t *spare, uint8_t *out) {
    const uint8_t *all_lines[2 * WIDEST_BOX + 3], **lines = all_lines + WIDEST_BOX + 1;
    size_t size = row_size(image), margin = 3 * (WIDEST_BOX + 1);
    int c = image.channels, reach = across.radius + 1;
    uint8_t *rows[2] = {spare + image.height * size + margin, spare + (image.height + 1) * size + 3 * margin};
    for (int y = 0; y < image.height; y++) {
        memcpy(rows[0], image.data + y * size, size);
        for (int pass = 0; pass < PASSES; pass++) {
            uint8_t *first = rows[pass % 2], *last = first + size - c;
            for (int k = c; k <= reach * c; k += c)
                for (int i = 0; i < c; i++) first[i - k] = first[i], last[i + k] = last[i];
            for (int k = -reach; k <= reach; k++) lines[k] = first + k * c;
            DISPATCHED(box_line, lines, across, size, pass == PASSES - 1 ? spare + y * size : rows[(pass + 1) % 2]);
        }
    }
    reach = down.radius + 1;
    for (int pass = 0; pass < PASSES; pass++) {
        uint8_t *from = pass % 2 ? out : spare, *to = pass % 2 ? spare : out;
        for (int y = 0; y < image.height; y++) {
            for (int k = -reach; k <= reach; k++) lines[k] = from + MIN(MAX(y + k, 0), image.height - 1) * size;
            DISPATCHED(box_line, lines, down, size, to + y * size);
        }
    }
}

Error pillow_blur(Image image, const double sigma[2], uint8_t *out) {
    uint8_t *spare = malloc((image.height + 2) * row_size(image) + 4 * 3 * (WIDEST_BOX + 1));
    if (!spare) return NO_MEMORY;
    box_passes(image, box_for((float)sigma[0]), box_for((float)sigma[1]), spare, out);
    free(spare);
    return NULL;
}
