/* The CPU twins of the GPU kernels. The caller has checked that each buffer holds its shape. */
#ifndef SHARDKIT_BATCH_H
#define SHARDKIT_BATCH_H

#include "../native.h"

/* Columns of a row of draws, and the kinds of jitter, as in device/recipe.py. */
enum { TOP, LEFT, FLIP, GRAY, ORDER, FACTOR = ORDER + 3, COLUMNS = FACTOR + 3 };
enum { BRIGHTNESS, CONTRAST, SATURATION };

typedef struct { int height, width, planar; } Frame; /* of three channels */
typedef struct { Frame in, out; int jitters; float scale, gain[3], bias[3]; } Recipe;

/* Along one axis. `count_padding` says whether padding counts towards a mean's divisor. */
typedef struct { int length, kernel, stride, padding, count_padding; } Window;

static inline int window_count(Window w) {
    return (int)(((int64_t)w.length + 2 * (int64_t)w.padding - w.kernel) / w.stride + 1);
}

Error augment(const uint8_t *image, const Recipe *recipe, const float *draw, float *out);
/* Writes those rows of `out` whose windows start in the blocks from `first` to `last`, of kernel rows each. */
Error box_mean(const void *image, int is_float, int channels, Window rows, Window columns, int first, int last,
               float *out);

#endif
