/* Exact per-channel sums of interleaved uint8 pixels. */
#include <string.h>

#include "pixels.h"

#define LANES 96    /* a multiple of every channel count, so that a lane stays with one channel */
#define STEPS 65536 /* as many squares as fit in 32 bits */

INLINE void add_lanes(const uint8_t *data, size_t steps, int channels, Sums *out) {
    uint32_t sum[LANES] = {0}, squares[LANES] = {0};
    uint8_t least[LANES], greatest[LANES] = {0};
    memset(least, 255, LANES);
    for (; steps; steps--, data += LANES)
        for (int lane = 0; lane < LANES; lane++) {
            uint8_t value = data[lane];
            sum[lane] += value;
            squares[lane] += (uint16_t)(value * value);
            least[lane] = MIN(least[lane], value);
            greatest[lane] = MAX(greatest[lane], value);
        }
    for (int lane = 0; lane < LANES; lane++) {
        Sums *sums = &out[lane % channels];
        sums->sum += sum[lane];
        sums->squares += squares[lane];
        sums->least = MIN(sums->least, least[lane]);
        sums->greatest = MAX(sums->greatest, greatest[lane]);
    }
}

AVX2_COPY(add_lanes, (const uint8_t *data, size_t steps, int channels, Sums *out), (data, steps, channels, out))

void channel_sums(Span pixels, int channels, Sums *out) {
    for (int c = 0; c < channels; c++) out[c] = (Sums){0, 0, 255, 0};
    size_t at = 0;
    for (size_t steps; (steps = MIN((pixels.size - at) / LANES, STEPS)); at += steps * LANES)
        DISPATCHED(add_lanes, pixels.data + at, steps, channels, out);
    for (; at < pixels.size; at++) {
        Sums *sums = &out[at % (size_t)channels];
        uint8_t value = pixels.data[at];
        sums->sum += value;
        sums->squares += (uint64_t)value * value;
        sums->least = MIN(sums->least, value);
        sums->greatest = MAX(sums->greatest, value);
    }
}
