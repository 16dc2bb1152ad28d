/* Baseline JPEG: its header, and a walk over its entropy-coded data that decodes nothing but DC values. */
#ifndef SHARDKIT_JPEG_H
#define SHARDKIT_JPEG_H

#include <string.h>

#include "../native.h"

#define FAST_BITS 10
#define END_OF_BLOCK 128
#define DC_CATEGORIES 12
#define MAX_KEPT 16
/* Unstuffed data is followed by this many readable bytes, more than one block can take, so that a walk
 * needs to check its position only between blocks. */
#define SLACK 256

typedef struct {
    uint8_t counts[17]; /* codes of each length */
    uint8_t symbols[256 + DC_CATEGORIES];
    int total, own; /* symbols in all, and those that the file has: the rest are only for writing */
    /* By the next FAST_BITS bits; 0 for a longer or an invalid code. The low byte is the bits that the code
     * and its value take. The high byte is the category (DC), or the coefficients passed (AC). */
    uint16_t fast[1 << FAST_BITS];
    int32_t first_code[17], first_symbol[17];
    uint16_t category_code[DC_CATEGORIES];
    uint8_t category_length[DC_CATEGORIES];
    int is_dc, used;
} Table;

typedef struct {
    int height, width, components;
    int mcu_height, mcu_width, rows, columns;
    int restart;   /* MCUs between restart markers, or 0 */
    int blocks[3]; /* each component's blocks in an MCU */
    Table *dc[3], *ac[3];
    Table tables[2][4];
    Span kept[MAX_KEPT]; /* the segments that decide pixels and need no change */
    int kept_count;
    Span frame, scan_header;
    Span scan; /* from the first entropy-coded byte to the end of the file */
} Jpeg;

typedef struct {
    const uint8_t *data; /* unstuffed */
    size_t at, end;      /* in bits */
    int dc[3];
} Cursor;

Error parse_jpeg(Span file, Jpeg *jpeg);
Error jpeg_size(Span file, int *height, int *width); /* Quick: it trusts a JPEG that was given a seek index. */
int is_ycbcr_or_grey(const Jpeg *jpeg);
/* A byte of precision and number, and then the steps in zigzag order. NULL if it is missing or damaged. */
const uint8_t *quantiser_of(const Jpeg *jpeg, int component);
Rect mcus_for(const Jpeg *jpeg, Rect region); /* those that a region of pixels needs */

/* Fills in a table's lookup arrays. Returns 0 if its codes are invalid. */
int prepare_table(Table *table);
/* Returns the bytes before the first 0xFF. It may write all `size` bytes of `out`. */
size_t copy_until_ff(const uint8_t *from, size_t size, uint8_t *out);
/* Copies scan bytes from *at, without their stuffing, until `stop` or a marker. Returns the bytes written.
 * `out` needs room for all up to `stop`. */
size_t unstuff(Span scan, size_t *at, size_t stop, uint8_t *out);
int is_marker(Span scan, size_t at, int first, int last);
/* These return 0 on an invalid code or at the end of the data. */
int read_dc(const Table *table, Cursor *cursor, int component);
int skip_ac(const Table *table, Cursor *cursor);
int skip_blocks(const Jpeg *jpeg, Cursor *cursor, int component, int count);
int skip_mcus(const Jpeg *jpeg, Cursor *cursor, int count);

static inline uint64_t big_endian(uint64_t x) {
#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__
    return x;
#elif defined(__GNUC__)
    return __builtin_bswap64(x);
#else
    x = x << 32 | x >> 32;
    x = (x & 0x0000FFFF0000FFFFull) << 16 | (x >> 16 & 0x0000FFFF0000FFFFull);
    return (x & 0x00FF00FF00FF00FFull) << 8 | (x >> 8 & 0x00FF00FF00FF00FFull);
#endif
}

/* At least 57 bits from a bit position, the first of them highest. */
static inline uint64_t peek(const uint8_t *data, size_t at) {
    uint64_t word;
    memcpy(&word, data + (at >> 3), 8);
    return big_endian(word) << (at & 7);
}

/* Writes whole words, so its buffer needs 8 bytes to spare. */
typedef struct { uint8_t *next; uint64_t pending; unsigned count; } BitWriter;

static inline void put_bits(BitWriter *writer, uint64_t value, unsigned count /* 1 to 56 */) {
    writer->pending = writer->pending << count | value;
    writer->count += count;
    uint64_t word = big_endian(writer->pending << (64 - writer->count));
    memcpy(writer->next, &word, 8);
    writer->next += writer->count >> 3;
    writer->count &= 7;
}

static inline int bit_length(uint32_t value) {
    int bits = 0;
    for (; value; value >>= 1) bits++;
    return bits;
}

#endif
