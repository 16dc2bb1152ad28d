/* Pillow's operations on single pixels. A block of pixels goes through all of a pass while it is in the cache. */
#include <stdlib.h>
#include <string.h>

#include "steps.h"

/* An operation, or with none the tables of several. */
typedef struct { const Op *op; Blend blend; Table tables[3]; } Step;

static int apply(const Step *step, Levels *p, int count, int channels) {
    const Op *op = step->op;
    uint8_t grey[LEVELS];
    if (!op) {
        for (int c = 0; c < channels; c++) apply_table(step->tables + c, p->channel[c], count, p->channel[c]);
    } else if (op->code == HUE) {
        shift_hue(p, count, (uint8_t)op->option);
    } else if (op->code == PERMUTE) {
        Levels before = *p;
        for (int c = 0; c < 3; c++) memcpy(p->channel[c], before.channel[op->as.order[c]], LEVELS);
    } else if (op->code == GREY) {
        if (channels == 3) grey_levels(p, count, grey), memcpy(p->channel[0], grey, LEVELS);
        for (int c = 1; c < op->option; c++) memcpy(p->channel[c], p->channel[0], LEVELS);
        return op->option;
    } else if (channels == 3) {
        grey_levels(p, count, grey);
        for (int c = 0; c < 3; c++) blend_levels(grey, p->channel[c], step->blend, count, p->channel[c]);
    }
    return channels;
}

static void colour_pass(Image image, const Step *steps, int length, Image out) {
    Levels p = {0};
    for (size_t at = 0, total = pixel_count(image); at < total; at += LEVELS) {
        int count = (int)MIN(total - at, LEVELS), channels = image.channels;
        split_levels(image.data + channels * at, count, channels, &p);
        for (int i = 0; i < length; i++) channels = apply(steps + i, &p, count, channels);
        join_levels(&p, count, channels, out.data + channels * at);
    }
}

INLINE void sum_grey(Image image, uint64_t *total) {
    Levels p;
    uint8_t greys[LEVELS], zeros[LEVELS] = {0}; /* A sum of differences is one instruction. */
    for (size_t at = 0, size = pixel_count(image); at < size; at += LEVELS) {
        int count = (int)MIN(size - at, LEVELS);
        int sum = 0;
        if (image.channels == 3) split_levels(image.data + 3 * at, count, 3, &p), grey_levels(&p, count, greys);
        const uint8_t *levels = image.channels == 3 ? greys : image.data + at;
        for (int i = 0; i < count; i++) sum += abs(levels[i] - zeros[i]); /* vectorised */
        *total += (uint64_t)sum;
    }
}
AVX2_COPY(sum_grey, (Image image, uint64_t *total), (image, total))

int mean_grey(Image image) {
    uint64_t total = 0;
    DISPATCHED(sum_grey, image, &total);
    return (int)((double)total / (double)pixel_count(image) + 0.5);
}

void recolour(Image image, const Op *ops, size_t count, Image out) {
    Step steps[LONGEST_PASS];
    int length = 0;
    for (const Op *op = ops; op < ops + count; op++) {
        int is_table = op->code != SATURATION && op->code != HUE && op->code != GREY && op->code != PERMUTE;
        int folds = is_table && length && !steps[length - 1].op;
        if (!folds) steps[length++].op = is_table ? NULL : op;
        if (op->code == SATURATION) steps[length - 1].blend = make_blend(op->as.factor);
        if (is_table) add_table(image, op, folds, steps[length - 1].tables);
    }
    const Table *t = steps->tables;
    int alike = length == 1 && !steps->op && (image.channels == 1 || (!memcmp(t[0].levels, t[1].levels, 256) &&
                                                                      !memcmp(t[0].levels, t[2].levels, 256)));
    if (alike) apply_table(t, image.data, pixel_count(image) * image.channels, out.data);
    else colour_pass(image, steps, length, out);
}
