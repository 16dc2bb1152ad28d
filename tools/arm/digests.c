/* Prints a digest of each native step's bytes over seeded images, to be compared between builds. */
#include <stdio.h>
#include <stdlib.h>

#include "../../shardkit/native/steps/steps.h"

const char NO_MEMORY[] = "out of memory";
static const char *NAMES[] = {"jitter", "grayscale", "permute", "interleave", "repack", "autocontrast", "equalize",
                              "sharpness", "gaussian_blur", "warp", "pillow_warp", "pillow_blur"};

static int below(int limit) {
    static uint64_t state;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (int)(state >> 33) % limit;
}

/* Half of these are tenths, which make ties. */
static double between(double low, double high) {
    int steps = below(2) ? 10 : 99991;
    return low + (high - low) * below(steps + 1) / steps;
}

static Error run(int step, Image in, Image out) {
    Warp how = {{1, 0, 0, 0, 1, 0}, {9, 99, 199}, 0, 0, 0};
    for (int i = 0; i < 6; i++)
        if (!below(3)) how.matrix[i] += between(-1, 1) * (i % 3 == 2 ? 5 : 1);
    how.bilinear = below(2), how.has_fill = below(2), how.fused_grid = below(2);
    Jitter jitters[4];
    for (int i = 0; i < 4; i++) {
        jitters[i].kind = below(4);
        jitters[i].factor = jitters[i].kind == HUE ? between(-0.5, 0.5) : between(0, 2);
    }
    double sigma[2];
    for (int i = 0; i < 2; i++) sigma[i] = between(0.1, 4);
    int kernel[2] = {MIN(23, 2 * in.width - 1), MIN(9, 2 * in.height - 1)};
    switch (step) {
    case 0: return jitter(in, jitters, 4, out.data);
    case 1: grayscale(in, out); return NULL;
    case 2: return permute(in, (int[]){2, 0, 1}, out.data);
    case 3: interleave(in.data, pixel_count(in), out.data); return NULL;
    case 4: return repack(in, (Image){out.data, out.height, out.width, 4});
    case 5: autocontrast(in, out.data); return NULL;
    case 6: equalize(in, out.data); return NULL;
    case 7: return sharpness(in, between(0, 2), out.data);
    case 8: return gaussian_blur(in, kernel, sigma, out.data);
    case 9: return warp(in, &how, out);
    case 10: return pillow_warp(in, how.matrix, how.bilinear, (uint8_t[]){9, 99, 199}, out);
    default: return pillow_blur(in, sigma, out.data);
    }
}

int main(void) {
    enum { HEIGHT = 40, WIDTH = 300 };
    uint8_t *pixels = malloc(HEIGHT * WIDTH * 3), *result = calloc(HEIGHT * WIDTH, 4);
    for (int step = 0; step < (int)(sizeof NAMES / sizeof *NAMES); step++) {
        uint64_t digest = 0;
        for (int turn = 0; turn < 200; turn++) {
            Image in = {pixels, 1 + below(HEIGHT), 0, 3};
            in.width = 1 + below(WIDTH);
            if ((step == 0 || step > 4) && !below(3)) in.channels = 1;
            size_t size = pixel_count(in) * in.channels;
            for (size_t i = 0, range = 1 + below(256); i < size; i++) pixels[i] = (uint8_t)(255 - below((int)range));
            Error error = run(step, in, (Image){result, in.height, in.width, in.channels});
            if (error) return fprintf(stderr, "%s: %s\n", NAMES[step], error);
            for (size_t i = 0; i < size; i++) digest = (digest ^ result[i]) * 1099511628211u;
        }
        printf("%s gives %016llx\n", NAMES[step], (unsigned long long)digest);
    }
    return 0;
}
