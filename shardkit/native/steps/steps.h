/* The steps of a transform, on interleaved pixels of 1 or 3 channels, with torchvision's or Pillow's rounding.
 * The caller has checked the operation, and that `out` lies apart from the image.
 *
 * A step is a few plain loops over short arrays, which compilers vectorise. tools/arm holds them to that
 * where a loop is marked "vectorised", or "vectorised on Arm" if x86 has intrinsics in its place. */
#ifndef SHARDKIT_STEPS_H
#define SHARDKIT_STEPS_H

#include "program.h"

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

#if HAVE_AVX2
#define LOAD(pointer) _mm256_loadu_si256((const __m256i *)(pointer))
#define STORE(pointer, vector) _mm256_storeu_si256((__m256i *)(pointer), vector)
#define BOTH_HALVES(...) _mm256_setr_epi8(__VA_ARGS__, __VA_ARGS__)

AVX2 INLINE __m256i load_halves(const uint8_t *low, const uint8_t *high) {
    return _mm256_loadu2_m128i((const __m128i *)high, (const __m128i *)low);
}

/* The first or last eight bytes of each half, in the order that a pack undoes. */
AVX2 INLINE __m256i widen(__m256i bytes, int last) {
    __m256i zero = _mm256_setzero_si256();
    return last ? _mm256_unpackhi_epi8(bytes, zero) : _mm256_unpacklo_epi8(bytes, zero);
}

AVX2 INLINE void store_halves(uint8_t *low, uint8_t *high, __m256i both) {
    _mm256_storeu2_m128i((__m128i *)high, (__m128i *)low, both);
}
#endif

/* levels.c */
enum { LEVELS = 4 * BLOCK }; /* As bytes, that many more pixels fit the cache. */
typedef struct { uint8_t channel[3][LEVELS]; } Levels;

void split_levels(const uint8_t *pixels, int count, int channels, Levels *p);
void join_levels(const Levels *p, int count, int channels, uint8_t *out);
void grey_levels(const Levels *p, int count, uint8_t *out);

/* blend.c. `fixed` is the factor in 16.16 fixed point, if that gives the same levels. `out` may be `to`. */
typedef struct { float factor; int fixed, has_fixed; } Blend;

Blend make_blend(double factor);
void blend_levels(const uint8_t *from, const uint8_t *to, Blend blend, int count, uint8_t *out);

/* hue.c */
void shift_hue(Levels *p, int count, uint8_t shift);

/* tables.c. `changes` is each sixteen levels XOR the sixteen before, in each half of the table. A table that is one
 * blend from a `flat` level in fixed point is faster as that. */
typedef struct { uint8_t levels[256], changes[256], flat[LEVELS]; Blend blend; } Table;

/* With `folds`, the operation follows what the tables already do. */
void add_table(Image image, const Op *op, int folds, Table tables[3]);
void apply_table(const Table *table, const uint8_t *in, size_t count, uint8_t *out); /* `out` may be `in` */

/* colour.c. Only a pass's first operation may read the whole image. `out` may be the image, if its channels stay. */
enum { LONGEST_PASS = 8 };

INLINE int reads_whole_image(int code) {
    return code == CONTRAST || code == AUTOCONTRAST || code == EQUALIZE || code == TORCH_AUTOCONTRAST;
}

void recolour(Image image, const Op *ops, size_t count, Image out);
int mean_grey(Image image);

/* torch_jitter.c. The jitter's `out` may be the image. */
Error torch_jitter(Image image, const Op *ops, size_t count, uint8_t *out);
void torch_grey(Image image, Image out);

/* moves.c. `down` and `across` are the bytes from a pixel of the source to those that become its neighbours. */
void copy_pixels(const uint8_t *corner, ptrdiff_t down, ptrdiff_t across, Image out);
void transpose(Image image, int method, Image out);
void paste(Image image, int top, int left, const uint8_t fill[3], Image out); /* What falls outside is lost. */

/* Each of these has a file of its name. Pairs are (x, y). */
Error resize(Image image, const View *view, Image out);
void sharpness(Image image, double factor, int like_torch, uint8_t *out);
Error pillow_blur(Image image, const double sigma[2], uint8_t *out);
Error torch_blur(Image image, const int kernel_size[2], const double sigma[2], uint8_t *out);
Error pillow_warp(Image image, const Warp *how, Image out);
Error torch_warp(Image image, const Warp *how, Image out);

#endif
