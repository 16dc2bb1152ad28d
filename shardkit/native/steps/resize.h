/* What the files of the resize share. */
#ifndef SHARDKIT_RESIZE_H
#define SHARDKIT_RESIZE_H

#include "steps.h"

enum { PRECISION = 22 }; /* The weights' fractional bits. torch's coarser weights are scaled up to it. */
enum { BAND = 32 };      /* The rows that are resized across at once. */

/* Along one axis. A line is a row or a column. */
typedef struct {
    int count, widest;  /* the outputs, and the most taps that one has */
    int start, stop;    /* the source lines that have weight */
    int direction;      /* from a tap to the next: -1 under a mirror */
    int *firsts, *taps; /* each output's first source line, and how many it has. Free `firsts` alone. */
    /* Taps 2k and 2k + 1 of output i are at k * count + i. A weight is high * 2^16 + low, both signed. A word of
     * `lows` holds the two taps' halves, and one of `highs` their two bytes, twice. */
    uint32_t *lows, *highs;
} Filter;

/* resize_weights.c */
Error make_filter(Axis axis, int bicubic, int like_torch, Filter *filter);

/* resize_lines.c */
typedef struct { uint8_t *data; ptrdiff_t stride; int first; } Lines; /* `data` is the line numbered `first`. */

INLINE uint8_t *line_at(Lines lines, int line) { return lines.data + (line - lines.first) * lines.stride; }

/* Makes `size` bytes of each output line from `first` to `stop`. */
void blend_lines(const Filter *filter, int first, int stop, Lines in, size_t size, Lines out);

/* Byte x of row y is byte y of column x. Both take `size` bytes of each row. */
void to_columns(uint8_t *const rows[BAND], int size, uint8_t *columns);
void from_columns(uint8_t *const rows[BAND], int size, uint8_t *columns);

#endif
