/* Pillow's Gaussian blur: three box blurs across and three down, each rounded to bytes, with the edges repeated. */
#include <stdlib.h>
#include <string.h>

#include "steps.h"

enum { PASSES = 3, WIDEST = 32, PIECE = 3 * BLOCK }; /* Past WIDEST, Pillow's running sums are about as fast. */

/* The pixels within `radius` have the weight `inner`, and the next on each side `outer`, out of 2^24. */
typedef struct { int radius; uint16_t inner_high, inner_low, outer_high, outer_low; } Box;

/* The box of Gwosdek and others (2011), in Pillow's mix of floats and doubles. */
static Box box_for(float sigma) {
    float variance = sigma * sigma / PASSES, length = (float)sqrt(12.0 * variance + 1.0);
    float whole = (float)floor((length - 1.0) / 2.0);
    float part = (2 * whole + 1) * (whole * (whole + 1) - 3 * variance) / (6 * (variance - (whole + 1) * (whole + 1)));
    float radius = MAX(whole + part, 0.0f);
    uint32_t inner = (uint32_t)(16777216.0f / (radius * 2 + 1));
    uint32_t outer = ((1u << 24) - ((uint32_t)radius * 2 + 1) * inner) / 2;
    return (Box){(int)radius, (uint16_t)(inner >> 16), (uint16_t)inner, (uint16_t)(outer >> 16), (uint16_t)outer};
}

/* (middle * inner + ends * outer + 2^23) >> 24, by halves of the weights, as 16-bit lanes are twice as many. */
INLINE uint8_t weigh(uint16_t middle, uint16_t ends, Box box) {
    uint16_t low = (uint16_t)((uint32_t)middle * box.inner_low);
    uint16_t lows = (uint16_t)(low + (uint32_t)ends * box.outer_low);
    uint16_t carried = (uint16_t)((uint16_t)((uint32_t)middle * box.inner_low >> 16) +
                                  (uint16_t)((uint32_t)ends * box.outer_low >> 16) + (lows < low));
    return (uint8_t)((uint16_t)(middle * box.inner_high + ends * box.outer_high + carried + 128) >> 8);
}

/* lines[k], for k up to one past the radius on both sides, holds the values at that distance. */
INLINE void box_line(const uint8_t *const *lines, Box box, size_t size, uint8_t *__restrict out) {
    const uint8_t *middle = lines[0], *first = lines[-box.radius - 1], *last = lines[box.radius + 1];
    if (box.radius == 0) {
        for (size_t i = 0; i < size; i++) out[i] = weigh(middle[i], first[i] + last[i], box); /* vectorised */
        return;
    }
    for (size_t x = 0; x < size; x += PIECE) {
        uint16_t sums[PIECE];
        size_t count = MIN(size - x, PIECE);
        const uint8_t *before = lines[-1] + x, *after = lines[1] + x;
        for (size_t i = 0; i < count; i++) sums[i] = middle[x + i] + before[i] + after[i]; /* vectorised */
        for (int k = 2; k <= box.radius; k++) {
            before = lines[-k] + x, after = lines[k] + x;
            for (size_t i = 0; i < count; i++) sums[i] += before[i] + after[i]; /* vectorised */
        }
        for (size_t i = 0; i < count; i++) /* vectorised */
            out[x + i] = weigh(sums[i], first[x + i] + last[x + i], box);
    }
}

/* `spare` holds an image, and then two rows with their margins. */
INLINE void box_passes(Image image, Box across, Box down, uint8_t *spare, uint8_t *out) {
    const uint8_t *all_lines[2 * WIDEST + 3], **lines = all_lines + WIDEST + 1;
    size_t size = row_size(image), margin = 3 * (WIDEST + 1);
    int c = image.channels, reach = across.radius + 1;
    uint8_t *rows[2] = {spare + image.height * size + margin, spare + (image.height + 1) * size + 3 * margin};
    for (int y = 0; y < image.height; y++) {
        memcpy(rows[0], image.data + y * size, size);
        for (int pass = 0; pass < PASSES; pass++) {
            uint8_t *first = rows[pass % 2], *last = first + size - c;
            for (int k = c; k <= reach * c; k += c)
                for (int i = 0; i < c; i++) first[i - k] = first[i], last[i + k] = last[i];
            for (int k = -reach; k <= reach; k++) lines[k] = first + k * c;
            box_line(lines, across, size, pass == PASSES - 1 ? spare + y * size : rows[(pass + 1) % 2]);
        }
    }
    reach = down.radius + 1;
    for (int pass = 0; pass < PASSES; pass++) {
        uint8_t *from = pass % 2 ? out : spare, *to = pass % 2 ? spare : out;
        for (int y = 0; y < image.height; y++) {
            for (int k = -reach; k <= reach; k++) lines[k] = from + MIN(MAX(y + k, 0), image.height - 1) * size;
            box_line(lines, down, size, to + y * size);
        }
    }
}
AVX2_COPY(box_passes, (Image image, Box across, Box down, uint8_t *spare, uint8_t *out),
          (image, across, down, spare, out))

Error pillow_blur(Image image, const double sigma[2], uint8_t *out) {
    /* A box's radius is less than its sigma. */
    if (!(sigma[0] >= 0 && sigma[0] <= WIDEST && sigma[1] >= 0 && sigma[1] <= WIDEST))
        return "a radius must be from 0 to 32";
    uint8_t *spare = malloc((image.height + 2) * row_size(image) + 4 * 3 * (WIDEST + 1));
    if (!spare) return NO_MEMORY;
    DISPATCHED(box_passes, image, box_for((float)sigma[0]), box_for((float)sigma[1]), spare, out);
    free(spare);
    return NULL;
}
