/* A program: the operations that one image goes through. _native.pyi says what each does. */
#ifndef SHARDKIT_PROGRAM_H
#define SHARDKIT_PROGRAM_H

#include <math.h>

#include "../pixels/pixels.h"

/* Floats hold every coordinate and its half exactly, and an int holds every offset. */
enum { LONGEST_SIDE = 1 << 20, MOST_PIXELS = 1 << 29 };

enum {
    VIEW, PAD, TRANSPOSE, WARP, TABLE, BRIGHTNESS, CONTRAST, SATURATION, SHARPNESS, HUE, GREY, AUTOCONTRAST, EQUALIZE,
    PERMUTE, BLUR, TORCH_BRIGHTNESS, TORCH_CONTRAST, TORCH_SATURATION, TORCH_SHARPNESS, TORCH_HUE, TORCH_GREY,
    TORCH_AUTOCONTRAST, TORCH_BLUR, TORCH_WARP, CODES
};
enum { PILLOW_ACROSS_FIRST, PILLOW_DOWN_FIRST, TORCH_ROUNDING };
enum { NEAREST = 0, BILINEAR = 2, BICUBIC = 3 }; /* Pillow's numbers, as the next are */
enum { FLIP_LEFT_RIGHT, FLIP_TOP_BOTTOM, ROTATE_90, ROTATE_180, ROTATE_270, MAIN_DIAGONAL, TRANSVERSE };

/* Along one axis: `extent` source pixels from `start` are resized to `resized`, of which `count` from
 * `first` are wanted. The source may lie partly outside the image, if the wanted pixels do not read it. */
typedef struct { double start, extent; int resized, first, count, mirror_before, mirror_after; } Axis;
typedef struct { Axis rows, columns; int bicubic, rounding; } View;

/* For torch, any `resample` but 0 is bilinear, and `fused_grid` says whether torch's matrix product
 * fuses its multiply-adds. */
typedef struct { double matrix[6], fill[3]; int resample, has_fill, fused_grid; } Warp;

typedef struct Op {
    int code;
    int option; /* a transposition's method, a hue's shift, a grey's channels, or a table's length */
    Image result; /* its shape. A border and a warp give the height and width, and check_op finds the rest. */
    union {
        View view;
        Warp warp;
        struct { int top, left; uint8_t fill[3]; } pad;
        struct { int size[2]; double sigma[2]; } blur; /* Pairs are (x, y). */
        double factor;
        int order[3];
        uint8_t table[3][256];
    } as;
} Op;

static inline int has_valid_size(int64_t height, int64_t width) {
    return height >= 1 && width >= 1 && height <= LONGEST_SIDE && width <= LONGEST_SIDE &&
           height * width <= MOST_PIXELS;
}

static inline int swaps_axes(int method) { return method == ROTATE_90 || method >= ROTATE_270; }

/* parameters.c. The steps and the GPU's passes both start from these, so they take and give the same. */
Error check_op(Op *op, Image in); /* It also finds the result's shape. A view's axes are left to its user. */

enum { WIDEST_BOX = 32 }; /* Past that sigma, Pillow's running sums are about as fast. */
/* The pixels within `radius` have the weight `inner`, and the next on each side `outer`, out of 2^24. */
typedef struct { int radius; uint16_t inner_high, inner_low, outer_high, outer_low; } Box;
/* weights[k] is for both pixels at a distance of k. A zero follows the last. */
typedef struct { float *weights; int radius; } Taps;

Box box_for(float sigma);
Taps gaussian_taps(int radius, double sigma, float *weights);
void scaled_axis(double scale, double offset, int count, int length, int32_t *from);
Error to_fixed_point(const double *matrix, Image out, uint32_t fixed[6]);

/* The caller has checked that both images are valid and lie apart. This checks the operations. */
Error run_program(Image image, Op *ops, size_t count, Image out);

/* `count` images of `pixels` pixels. `table` has 256 items of `item` bytes, 2, 4 or 8, for each channel. */
typedef struct { size_t count, pixels, item; int channels, planar; } Batch;

void look_up(const uint8_t *levels, Batch batch, const void *table, void *out);

Error repack(Image image, Image out); /* From 3 bytes a pixel to 4, or back. */

#endif
