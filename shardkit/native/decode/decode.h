/* Decodes a rectangle of a baseline JPEG to libjpeg-turbo's bytes, several rows of MCUs at a time.
 * There is no portable twin: whatever this refuses is spliced, and decoded by libjpeg-turbo itself. */
#ifndef SHARDKIT_DECODE_H
#define SHARDKIT_DECODE_H

#include "../jpeg/seek.h"

/* `out` gets the RGB pixels of the region, which is neither empty nor at a negative place. */
Error decode_jpeg(Span file, Span index, Rect region, uint8_t *out);

#if HAVE_AVX2
#define LANES 4

/* A block is 64 slots in zigzag order. A slot that has been decoded holds a coefficient in its low VALUE_BITS.
 * Until then those are zero, and the bits above name the table for a code that starts there. So a lane passes from
 * DC to AC, to the next component and to its end with no branch. */
typedef uint16_t Slot;
#define VALUE_BITS 12
#define VALUE_MASK ((1 << VALUE_BITS) - 1)
#define STOP 0 /* names a table with no codes */

typedef struct {
    uint8_t bits;    /* of the code and its value; 0 for a long or an invalid code */
    uint8_t zeros;   /* the coefficients that it skips */
    uint16_t offset; /* added to those bits, it gives their place in `values` */
} Code;

typedef struct {
    Code fast[7][1 << FAST_BITS];
    Slot values[1 << VALUE_BITS];
    const Table *tables[7];
    Slot blank[3][64]; /* each component's block before it is decoded */
} Codes;

typedef struct { size_t at; Slot *slot; } Lane; /* `at` counts bits of unstuffed data */

/* Samples of one component. (top, left) is where they start, in that component's own samples. */
typedef struct { uint8_t *data; size_t pitch; int top, left; } Plane;

INLINE int slot_value(Slot slot) { return (int16_t)(slot << (16 - VALUE_BITS)) >> (16 - VALUE_BITS); }

/* first * a + second * b, for each pair of 16-bit values. */
AVX2 INLINE __m256i weigh(__m256i pairs, int a, int b) {
    return _mm256_madd_epi16(pairs, _mm256_set1_epi32(b * 65536 + (uint16_t)a));
}

void prepare_codes(const Jpeg *jpeg, Codes *codes);
/* Advances the lanes until one meets STOP or an invalid code, and returns which. The data's end is not looked for,
 * so each lane needs SLACK readable bytes for every block. */
int decode_lanes(const Codes *codes, const uint8_t *data, Lane *lanes, int count);

/* Puts a quantisation table in the order that `inverse_dct` wants. */
void order_steps(const uint8_t *zigzag, int16_t *steps);
/* `dc` is the previous block's. Returns 0 for values that libjpeg-turbo's 16-bit sums might not hold. */
int inverse_dct(const Slot *block, int dc, const int16_t *steps, uint8_t *out, size_t pitch);

/* The planes are read up to 16 bytes past their end. `work` has COLOUR_WORK bytes. */
#define COLOUR_WORK(width) (4 * ((size_t)(width) + 64))
void write_rgb(const Jpeg *jpeg, const Plane *planes, Rect region, void *work, uint8_t *out);
#endif

#endif
