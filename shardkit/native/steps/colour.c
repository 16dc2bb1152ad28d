/* Pillow's operations on single pixels. A block of pixels goes through all of a pass while it is in the cache. */
#include <string.h>

#include "steps.h"

INLINE void to_grey(const Levels *p, int count, uint8_t *__restrict out) {
    for (int i = 0; i < count; i++) { /* vectorised */
        /* The weights 19595, 38470 and 7471 by their bytes, as 16-bit lanes are twice as many. */
        uint16_t r = p->channel[0][i], g = p->channel[1][i], b = p->channel[2][i];
        uint16_t low = (uint16_t)(r * 139 + g * 70 + b * 47), high = (uint16_t)(r * 76 + g * 150 + b * 29 + 128);
        out[i] = (uint8_t)((uint16_t)(high + (low >> 8)) >> 8);
    }
}

/* Floats are made from four bytes of a word in turn, which keeps each in its lane. Widening bytes moves them across. */
INLINE float byte_of(uint32_t four, int k) { return (float)(int)(four >> 8 * k & 255); }

/* convert("HSV"), whose floats decide the hues that fall on a whole number. Only the middle channel needs a division:
 * the hue, in sixths of a turn, is an odd number plus or minus that channel's share of the range. */
INLINE void to_hsv(Levels *p, int count) {
    enum { RANGE, BELOW, SIXTHS }; /* The last is that odd number plus 2, and 128 more for a minus. */
    Levels parts;
    for (int i = 0; i < (count + 3) / 4 * 4; i++) { /* vectorised */
        uint8_t r = p->channel[0][i], g = p->channel[1][i], b = p->channel[2][i], upper = MAX(r, g), lower = MIN(r, g);
        uint8_t most = MAX(upper, b), least = MIN(lower, b), middle = r ^ g ^ b ^ most ^ least;
        uint8_t sixths = r == most ? 1 : 7;
        sixths = r == least ? 5 : sixths, sixths = b == least ? 3 : sixths;
        /* It is a minus if the channel after the lowest is the highest. */
        uint8_t after = r == least ? g : b;
        after = b == least ? r : after;
        parts.channel[SIXTHS][i] = sixths | (after == most ? 128 : 0);
        parts.channel[RANGE][i] = most - least, parts.channel[BELOW][i] = most - middle, p->channel[2][i] = most;
    }
    for (int i = 0; i < (count + 3) / 4; i++) { /* vectorised */
        uint32_t hues = 0, saturations = 0;
        for (int k = 0; k < 4; k++) {
            float range = byte_of(parts.fours[RANGE][i], k), most = byte_of(p->fours[2][i], k);
            union { float value; uint32_t bits; } share = {byte_of(parts.fours[BELOW][i], k) / MAX(range, 1.0f)};
            share.bits |= parts.fours[SIXTHS][i] << 8 * (3 - k) & 0x80000000;
            float h = (byte_of(parts.fours[SIXTHS][i] & 0x07070707, k) - 2) + share.value;
            float turn = FUSED(h, 1.0f / 6, h < 0 ? 1.0f : h * (float)(1.0 / 6 - (float)(1.0 / 6)));
            hues |= (uint32_t)(int)(turn * 255) << 8 * k;
            saturations |= (uint32_t)(int)(range * 255 / MAX(most, 1.0f)) << 8 * k;
        }
        p->fours[0][i] = hues, p->fours[1][i] = saturations;
    }
}

/* No result is near a half, so integers round as Pillow's floats do. */
INLINE void from_hsv(Levels *p, int count, uint8_t shift) {
    uint8_t *red = p->channel[0], *green = p->channel[1], *blue = p->channel[2];
    uint8_t sectors[BLOCK], lows[BLOCK], middles[BLOCK];
    for (int i = 0; i < count; i++) { /* vectorised */
        uint16_t place = (uint16_t)(2 * (uint8_t)(red[i] + shift)), sector = place / 85, part = place % 85;
        uint16_t drop = (uint16_t)(green[i] * blue[i]), share = sector & 1 ? part : 85 - part;
        /* drop * share / 85 + 127.5, within 16 bits. */
        uint16_t less = (uint16_t)(drop / 85 * share + (uint16_t)(drop % 85 * share + 10837) / 85);
        sectors[i] = (uint8_t)sector;
        lows[i] = (uint8_t)(blue[i] - (uint16_t)(drop + 127) / 255);
        middles[i] = (uint8_t)(blue[i] - less / 255);
    }
    for (int i = 0; i < count; i++) { /* vectorised */
        uint8_t sector = sectors[i], top = blue[i], low = lows[i], swap = (top ^ middles[i]) & -(sector & 1);
        /* Each pair of sectors has these two and the lowest in the same order, from red, green or blue on. */
        uint8_t first = top ^ swap, second = middles[i] ^ swap, pair = sector & 6;
        uint8_t by_green = -(pair == 2), by_blue = -(pair == 4);
        red[i] = first ^ ((first ^ low) & by_green) ^ ((first ^ second) & by_blue);
        green[i] = second ^ ((second ^ first) & by_green) ^ ((second ^ low) & by_blue);
        blue[i] = low ^ ((low ^ second) & by_green) ^ ((low ^ first) & by_blue);
    }
}

/* An operation, or with none the tables of several. */
typedef struct { const Op *op; Table tables[3]; } Step;

INLINE int apply(const Step *step, Levels *p, int count, int channels) {
    const Op *op = step->op;
    uint8_t grey[BLOCK];
    if (!op) {
        for (int c = 0; c < channels; c++) apply_table(step->tables + c, p->channel[c], count, p->channel[c]);
    } else if (op->code == HUE) {
        to_hsv(p, count);
        from_hsv(p, count, (uint8_t)op->option);
    } else if (op->code == PERMUTE) {
        Levels before = *p;
        for (int c = 0; c < 3; c++) memcpy(p->channel[c], before.channel[op->as.order[c]], BLOCK);
    } else if (op->code == GREY) {
        if (channels == 3) to_grey(p, count, grey);
        else memcpy(grey, p->channel[0], BLOCK);
        for (int c = 0; c < op->option; c++) memcpy(p->channel[c], grey, BLOCK);
        return op->option;
    } else if (channels == 3) {
        to_grey(p, count, grey);
        for (int c = 0; c < 3; c++) blend_levels(grey, p->channel[c], (float)op->as.factor, count, p->channel[c]);
    }
    return channels;
}

INLINE void colour_pass(Image image, const Step *steps, int length, Image out) {
    Levels p = {0};
    for (size_t at = 0, total = pixel_count(image); at < total; at += BLOCK) {
        int count = (int)MIN(total - at, BLOCK), channels = image.channels;
        split_levels(image.data + channels * at, count, channels, &p);
        for (int i = 0; i < length; i++) channels = apply(steps + i, &p, count, channels);
        join_levels(&p, count, channels, out.data + channels * at);
    }
}
AVX2_COPY(colour_pass, (Image image, const Step *steps, int length, Image out), (image, steps, length, out))

INLINE void sum_grey(Image image, uint64_t *total) {
    Levels p;
    uint8_t greys[BLOCK];
    for (size_t at = 0, size = pixel_count(image); at < size; at += BLOCK) {
        int count = (int)MIN(size - at, BLOCK);
        uint16_t sum = 0;
        if (image.channels == 3) split_levels(image.data + 3 * at, count, 3, &p), to_grey(&p, count, greys);
        const uint8_t *levels = image.channels == 3 ? greys : image.data + at;
        for (int i = 0; i < count; i++) sum += levels[i]; /* vectorised */
        *total += sum;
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
        if (is_table) add_table(image, op, folds, steps[length - 1].tables);
    }
    const Table *t = steps->tables;
    int alike = length == 1 && !steps->op && (image.channels == 1 || (!memcmp(t[0].levels, t[1].levels, 256) &&
                                                                      !memcmp(t[0].levels, t[2].levels, 256)));
    if (alike) apply_table(t, image.data, pixel_count(image) * image.channels, out.data);
    else DISPATCHED(colour_pass, image, steps, length, out);
}
