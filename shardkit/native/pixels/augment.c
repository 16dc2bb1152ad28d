/* Crop, flip, colour jitter and normalisation of one RGB image, a cache-sized run of pixels at a time. */
#include "pixels.h"

#define RUN 256

typedef struct { float r[RUN], g[RUN], b[RUN]; } Run;

INLINE float luma(const Run *p, int i) { return p->r[i] * 0.2989f + p->g[i] * 0.587f + p->b[i] * 0.114f; }

INLINE float unit(float x) {
    x = x > 0 ? x : 0;
    return x < 1 ? x : 1;
}

INLINE void read_run(const uint8_t *image, const FusedOps *ops, size_t pixel, int count, Run *p) {
    uint8_t split[3][RUN];
    const uint8_t *r = split[0], *g = split[1], *b = split[2];
    if (ops->in.planar) {
        size_t plane = (size_t)ops->in.height * (size_t)ops->in.width;
        r = image + pixel, g = r + plane, b = g + plane;
    } else {
        const uint8_t *in = image + 3 * pixel;
        for (int i = 0; i < count; i++)
            split[0][i] = in[3 * i], split[1][i] = in[3 * i + 1], split[2][i] = in[3 * i + 2];
    }
    float scale = ops->scale;
    for (int i = 0; i < count; i++) p->r[i] = r[i] * scale, p->g[i] = g[i] * scale, p->b[i] = b[i] * scale;
}

INLINE void jitter(Run *p, int count, const float *draw, int jitters, float mean) {
    for (int j = 0; j < jitters; j++) {
        float factor = draw[FACTOR + j];
        float own = draw[ORDER + j] == DRAWN_SATURATION ? 1 - factor : 0;
        float flat = draw[ORDER + j] == DRAWN_CONTRAST ? (1 - factor) * mean : 0;
        for (int i = 0; i < count; i++) {
            float blend = luma(p, i) * own + flat;
            p->r[i] = unit(p->r[i] * factor + blend);
            p->g[i] = unit(p->g[i] * factor + blend);
            p->b[i] = unit(p->b[i] * factor + blend);
        }
    }
}

INLINE float mean_luma(const uint8_t *image, const FusedOps *ops, size_t corner, const float *draw, int jitters) {
    Run run;
    double sums[RUN] = {0}, total = 0;
    for (int y = 0; y < ops->out.height; y++)
        for (int x = 0; x < ops->out.width; x += RUN) {
            int count = MIN(RUN, ops->out.width - x);
            read_run(image, ops, corner + (size_t)y * (size_t)ops->in.width + (size_t)x, count, &run);
            jitter(&run, count, draw, jitters, 0);
            for (int i = 0; i < count; i++) sums[i] += luma(&run, i);
        }
    for (int i = 0; i < RUN; i++) total += sums[i];
    return (float)(total / ops->out.height / ops->out.width);
}

INLINE void write_run(const Run *p, const FusedOps *ops, size_t pixel, int count, float *out) {
    const FusedOps k = *ops; /* a copy, which the stores below cannot alias */
    if (k.out.planar) {
        size_t plane = (size_t)k.out.height * (size_t)k.out.width;
        const float *in[3] = {p->r, p->g, p->b};
        for (int c = 0; c < 3; c++)
            for (int i = 0; i < count; i++) out[c * plane + pixel + i] = in[c][i] * k.gain[c] + k.bias[c];
        return;
    }
    out += 3 * pixel;
    for (int i = 0; i < count; i++) {
        out[3 * i] = p->r[i] * k.gain[0] + k.bias[0];
        out[3 * i + 1] = p->g[i] * k.gain[1] + k.bias[1];
        out[3 * i + 2] = p->b[i] * k.gain[2] + k.bias[2];
    }
}

/* Interleaved pixels that are only normalised need not be split into channels. */
INLINE void normalise(const uint8_t *__restrict in, const FusedOps *ops, size_t count, float *__restrict out) {
    enum { PERIOD = 96 }; /* whole pixels, and whole vectors */
    float gain[PERIOD], bias[PERIOD], scale = ops->scale;
    for (int i = 0; i < PERIOD; i++) gain[i] = ops->gain[i % 3], bias[i] = ops->bias[i % 3];
    for (; count >= PERIOD; count -= PERIOD, in += PERIOD, out += PERIOD)
        for (int i = 0; i < PERIOD; i++) out[i] = in[i] * scale * gain[i] + bias[i];
    for (size_t i = 0; i < count; i++) out[i] = in[i] * scale * gain[i] + bias[i];
}

INLINE void convert(const uint8_t *image, const FusedOps *ops, const float *draw, float *out) {
    int width = ops->out.width, flip = draw[FLIP] > 0;
    int whole = ops->in.height == ops->out.height && ops->in.width == width;
    if (whole && !ops->in.planar && !ops->out.planar && !flip && !ops->jitters && !(draw[GRAY] > 0)) {
        normalise(image, ops, (size_t)ops->out.height * (size_t)width * 3, out);
        return;
    }
    size_t corner = (size_t)draw[TOP] * (size_t)ops->in.width + (size_t)draw[LEFT];
    float mean = 0;
    for (int j = 0; j < ops->jitters; j++)
        if (draw[ORDER + j] == DRAWN_CONTRAST) mean = mean_luma(image, ops, corner, draw, j);
    Run run, mirrored;
    for (int y = 0; y < ops->out.height; y++)
        for (int x = 0; x < width; x += RUN) {
            int count = MIN(RUN, width - x), from = flip ? width - x - count : x;
            read_run(image, ops, corner + (size_t)y * (size_t)ops->in.width + (size_t)from, count, &run);
            jitter(&run, count, draw, ops->jitters, mean);
            if (draw[GRAY] > 0)
                for (int i = 0; i < count; i++) run.r[i] = run.g[i] = run.b[i] = luma(&run, i);
            if (flip)
                for (int i = 0, j = count - 1; i < count; i++, j--)
                    mirrored.r[i] = run.r[j], mirrored.g[i] = run.g[j], mirrored.b[i] = run.b[j];
            write_run(flip ? &mirrored : &run, ops, (size_t)y * (size_t)width + (size_t)x, count, out);
        }
}

AVX2_COPY(convert, (const uint8_t *image, const FusedOps *ops, const float *draw, float *out), (image, ops, draw, out))

Error augment(const uint8_t *image, const FusedOps *ops, const float *draw, float *out) {
    if (ops->jitters < 0 || ops->jitters > 3) return "there are at most three jitters";
    /* Written so that a NaN fails. */
    if (!(draw[TOP] >= 0 && (double)draw[TOP] <= ops->in.height - ops->out.height && draw[LEFT] >= 0 &&
          (double)draw[LEFT] <= ops->in.width - ops->out.width))
        return "the crop lies outside the image";
    DISPATCHED(convert, image, ops, draw, out);
    return NULL;
}
