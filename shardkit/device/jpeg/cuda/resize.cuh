/* Pillow's and torch's antialiased resizes along one axis. The weights are those of steps/resize_weights.c. */

enum { PRECISION = 22 };

/* The taps of one output. */
struct Window {
    int low, count, bicubic, like_torch;
    double centre, inverse, total;

    __device__ double shape(int tap) const {
        double x = fabs((low + tap - centre + 0.5) * inverse);
        if (!bicubic) return x < 1 ? 1 - x : 0;
        if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
        if (x >= 2) return 0;
        return like_torch ? ((-0.5 * x + 2.5) * x - 4) * x + 2 : (((x - 5) * x + 8) * x - 4) * -0.5;
    }
    __device__ double weight(int tap) const { return shape(tap) / total; }
};

DEVICE Window window_of(const Resampling &r, int output) {
    double scale = (double)r.extent / r.resized, stretch = MAX(scale, 1.0), support = (r.bicubic ? 2 : 1) * stretch;
    double centre = scale * (output + 0.5), total = 0;
    int low = MAX((int)(centre - support + 0.5), 0), high = MIN((int)(centre + support + 0.5), r.extent);
    Window window = {low, MIN(high - low, r.taps), r.bicubic, r.like_torch, centre, 1 / stretch, 0};
    for (int tap = 0; tap < window.count; tap++) total += window.shape(tap);
    window.total = MAX(total, 0.25);
    return window;
}

/* torch takes as many bits as its heaviest weight leaves of 16. That of an output that is not wanted counts too. */
DEVICE int torch_precision(const Resampling &r) {
    __shared__ int heaviest;
    if (threadIdx.x == 0) heaviest = 0;
    __syncthreads();
    int own = 0, precision = 1;
    EACH(output, r.resized) {
        Window window = window_of(r, output);
        for (int tap = 0; tap < window.count; tap++) own = MAX(own, (int)(window.weight(tap) * (1 << 29)));
    }
    atomicMax(&heaviest, own);
    __syncthreads();
    while (precision < PRECISION && heaviest < 65535ll * (1 << 27 >> precision)) precision++;
    return precision;
}

DEVICE void make_weights(const Pass &pass, int *table) {
    const Resampling r = pass.as.resize;
    int outputs = pass.vertical ? pass.height : pass.width, length = pass.vertical ? pass.in.height : pass.in.width;
    int precision = r.like_torch ? torch_precision(r) : PRECISION;
    EACH(i, outputs) {
        Window window = window_of(r, r.first + i);
        for (int tap = 0; tap < window.count; tap++) {
            double weight = window.weight(tap) * (1 << precision);
            table[(2 + tap) * outputs + i] = (int)(weight + (weight < 0 ? -0.5 : 0.5)) * (1 << (PRECISION - precision));
        }
        /* These limits change nothing. They keep the reads in bounds even if the host's doubles round otherwise. */
        int first = table[i] = clamp(window.low - r.low, 0, length - 1);
        table[outputs + i] = MIN(window.count, length - first);
    }
}

DEVICE u32 resized(const u32 *scratch, const Pass &pass, int y, int x) {
    int outputs = pass.vertical ? pass.height : pass.width, step = pass.vertical ? pass.in.down : pass.in.across;
    const int *column = (const int *)scratch + pass.table + (pass.vertical ? y : x);
    int at = pass.in.start + (pass.vertical ? x * pass.in.across : y * pass.in.down) + column[0] * step;
    int taps = column[outputs], sums[3];
    CHANNELS(c) sums[c] = 1 << (PRECISION - 1);
    for (int tap = 0; tap < taps; tap++, at += step) {
        u32 pixel = scratch[at];
        int weight = column[(2 + tap) * outputs];
        CHANNELS(c) sums[c] += channel(pixel, c) * weight;
    }
    return rgb(sums[0] >> PRECISION, sums[1] >> PRECISION, sums[2] >> PRECISION);
}
