/* Window means with no subtraction, by the method that device/box_mean.py describes: rows, then columns. */
#include <stdlib.h>
#include <string.h>

#include "pixels.h"

typedef struct {
    const void *image;
    int is_float, channels, first, last;
    BoxAxis rows, columns;
    double *running;      /* a sum down each column */
    float *tails;         /* a row of those for each window that starts in this block */
    double *line;         /* one window's column sums, between zeros */
    double *ends, *heads; /* along that line, sums to the end of each block and from the start of the next */
    double *weights;      /* one over each window's width */
    float *out;
} BoxSums;

static double weight(BoxAxis w, int64_t start /* counted from the start of the padding */) {
    start -= w.padding;
    return 1.0 / (double)(w.count_padding ? w.kernel : MIN(start + w.kernel, w.length) - MAX(start, 0));
}

INLINE void add_row(const BoxSums *sums, int64_t row, size_t size) {
    row -= sums->rows.padding;
    if (row < 0 || row >= sums->rows.length) return;
    double *running = sums->running;
    if (sums->is_float) {
        const float *in = (const float *)sums->image + (size_t)row * size;
        for (size_t i = 0; i < size; i++) running[i] += in[i];
    } else {
        const uint8_t *in = (const uint8_t *)sums->image + (size_t)row * size;
        for (size_t i = 0; i < size; i++) running[i] += in[i];
    }
}

INLINE void across(const BoxSums *sums, size_t channels, float *out) {
    size_t kernel = (size_t)sums->columns.kernel, stride = (size_t)sums->columns.stride;
    size_t count = (size_t)window_count(sums->columns), block = kernel * channels;
    double *ends = sums->ends, *heads = sums->heads;
    const double *line = sums->line, *weights = sums->weights;
    for (size_t start = 0; start <= (count - 1) * stride * channels; start += block)
        for (size_t c = start; c < start + channels; c++) {
            /* Two chains of additions in one loop, so that each hides the other's latency. */
            double end = 0, head = 0;
            for (size_t up = c, down = c + block - channels; up < c + block; up += channels, down -= channels) {
                ends[down] = end += line[down];
                heads[up] = head;
                head += line[up + block];
            }
        }
    if (stride == 1) {
        for (size_t i = 0; i < count * channels; i++) out[i] = (float)((ends[i] + heads[i]) * weights[i]);
        return;
    }
    for (size_t x = 0; x < count; x++)
        for (size_t c = 0, i = x * stride * channels; c < channels; c++, i++)
            out[x * channels + c] = (float)((ends[i] + heads[i]) * weights[x * channels + c]);
}

INLINE void run(const BoxSums *sums) {
    size_t channels = (size_t)sums->channels, size = (size_t)sums->columns.length * channels;
    size_t out_size = (size_t)window_count(sums->columns) * channels;
    int64_t kernel = sums->rows.kernel, stride = sums->rows.stride, count = window_count(sums->rows);
    double *running = sums->running, *line = sums->line + (size_t)sums->columns.padding * channels;
    for (int64_t start = sums->first * kernel; start < sums->last * kernel; start += kernel) {
        int64_t low = (start + stride - 1) / stride, high = MIN((start + kernel - 1) / stride, count - 1);
        memset(running, 0, size * sizeof(double));
        for (int64_t y = high, row = start + kernel; y >= low; y--) {
            while (row > y * stride) add_row(sums, --row, size);
            float *tail = sums->tails + (size_t)(y - low) * size;
            double share = weight(sums->rows, y * stride); /* applied now, so that a float cannot overflow */
            for (size_t i = 0; i < size; i++) tail[i] = (float)(running[i] * share);
        }
        memset(running, 0, size * sizeof(double));
        for (int64_t y = low, row = start + kernel; y <= high; y++) {
            while (row < y * stride + kernel) add_row(sums, row++, size);
            const float *tail = sums->tails + (size_t)(y - low) * size;
            double share = weight(sums->rows, y * stride);
            for (size_t i = 0; i < size; i++) line[i] = tail[i] + running[i] * share;
            float *out = sums->out + (size_t)y * out_size;
            if (channels == 1) across(sums, 1, out);
            else across(sums, channels, out);
        }
    }
}

AVX2_COPY(run, (const BoxSums *sums), (sums))

Error box_mean(const void *image, int is_float, int channels, BoxAxis rows, BoxAxis columns, int first, int last,
               float *out) {
    if (first < 0) return "the first block is negative";
    size_t size = (size_t)columns.length * (size_t)channels, count = (size_t)window_count(columns);
    size_t line = size + 3 * (size_t)columns.kernel * (size_t)channels;
    size_t tails = (size_t)MIN(rows.kernel / rows.stride + 1, window_count(rows));
    double *memory = calloc(5 * line, sizeof(double));
    float *kept = malloc(tails * size * sizeof(float));
    if (memory && kept) {
        BoxSums sums = {.image = image, .is_float = is_float, .channels = channels, .first = first, .last = last,
                   .rows = rows, .columns = columns, .tails = kept, .running = memory, .line = memory + line,
                   .ends = memory + 2 * line, .heads = memory + 3 * line, .weights = memory + 4 * line, .out = out};
        for (size_t i = 0; i < count * (size_t)channels; i++)
            sums.weights[i] = weight(columns, (int64_t)(i / (size_t)channels) * columns.stride);
        DISPATCHED(run, &sums);
    }
    Error error = memory && kept ? NULL : NO_MEMORY;
    free(memory);
    free(kept);
    return error;
}
