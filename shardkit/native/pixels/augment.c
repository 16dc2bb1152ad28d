/* Crop, flip, colour jitter and normalisation of one RGB image, a cache-sized run of pixels at a time. */
#include "batch.h"

#define RUN 256

typedef struct { float r[RUN], g[RUN], b[RUN]; } Run;

INLINE float luma(const Run *p, int i) { return p->r[i] * 0.2989f + p->g[i] * 0.587f + p->b[i] * 0.114f; }

INLINE float unit(float x) {
    x = x > 0 ? x : 0;
    return x < 1 ? x : 1;
}

INLINE void read_run(const uint8_t *image, const Recipe *recipe, size_t pixel, int count, Run *p) {
    uint8_t split[3][RUN];
    const uint8_t *r = split[0], *g = split[1], *b = split[2];
    if (recipe->in.planar) {
        size_t plane = (size_t)recipe->in.height * (size_t)recipe->in.width;
        r = image + pixel, g = r + plane, b = g + plane;
    } else {
        const uint8_t *in = image + 3 * pixel;
        for (int i = 0; i < count; i++)
            split[0][i] = in[3 * i], split[1][i] = in[3 * i + 1], split[2][i] = in[3 * i + 2];
    }
    float scale = recipe->scale;
    for (int i = 0; i < count; i++) p->r[i] = r[i] * scale, p->g[i] = g[i] * scale, p->b[i] = b[i] * scale;
}

INLINE void jitter(Run *p, int count, const float *draw, int jitters, float mean) {
    for (int j = 0; j < jitters; j++) {
        float factor = draw[FACTOR + j];
        float own = draw[ORDER + j] == SATURATION ? 1 - factor : 0;
        float flat = draw[ORDER + j] == CONTRAST ? (1 - factor) * mean : 0;
        for (int i = 0; i < count; i++) {
            float blend = luma(p, i) * own + flat;
            p->r[i] = unit(p->r[i] * factor + blend);
            p->g[i] = unit(p->g[i] * factor + blend);
            p->b[i] = unit(p->b[i] * factor + blend);
        }
    }
}

INLINE float mean_luma(const uint8_t *image, const Recipe *recipe, size_t corner, const float *draw, int jitters) {
    Run run;
    double sums[RUN] = {0}, total = 0;
    for (int y = 0; y < recipe->out.height; y++)
        for (int x = 0; x < recipe->out.width; x += RUN) {
            int count = MIN(RUN, recipe->out.width - x);
            read_run(image, recipe, corner + (size_t)y * (size_t)recipe->in.width + (size_t)x, count, &run);
            jitter(&run, count, draw, jitters, 0);
            for (int i = 0; i < count; i++) sums[i] += luma(&run, i);
        }
    for (int i = 0; i < RUN; i++) total += sums[i];
    return (float)(total / recipe->out.height / recipe->out.width);
}

INLINE void write_run(const Run *p, const Recipe *recipe, size_t pixel, int count, float *out) {
    const Recipe k = *recipe; /* a copy, which the stores below cannot alias */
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

INLINE void convert(const uint8_t *image, const Recipe *recipe, const float *draw, float *out) {
    int width = recipe->out.width, flip = draw[FLIP] > 0;
    size_t corner = (size_t)draw[TOP] * (size_t)recipe->in.width + (size_t)draw[LEFT];
    float mean = 0;
    for (int j = 0; j < recipe->jitters; j++)
        if (draw[ORDER + j] == CONTRAST) mean = mean_luma(image, recipe, corner, draw, j);
    Run run, mirrored;
    for (int y = 0; y < recipe->out.height; y++)
        for (int x = 0; x < width; x += RUN) {
            int count = MIN(RUN, width - x), from = flip ? width - x - count : x;
            read_run(image, recipe, corner + (size_t)y * (size_t)recipe->in.width + (size_t)from, count, &run);
            jitter(&run, count, draw, recipe->jitters, mean);
            if (draw[GRAY] > 0)
                for (int i = 0; i < count; i++) run.r[i] = run.g[i] = run.b[i] = luma(&run, i);
            if (flip)
                for (int i = 0, j = count - 1; i < count; i++, j--)
                    mirrored.r[i] = run.r[j], mirrored.g[i] = run.g[j], mirrored.b[i] = run.b[j];
            write_run(flip ? &mirrored : &run, recipe, (size_t)y * (size_t)width + (size_t)x, count, out);
        }
}

#if HAVE_AVX2
AVX2 static void convert_avx2(const uint8_t *image, const Recipe *recipe, const float *draw, float *out) {
    convert(image, recipe, draw, out);
}
#endif

Error augment(const uint8_t *image, const Recipe *recipe, const float *draw, float *out) {
    if (recipe->jitters < 0 || recipe->jitters > 3) return "there are at most three jitters";
    /* Written so that a NaN fails. */
    if (!(draw[TOP] >= 0 && (double)draw[TOP] <= recipe->in.height - recipe->out.height && draw[LEFT] >= 0 &&
          (double)draw[LEFT] <= recipe->in.width - recipe->out.width))
        return "the crop lies outside the image";
#if HAVE_AVX2
    if (cpu_has_avx2()) {
        convert_avx2(image, recipe, draw, out);
        return NULL;
    }
#endif
    convert(image, recipe, draw, out);
    return NULL;
}
