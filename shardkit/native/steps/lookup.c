/* Turns a batch's levels into the items that a table holds for them, as ToTensor and Normalize come to. */
#include <string.h>

#include "steps.h"

/* `item` and `channels` are constants, so each copy is one move. */
INLINE void look_up_run(const uint8_t *__restrict levels, size_t step, size_t count, const uint8_t *__restrict table,
                        size_t item, int channels, uint8_t *__restrict out) {
    for (size_t i = 0; i < count; i++, levels += step)
        for (int c = 0; c < channels; c++, out += item) memcpy(out, table + (256 * c + levels[c]) * item, item);
}

INLINE void look_up_items(const uint8_t *levels, Batch b, const uint8_t *table, size_t item, uint8_t *out) {
    if (b.channels == 1) look_up_run(levels, 1, b.count * b.pixels, table, item, 1, out);
    else if (!b.planar) look_up_run(levels, 3, b.count * b.pixels, table, item, 3, out);
    else
        for (size_t plane = 0; plane < 3 * b.count; plane++)
            look_up_run(levels + plane / 3 * 3 * b.pixels + plane % 3, 3, b.pixels, table + plane % 3 * 256 * item,
                        item, 1, out + plane * b.pixels * item);
}

void look_up(const uint8_t *levels, Batch batch, const void *table, void *out) {
    if (batch.item == 2) look_up_items(levels, batch, table, 2, out);
    else if (batch.item == 4) look_up_items(levels, batch, table, 4, out);
    else look_up_items(levels, batch, table, 8, out);
}
