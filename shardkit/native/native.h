/* What all the C shares: the choice of instruction set, and the types of buffers and errors. */
#ifndef SHARDKIT_NATIVE_H
#define SHARDKIT_NATIVE_H

#include <stddef.h>
#include <stdint.h>

/* DISPATCHED(name, arguments...) calls name_avx2 where the processor has AVX2 and FMA, and name elsewhere.
 * On Arm and with MSVC, name_avx2 is never mentioned. There are two ways to define it:
 *   - AVX2_COPY(name, (parameters), (arguments)) compiles a portable `INLINE void name` a second time;
 *   - or write `AVX2 static ... name_avx2` with intrinsics, inside `#if HAVE_AVX2`.
 * setup.py turns off contraction, so a multiply-add is fused only where the code asks, by fmaf or an intrinsic.
 * Building with -DHAVE_AVX2=0 tests the portable code on x86. */
#ifndef HAVE_AVX2
#if defined(__x86_64__) && defined(__GNUC__)
#define HAVE_AVX2 1
#else
#define HAVE_AVX2 0
#endif
#endif

#if HAVE_AVX2
#include <immintrin.h>
#define AVX2 __attribute__((target("avx2,fma")))
#define cpu_has_avx2() (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
#define DISPATCHED(name, ...) (cpu_has_avx2() ? name##_avx2(__VA_ARGS__) : name(__VA_ARGS__))
#define AVX2_COPY(name, parameters, arguments) AVX2 static void name##_avx2 parameters { name arguments; }
#else
#define cpu_has_avx2() 0
#define DISPATCHED(name, ...) name(__VA_ARGS__)
#define AVX2_COPY(name, parameters, arguments)
#endif

#ifdef __GNUC__
#define INLINE static inline __attribute__((always_inline)) /* so that an AVX2 caller gets AVX2 code */
#else
#define INLINE static inline
#endif

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef const char *Error; /* NULL, or the reason that a function failed */
extern const char NO_MEMORY[];

typedef struct { const uint8_t *data; size_t size; } Span;
typedef struct { uint8_t *data; size_t size; } Bytes; /* the caller frees `data`, after an error too */
typedef struct { int top, left, bottom, right; } Rect;

#endif
