/* Prints a digest of each operation's bytes over seeded images, to be compared between builds. */
#include <stdio.h>
#include <stdlib.h>

#include "../../shardkit/native/steps/steps.h"

const char NO_MEMORY[] = "out of memory";
enum { CHAIN = CODES, LOOKUP, REPACK, CHECKS };
enum { HEIGHT = 40, WIDTH = 300, LONGEST = 4 };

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

static Axis draw_axis(int side, int most) {
    int start = below(side), extent = 1 + below(side - start), resized = 1 + below(most), first = below(resized);
    return (Axis){start, extent, resized, first, resized - first, 0, 0};
}

/* Changes `shape` to that of the result. No call draws for two arguments, whose order compilers choose. */
static Op draw(int code, Image *shape) {
    Op op = {code};
    if (code == VIEW) {
        View *view = &op.as.view;
        view->rows = draw_axis(shape->height, HEIGHT), view->columns = draw_axis(shape->width, WIDTH);
        view->columns.mirror_before = below(2), view->columns.mirror_after = below(2);
        view->bicubic = below(2), view->rounding = below(3);
        shape->height = view->rows.count, shape->width = view->columns.count;
    } else if (code == PAD) {
        op.as.pad.top = below(3), op.as.pad.left = below(3), op.as.pad.fill[0] = 99;
        shape->height += 2, shape->width += 2;
    } else if (code == TRANSPOSE) {
        if (swaps_axes(op.option = below(7))) *shape = (Image){NULL, shape->width, shape->height, shape->channels};
    } else if (code == WARP || code == TORCH_WARP) {
        Warp *how = &op.as.warp;
        *how = (Warp){{1, 0, 0, 0, 1, 0}, {9, 99, 199}};
        for (int i = 0; i < 6; i++)
            if (!below(3)) how->matrix[i] += between(-1, 1) * (i % 3 == 2 ? 5 : 1);
        how->resample = below(3) ? BILINEAR + below(2) : NEAREST, how->has_fill = below(2), how->fused_grid = below(2);
    } else if (code == TABLE) {
        op.option = 256 * shape->channels;
        for (int i = 0; i < op.option; i++) op.as.table[i / 256][i % 256] = (uint8_t)below(256);
    } else if (code == GREY || code == TORCH_GREY) {
        op.option = shape->channels = 1 + 2 * below(2);
    } else if (code == PERMUTE) {
        for (int c = 0; c < 3; c++) op.as.order[c] = below(3);
    } else if (code == BLUR || code == TORCH_BLUR) {
        op.as.blur.size[0] = MIN(23, 2 * shape->width - 1), op.as.blur.size[1] = MIN(9, 2 * shape->height - 1);
        for (int i = 0; i < 2; i++) op.as.blur.sigma[i] = between(0.1, 4);
    } else {
        op.option = below(256), op.as.factor = code == TORCH_HUE ? between(-0.5, 0.5) : between(0, 2);
    }
    op.result = *shape;
    return op;
}

/* Says in `out` how many bytes it wrote, as a shape. */
static Error run(int check, Image in, Image *out) {
    Image shape = in;
    Op ops[LONGEST];
    if (check == REPACK) return repack(in, *out = (Image){out->data, in.height, in.width, 4});
    if (check == LOOKUP) {
        static uint8_t table[3 * 256 * 8];
        for (size_t i = 0; i < sizeof table; i++) table[i] = (uint8_t)below(256);
        Batch batch = {(size_t)in.height, (size_t)in.width, (size_t)2 << below(3), in.channels, in.width % 2};
        look_up(in.data, batch, table, out->data);
        *out = (Image){out->data, in.height, in.width, in.channels * (int)batch.item};
        return NULL;
    }
    int count = check == CHAIN ? LONGEST : 1;
    for (int i = 0; i < count; i++) ops[i] = draw(check == CHAIN ? below(CODES) : check, &shape);
    *out = (Image){out->data, shape.height, shape.width, shape.channels};
    return run_program(in, ops, (size_t)count, *out);
}

int main(void) {
    uint8_t *pixels = malloc(HEIGHT * WIDTH * 3), *result = malloc(HEIGHT * WIDTH * 3 * 8);
    for (int check = 0; check < CHECKS; check++) {
        uint64_t digest = 0;
        int refused = 0;
        for (int turn = 0; turn < 200; turn++) {
            Image in = {pixels, 1 + below(HEIGHT), 0, 3}, out = {result};
            in.width = 1 + below(WIDTH);
            if (check != HUE && check != PERMUTE && check != REPACK && !below(3)) in.channels = 1;
            size_t size = pixel_count(in) * in.channels;
            for (size_t i = 0, range = 1 + below(256); i < size; i++) pixels[i] = (uint8_t)(255 - below((int)range));
            Error error = run(check, in, &out);
            /* A contrast may be refused, and so may a hue after a grey. */
            if (error && ((check != TORCH_CONTRAST && check != CHAIN) || ++refused > 50))
                return fprintf(stderr, "check %d: %s\n", check, error);
            size = error ? 0 : pixel_count(out) * out.channels;
            for (size_t i = 0; i < size; i++) digest = (digest ^ result[i]) * 1099511628211u;
        }
        if (check < CODES) printf("operation %d", check);
        else printf("%s", check == CHAIN ? "a chain" : check == LOOKUP ? "lookup" : "repack");
        printf(" gives %016llx\n", (unsigned long long)digest);
    }
    return 0;
}
