/* The steps of a transform, on interleaved pixels of 1 or 3 channels, with torchvision's or Pillow's rounding.
 * The caller has checked the shapes, and that `out` lies apart from the image. Each step checks its other arguments.
 *
 * A step is a few plain loops over short arrays, which compilers vectorise. tools/arm holds them to that
 * where a loop is marked "vectorised". */
#ifndef SHARDKIT_STEPS_H
#define SHARDKIT_STEPS_H

#include <math.h>

#include "../pixels/pixels.h"

/* Floats hold every coordinate and its half exactly, and an int holds every offset. */
enum { LONGEST_SIDE = 1 << 20, MOST_PIXELS = 1 << 29 };

/* a * b + c, rounded once. Without the instruction fmaf is a slow call, so doubles stand in: they hold the
 * product exactly, and their own rounding changes about one sum in 2^29. */
#if HAVE_AVX2 || defined(__FP_FAST_FMAF) || defined(__aarch64__)
#define FUSED(a, b, c) fmaf(a, b, c)
#else
#define FUSED(a, b, c) ((float)((double)(a) * (double)(b) + (double)(c)))
#endif

INLINE size_t pixel_count(Image image) { return (size_t)image.height * (size_t)image.width; }
INLINE size_t row_size(Image image) { return (size_t)image.width * (size_t)image.channels; }

/* NaN gives `low`. */
INLINE float clamp(float value, float low, float high) {
    value = MAX(value, low);
    return MIN(value, high);
}

INLINE int to_level(int value) {
    value = MAX(value, 0);
    return MIN(value, 255);
}

/* To the nearest integer, a tie to the even one, for sizes under 2^22. */
INLINE float rounded(float value) { return (value + 12582912.0f) - 12582912.0f; }

/* planes.c */
enum { BLOCK = 256 }; /* The pixels that are worked on at once. */
typedef struct { float channel[3][BLOCK]; } Planes;

void split(const uint8_t *pixels, int count, int channels, Planes *planes);
/* These two drop the fractions of values that lie in [0, 256). */
void join(const float *red, const float *green, const float *blue, int count, int channels, uint8_t *out);
void to_levels(const float *values, int count, uint8_t *out);
/* A word holds a pixel, with its first channel in the lowest byte. `fourth` goes in the highest. */
void to_words(const uint8_t *pixels, int count, int channels, uint8_t fourth, uint32_t *words);
void from_words(const uint32_t *words, int count, int channels, uint8_t *out);
void interleave(const uint8_t *planes, size_t count, uint8_t *out);
Error repack(Image image, Image out); /* From 3 bytes a pixel to 4, or back. */
Error permute(Image image, const int order[3], uint8_t *out);

/* jitter.c */
enum { HUE = SATURATION + 1 };
typedef struct { int kind; double factor; } Jitter;

Error jitter(Image image, const Jitter *steps, size_t count, uint8_t *out);
void grayscale(Image image, Image out);

/* tables.c */
void autocontrast(Image image, uint8_t *out);
void equalize(Image image, uint8_t *out);

/* blur.c. Pairs are (x, y). */
Error sharpness(Image image, double factor, uint8_t *out);
Error gaussian_blur(Image image, const int kernel_size[2], const double sigma[2], uint8_t *out);

/* warp.c. `fused_grid` says whether torch's matrix product fuses its multiply-adds. */
typedef struct { double matrix[6], fill[3]; int bilinear, has_fill, fused_grid; } Warp;

Error warp(Image image, const Warp *how, Image out);

/* pillow_warp.c and pillow_blur.c */
Error pillow_warp(Image image, const double matrix[6], int bicubic, const uint8_t fill[3], Image out);
Error pillow_blur(Image image, const double sigma[2], uint8_t *out);

#endif
