/* The seek index, as docs/format.md lays it out. */
#ifndef SHARDKIT_SEEK_H
#define SHARDKIT_SEEK_H

#include "jpeg.h"

typedef struct { uint32_t bit; int16_t dc[3]; } Entry; /* the decoder's state before an MCU */

typedef struct {
    Span packed;
    int tile, tiles_across; /* MCUs between entries, and entries a row */
    int widths[4], entry_bits, least[3];
} Index;

/* `tile` is the MCUs between entries; 0 picks the least that keeps the index within its budget. */
Error build_index(Span jpeg, int tile, Bytes *out);
/* Grows `region` to the pixels that the resulting JPEG holds. */
Error splice_jpeg(Span jpeg, Span index, Rect *region, Bytes *out);

Error open_index(Span data, size_t file_size, const Jpeg *jpeg, Index *index);
/* `tile` may be tiles_across: that is the next row's first entry, or the end of the scan. */
Entry index_entry(const Index *index, int row, int tile);
uint32_t entry_bit(const Index *index, int row, int tile); /* its `bit` alone */

#endif
