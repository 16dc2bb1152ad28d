/* The weights of Pillow's and torch's antialiased resizes, which differ only in how they are rounded.
 * The loops run along the outputs, one tap at a time, so that they vectorise however few the taps are. */
#include <stdlib.h>

#include "resize.h"

/* The source has `size` pixels from `origin`, and the outputs start `lead` into it. */
typedef struct { int origin, size, room, bicubic, like_torch; double lead, scale, support; } Kernel;

INLINE double cubic(double x, int like_torch) {
    double near = (1.5 * x - 2.5) * x * x + 1;
    double far = like_torch ? ((-0.5 * x + 2.5) * x - 4) * x + 2 : (((x - 5) * x + 8) * x - 4) * -0.5;
    far = x < 2 ? far : 0;
    return x < 1 ? near : far;
}

/* For the outputs first, first + step and so on. `weights` gets a row for each tap, and has two more to work in. */
INLINE void weigh(Kernel k, int first, int step, int count, int *__restrict lows, int *__restrict highs,
                  double *weights) {
    double *__restrict centres = weights + (size_t)k.room * count, *__restrict totals = centres + count;
    double inverse = 1 / MAX(k.scale, 1);
    for (int i = 0; i < count; i++) { /* vectorised */
        double centre = centres[i] = k.lead + k.scale * (first + step * i + 0.5);
        int low = (int)(centre - k.support + 0.5), high = (int)(centre + k.support + 0.5);
        lows[i] = MAX(low, 0), highs[i] = MIN(high, k.size), totals[i] = 0;
    }
    for (int tap = 0; tap < k.room; tap++) {
        double *__restrict row = weights + (size_t)tap * count;
        for (int i = 0; i < count; i++) { /* vectorised */
            double x = fabs((lows[i] + tap - centres[i] + 0.5) * inverse);
            row[i] = lows[i] + tap < highs[i] ? x : 2;
        }
        if (!k.bicubic) for (int i = 0; i < count; i++) row[i] = MAX(1 - row[i], 0); /* vectorised */
        else if (k.like_torch) for (int i = 0; i < count; i++) row[i] = cubic(row[i], 1); /* vectorised */
        else for (int i = 0; i < count; i++) row[i] = cubic(row[i], 0); /* vectorised */
        for (int i = 0; i < count; i++) totals[i] += row[i]; /* vectorised */
    }
    /* Every centre lies within half a pixel of a tap, so this bound only keeps a hostile size from dividing by 0. */
    for (int tap = 0; tap < k.room; tap++) {
        double *__restrict row = weights + (size_t)tap * count;
        for (int i = 0; i < count; i++) row[i] /= MAX(totals[i], 0.25); /* vectorised */
    }
}

/* torch takes as many bits as its heaviest weight leaves of 16. That of an output that is not wanted counts too. */
INLINE int torch_precision(const double *weights, size_t count) {
    int heaviest = 0, precision = 1;
    for (size_t i = 0; i < count; i++) { /* vectorised */
        int weight = (int)(weights[i] * (1 << 29));
        heaviest = MAX(heaviest, weight);
    }
    /* Rounded, the weight must stay under 2^15 with one bit more. */
    while (precision < PRECISION && heaviest < 65535.0 * (1 << 27 >> precision)) precision++;
    return precision;
}

INLINE int to_fixed(double weight, int precision) {
    weight *= 1 << precision;
    return (int)(weight + copysign(0.5, weight)) * (1 << (PRECISION - precision));
}

INLINE void pack(const double *weights, int room, int precision, Filter *filter) {
    int count = filter->count, *__restrict taps = filter->taps;
    for (int i = 0; i < count; i++) taps[i] = 1;
    for (int tap = 0; tap < room; tap += 2) {
        const double *row = weights + (size_t)tap * count, *next = row + count;
        uint32_t *__restrict lows = filter->lows + (size_t)tap / 2 * count;
        uint32_t *__restrict highs = filter->highs + (size_t)tap / 2 * count;
        for (int i = 0; i < count; i++) { /* vectorised */
            uint32_t a = (uint32_t)to_fixed(row[i], precision), b = (uint32_t)to_fixed(next[i], precision);
            lows[i] = (a & 0xFFFF) | b << 16;
            highs[i] = (((a + 0x8000) >> 16 & 0xFF) | ((b + 0x8000) >> 8 & 0xFF00)) * 0x10001;
            int used = a ? tap + 1 : taps[i];
            taps[i] = b ? tap + 2 : used;
        }
    }
}

INLINE void fill_filter(Kernel k, Axis axis, double *weights, Filter *f) {
    int precision = PRECISION, count = axis.count, step = axis.mirror_after ? -1 : 1;
    int first = axis.first + (axis.mirror_after ? count - 1 : 0);
    if (k.like_torch && count < axis.resized) {
        int *spare = (int *)(weights + ((size_t)k.room + 2) * axis.resized);
        weigh(k, 0, 1, axis.resized, spare, spare + axis.resized, weights);
        precision = torch_precision(weights, (size_t)k.room * axis.resized);
    }
    weigh(k, first, step, count, f->firsts, f->taps, weights);
    if (k.like_torch && count == axis.resized) precision = torch_precision(weights, (size_t)k.room * count);
    pack(weights, k.room, precision, f);

    int *__restrict firsts = f->firsts, *__restrict taps = f->taps, start = k.size, stop = 0, widest = 0;
    int direction = f->direction, edge = k.origin + (axis.mirror_before ? k.size - 1 : 0);
    for (int i = 0; i < count; i++) { /* vectorised */
        start = MIN(start, firsts[i]), stop = MAX(stop, firsts[i] + taps[i]), widest = MAX(widest, taps[i]);
        firsts[i] = edge + direction * firsts[i];
    }
    f->start = k.origin + (axis.mirror_before ? k.size - stop : start);
    f->stop = f->start + stop - start;
    f->widest = widest;
}
AVX2_COPY(fill_filter, (Kernel k, Axis axis, double *weights, Filter *f), (k, axis, weights, f))

Error make_filter(Axis axis, int bicubic, int like_torch, Filter *filter) {
    Kernel k = {(int)floor(axis.start), 0, 0, bicubic, like_torch, 0, axis.extent / axis.resized, 0};
    k.size = (int)ceil(axis.start + axis.extent) - k.origin;
    k.lead = axis.mirror_before ? k.size - (axis.start - k.origin) - axis.extent : axis.start - k.origin;
    k.support = (bicubic ? 2 : 1) * MAX(k.scale, 1);
    k.room = 2 * (int)ceil(k.support); /* Even, for the pairs. */

    size_t count = (size_t)axis.count, weighed = like_torch ? (size_t)axis.resized : count;
    double *weights = calloc(weighed, ((size_t)k.room + 3) * sizeof(double));
    int *words = calloc(count, ((size_t)k.room + 2) * sizeof(int));
    *filter = (Filter){axis.count, 0, 0, 0, axis.mirror_before ? -1 : 1, words};
    if (weights && words) {
        filter->taps = words + count;
        filter->lows = (uint32_t *)filter->taps + count;
        filter->highs = filter->lows + count * (size_t)k.room / 2;
        DISPATCHED(fill_filter, k, axis, weights, filter);
    }
    Error error = weights && words ? NULL : NO_MEMORY;
    free(weights);
    return error;
}
