/* The operations on decoded pixels. The caller has checked that each buffer holds its shape. */
#ifndef SHARDKIT_PIXELS_H
#define SHARDKIT_PIXELS_H

#include "../native.h"

typedef struct { uint8_t *data; int height, width, channels; } Image;

typedef struct { uint64_t sum, squares; uint8_t least, greatest; } Sums;

void channel_sums(Span pixels, int channels, Sums *out);

/* Columns of a row of draws, and the kinds of jitter, as the Python FusedOps lays them out. */
enum { TOP, LEFT, FLIP, GRAY, ORDER, FACTOR = ORDER + 3, COLUMNS = FACTOR + 3 };
enum { DRAWN_BRIGHTNESS, DRAWN_CONTRAST, DRAWN_SATURATION };

typedef struct { int height, width, planar; } Frame; /* of three channels */
typedef struct { Frame in, out; int jitters; float scale, gain[3], bias[3]; } FusedOps;

Error augment(const uint8_t *image, const FusedOps *ops, const float *draw, float *out);

/* Along one axis. `count_padding` says whether padding counts towards a mean's divisor. */
typedef struct { int length, kernel, stride, padding, count_padding; } BoxAxis;

static inline int window_count(BoxAxis w) {
    return (int)(((int64_t)w.length + 2 * (int64_t)w.padding - w.kernel) / w.stride + 1);
}

/* Writes those rows of `out` whose windows start in the blocks from `first` to `last`, of kernel rows each. */
Error box_mean(const void *image, int is_float, int channels, BoxAxis rows, BoxAxis columns, int first, int last,
               float *out);

#endif
