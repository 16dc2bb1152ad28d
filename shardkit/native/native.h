/* What the Python module calls. Every function checks its input and returns NULL, or the reason it failed. */
#ifndef SHARDKIT_NATIVE_H
#define SHARDKIT_NATIVE_H

#include <stddef.h>
#include <stdint.h>

#if defined(__x86_64__) && defined(__GNUC__)
#define HAVE_AVX2 1
#define AVX2 __attribute__((target("avx2")))
#define cpu_has_avx2() __builtin_cpu_supports("avx2")
#else
#define HAVE_AVX2 0
#define cpu_has_avx2() 0
#endif

#ifdef __GNUC__
#define INLINE static inline __attribute__((always_inline)) /* so that an AVX2 caller gets AVX2 code */
#else
#define INLINE static inline
#endif

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef const char *Error;
extern const char NO_MEMORY[];

typedef struct { const uint8_t *data; size_t size; } Span;
typedef struct { uint8_t *data; size_t size; } Bytes; /* the caller frees `data`, after an error too */
typedef struct { int top, left, bottom, right; } Rect;
typedef struct { uint8_t *data; int height, width, channels; } Image;

/* Along one axis: `extent` source pixels from `start` are resized to `resized`, of which `count` from
 * `first` are wanted. The source may lie partly outside the image, if the wanted pixels do not read it. */
typedef struct { double start, extent; int resized, first, count, mirror_before, mirror_after; } Axis;

typedef struct { uint64_t sum, squares; uint8_t least, greatest; } Sums;

Error build_index(Span jpeg, int tile, Bytes *out);
Error jpeg_size(Span jpeg, int *height, int *width); /* of one that has an index */
Error splice_jpeg(Span jpeg, Span index, Rect *region, Bytes *out); /* grows `region` to what it holds */
Error resize_image(Image source, Axis rows, Axis columns, int bicubic, uint8_t *out);
void channel_sums(Span pixels, int channels, Sums *out);

#endif
