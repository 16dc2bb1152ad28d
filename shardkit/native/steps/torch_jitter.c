/* Brightness, contrast, saturation, hue and grey, in torchvision's order of float32 operations.
 * A block of pixels goes through all the steps while it is in the cache, and each step leaves whole numbers. */
#include <string.h>

#include "steps.h"

/* torch sums floats in 4 vectors of 8 lanes. Past 2^24 the total is rounded, so the order shows in the mean. */
enum { LANES = 8, SUMS = 4 * LANES };
typedef struct { uint64_t lane[SUMS], rest; } GreySum;

INLINE float whole(float value) { return (float)(int)value; }
INLINE float level(float value) { return (float)to_level((int)value); }
INLINE float grey(float r, float g, float b) { return whole(FUSED(b, 0.114f, FUSED(g, 0.587f, r * 0.2989f))); }

INLINE void brighten(float *values, int count, float factor) {
    for (int i = 0; i < count; i++) values[i] = level(values[i] * factor); /* vectorised */
}

INLINE void contrast(float *values, int count, float factor, float rest, float mean) {
    for (int i = 0; i < count; i++) values[i] = level(FUSED(mean, rest, values[i] * factor)); /* vectorised */
}

INLINE void saturate(Planes *p, int count, float factor, float rest) {
    for (int i = 0; i < count; i++) { /* vectorised */
        float r = p->channel[0][i], g = p->channel[1][i], b = p->channel[2][i], y = grey(r, g, b);
        p->channel[0][i] = level(FUSED(y, rest, r * factor));
        p->channel[1][i] = level(FUSED(y, rest, g * factor));
        p->channel[2][i] = level(FUSED(y, rest, b * factor));
    }
}

/* By masks, since GCC turns several choices on one condition into a branch, and then does not vectorise. */
INLINE float pick(int condition, float yes, float no) {
    union { float value; int32_t bits; } a = {yes}, b = {no};
    b.bits ^= (a.bits ^ b.bits) & -condition;
    return b.value;
}

/* Three short loops, since a processor overlaps few turns of one long chain of divisions. */
INLINE void turn_hue(Planes *p, int count, float shift) {
    float *red = p->channel[0], *green = p->channel[1], *blue = p->channel[2];
    float hue[BLOCK], saturation[BLOCK], value[BLOCK];
    for (int i = 0; i < count; i++) { /* vectorised */
        float r = red[i] * (float)(1.0 / 255), g = green[i] * (float)(1.0 / 255), b = blue[i] * (float)(1.0 / 255);
        float most = MAX(r, g), least = MIN(r, g);
        most = MAX(most, b), least = MIN(least, b);
        float range = most - least, divisor = MAX(range, 1e-9f); /* Where the range is 0, so is what it divides. */
        float ahead = most == g ? r : g, behind = most == g ? b : r, start = most == g ? 2.0f : 4.0f;
        ahead = most == r ? b : ahead, behind = most == r ? g : behind, start = most == r ? 0.0f : start;
        hue[i] = ((most - ahead) / divisor + start) - (most - behind) / divisor;
        saturation[i] = range / MAX(most, 1e-9f);
        value[i] = most;
    }
    for (int i = 0; i < count; i++) { /* vectorised */
        float h = hue[i] * (float)(1.0 / 6) + 1.0f;
        h = (h - whole(h)) + shift;
        h = (h - whole(h)) + (h < 0 ? 1.0f : 0.0f);
        hue[i] = h < 1 ? h * 6 : 0.0f;
    }
    for (int i = 0; i < count; i++) { /* vectorised */
        int sector = (int)hue[i];
        float s = saturation[i], v = value[i], part = s * (hue[i] - (float)sector), rest = 1.0f - s;
        float middle = pick(sector & 1, 1.0f - part, part + rest) * v;
        float top = whole(v * 255.999f), low = whole(rest * v * 255.999f), between = whole(middle * 255.999f);
        /* Each pair of sectors has these two and the lowest in the same order, from red, green or blue on. */
        float first = pick(sector & 1, between, top), second = pick(sector & 1, top, between);
        red[i] = pick(sector > 1, pick(sector > 3, second, low), first);
        green[i] = pick(sector > 1, pick(sector > 3, low, first), second);
        blue[i] = pick(sector > 1, pick(sector > 3, first, second), low);
    }
}

INLINE void to_grey(const Planes *__restrict p, int count, float *__restrict out) {
    for (int i = 0; i < count; i++) /* vectorised */
        out[i] = grey(p->channel[0][i], p->channel[1][i], p->channel[2][i]);
}

INLINE void add_grey(const Planes *p, int count, int channels, GreySum *sum) {
    float greys[BLOCK], lanes[SUMS] = {0};
    if (channels == 3) to_grey(p, count, greys);
    const float *values = channels == 3 ? greys : p->channel[0];
    int i = 0;
    for (; i + SUMS <= count; i += SUMS)
        for (int j = 0; j < SUMS; j++) lanes[j] += values[i + j];
    for (; i + LANES <= count; i += LANES)
        for (int j = 0; j < LANES; j++) lanes[j] += values[i + j];
    for (; i < count; i++) sum->rest += (uint32_t)values[i];
    for (int j = 0; j < SUMS; j++) sum->lane[j] += (uint32_t)(int)lanes[j];
}

static float mean_of(const GreySum *sum, size_t count) {
    float total = (float)sum->rest;
    for (const uint64_t *lane = sum->lane; lane < sum->lane + LANES; lane++)
        total += (float)lane[0] + (float)lane[LANES] + (float)lane[2 * LANES] + (float)lane[3 * LANES];
    return total / (float)count;
}

/* One pass over the image, which may be `out`. Only the first step may be a contrast, about `mean`.
 * With a `sum`, the result's grey is added to it. */
INLINE void jitter_pass(Image image, const Op *steps, size_t length, float mean, GreySum *sum, uint8_t *out) {
    Planes p;
    int channels = image.channels;
    for (size_t at = 0, total = pixel_count(image); at < total; at += BLOCK) {
        int count = (int)MIN(total - at, BLOCK);
        split(image.data + channels * at, count, channels, &p);
        for (const Op *step = steps; step < steps + length; step++) {
            float factor = (float)step->as.factor, rest = (float)(1.0 - step->as.factor);
            for (int c = 0; c < channels; c++) {
                if (step->code == TORCH_BRIGHTNESS) brighten(p.channel[c], count, factor);
                if (step->code == TORCH_CONTRAST) contrast(p.channel[c], count, factor, rest, mean);
            }
            if (step->code == TORCH_SATURATION && channels == 3) saturate(&p, count, factor, rest);
            if (step->code == TORCH_HUE && channels == 3) turn_hue(&p, count, factor);
        }
        if (sum) add_grey(&p, count, channels, sum);
        if (length || !sum) join(p.channel[0], p.channel[1], p.channel[2], count, channels, out + channels * at);
    }
}
AVX2_COPY(jitter_pass, (Image image, const Op *steps, size_t length, float mean, GreySum *sum, uint8_t *out),
          (image, steps, length, mean, sum, out))

/* torch fuses a contrast's multiply-add for most values, but not always for the last few. */
static int depends_on_fusing(Image image, double amount, float mean) {
    float factor = (float)amount, rest = (float)(1.0 - amount);
    for (int i = 0; i < 256; i++) {
        float own = (float)i * factor;
        if (level(FUSED(mean, rest, own)) != level(own + mean * rest) &&
            memchr(image.data, i, pixel_count(image) * image.channels))
            return 1;
    }
    return 0;
}

Error torch_jitter(Image image, const Op *steps, size_t count, uint8_t *out) {
    /* A contrast needs the mean of the whole image before it, so it starts a pass. */
    float mean = 0;
    for (size_t first = 0, last = 0; last <= count; first = last++) {
        while (last < count && steps[last].code != TORCH_CONTRAST) last++;
        GreySum sum = {{0}, 0};
        DISPATCHED(jitter_pass, image, steps + first, last - first, mean, last < count ? &sum : NULL, out);
        mean = mean_of(&sum, pixel_count(image));
        if (last > first) image.data = out;
        if (last < count && depends_on_fusing(image, steps[last].as.factor, mean))
            return "this contrast depends on which of its multiply-adds torch fuses";
    }
    return NULL;
}

INLINE void grey_pass(Image image, Image out) {
    Planes p;
    float greys[BLOCK];
    for (size_t at = 0, total = pixel_count(image); at < total; at += BLOCK) {
        int count = (int)MIN(total - at, BLOCK);
        split(image.data + 3 * at, count, 3, &p);
        to_grey(&p, count, greys);
        join(greys, greys, greys, count, out.channels, out.data + out.channels * at);
    }
}
AVX2_COPY(grey_pass, (Image image, Image out), (image, out))

void torch_grey(Image image, Image out) {
    if (image.channels == 3) DISPATCHED(grey_pass, image, out);
    else recolour(image, &(Op){GREY, out.channels}, 1, out);
}
