/* What the files of Pillow's affine transform share. */
#ifndef SHARDKIT_WARP_H
#define SHARDKIT_WARP_H

#include "steps.h"

enum { RUN = 256 };      /* The pixels of a row that are made at once. */
enum { EXPONENT = 0x4B }; /* Each word's fourth byte. Above 23 bits of an integer, it makes the float 2^23 more. */

/* The image as words, in a margin that repeats its edge. An axis has 1 tap if it only moves by whole pixels. */
typedef struct {
    const uint32_t *words;
    int stride, height, width, taps_across, taps_down;
    const double *matrix;
    uint32_t fill;
} Source;

/* Where a pixel of the result comes from, along the axis whose row of the matrix is `m`. */
INLINE double source_place(const double *m, int x, int y) { return m[0] * (x + 0.5) + m[1] * (y + 0.5) + m[2]; }

/* Makes `count` pixels of row `y` from `x` on, which all come from inside the image, and may write 7 words more.
 * It lists those that it may have wrong, counted from `x`, and returns how many they are. */
int estimate(const Source *s, int x, int y, int count, uint32_t *words, int *doubtful);

#endif
