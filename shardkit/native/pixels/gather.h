/* Copies in which each row and each column of the result names its source. Crops, flips, borders and
 * nearest-neighbour resizes all come to that. */
#ifndef SHARDKIT_GATHER_H
#define SHARDKIT_GATHER_H

#include "../native.h"

#define BORDER (-1)

/* Along one axis: for each of `count` places in the result, one of the source's `length`, or BORDER. */
typedef struct { const int32_t *from; int count, length; } Lookup;

/* `fill` is the border's pixel, and its size is that of every pixel. */
void gather(const uint8_t *source, Lookup rows, Lookup columns, Span fill, uint8_t *out);

/* `runs` go down the columns, and start with zeros. */
Error render_runs(const int64_t *runs, size_t count, Lookup rows, Lookup columns, uint8_t fill, uint8_t *out);

#endif
