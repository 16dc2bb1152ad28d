/* Splits a region into runs of MCUs that start at the seek index's entries or at restart markers, and keeps every
 * lane busy with one. */
#include "decode.h"

#include <stdlib.h>

static const char UNSUPPORTED[] = "this JPEG is left to libjpeg-turbo";

#if HAVE_AVX2
static const char MISMATCH[] = "the JPEG's image data does not match its seek index";

typedef struct {
    Slot *slots;  /* the lane's own memory */
    size_t clean; /* and where its unstuffed bytes start */
    int row, left, right;
    Entry start, end;   /* `end` is the entry after the row's last run */
    size_t least, most; /* where the lane must stop, in bits */
    int restarts;       /* It ends at a marker, so `end` says nothing of it. */
} Run;

typedef struct {
    Jpeg jpeg;
    Index index;
    Codes codes;
    int16_t steps[3][64];
    Plane planes[3];
    Rect mcus;
    int left, right; /* the columns, rounded out to the index's entries */
    int blocks;      /* in an MCU */
    uint8_t *clean;
    size_t room;     /* of `clean`, for each lane */
    int row, column; /* of the next run */
    Entry next;
} Decoder;

/* Reads the quantisation tables. Returns 0 unless they are of 8 bits and the colours are YCbCr or grey. */
static int read_segments(Decoder *d) {
    for (int c = 0; c < d->jpeg.components; c++) {
        const uint8_t *table = quantiser_of(&d->jpeg, c);
        if (!table || *table >> 4) return 0;
        order_steps(table + 1, d->steps[c]);
    }
    return is_ycbcr_or_grey(&d->jpeg);
}

/* Unstuffs the next run for a lane. Returns 0 if the data does not end where the index says. */
static int start_run(Decoder *d, Run *run, Lane *lane) {
    const Jpeg *jpeg = &d->jpeg;
    if (d->column == d->left) d->next = index_entry(&d->index, d->row, d->left / d->index.tile);
    int mcu = d->row * jpeg->columns + d->column, count = d->right - d->column;
    if (jpeg->restart) count = MIN(count, jpeg->restart - mcu % jpeg->restart);
    run->restarts = jpeg->restart && (mcu + count) % jpeg->restart == 0 && mcu + count < jpeg->rows * jpeg->columns;
    run->row = d->row;
    run->left = d->column;
    run->right = d->column + count;
    run->start = d->next;
    run->end = index_entry(&d->index, d->row, (d->right + d->index.tile - 1) / d->index.tile);

    size_t at = run->start.bit >> 3, last = run->end.bit >> 3;
    size_t end = run->clean + unstuff(jpeg->scan, &at, MIN(last, at + d->room - 8), d->clean + run->clean);
    if (run->restarts) {
        int marker = 0xD0 + mcu / jpeg->restart % 8;
        if (!is_marker(jpeg->scan, at, marker, marker)) return 0;
        d->next = (Entry){(uint32_t)(8 * (at + 2)), {0, 0, 0}};
        run->most = 8 * end;
        run->least = run->most - MIN(run->most, 7);
    } else {
        if (at != last || (run->end.bit & 7 && !unstuff(jpeg->scan, &at, last + 1, d->clean + end))) return 0;
        run->least = run->most = 8 * end + (run->end.bit & 7);
    }
    run->slots[64 * d->blocks * count] = STOP;
    *lane = (Lane){8 * run->clean + (run->start.bit & 7), run->slots};
    d->column = run->right < d->right ? run->right : d->left;
    d->row += run->right == d->right;
    return 1;
}

/* Turns a lane's blocks into samples, and leaves them blank for its next run. */
AVX2 static Error finish_run(const Decoder *d, const Run *run, Lane lane) {
    Slot *block = run->slots;
    if (lane.slot != block + 64 * d->blocks * (run->right - run->left) || lane.at < run->least || lane.at > run->most)
        return MISMATCH;
    *lane.slot = d->codes.blank[0][0];
    for (int c = 0; c < d->jpeg.components; block += 64 * d->jpeg.blocks[c++]) {
        const Plane plane = d->planes[c];
        int wide = c ? 8 : d->jpeg.mcu_width, tall = c ? 8 : d->jpeg.mcu_height, dc = run->start.dc[c], fits = 1;
        size_t pitch = plane.pitch;
        uint8_t *row = plane.data + (size_t)(run->row * tall - plane.top) * pitch;
        for (int column = run->left; column < run->right; column++) {
            Slot *slots = block + 64 * d->blocks * (column - run->left);
            for (size_t y = 0; y < (size_t)tall; y += 8)
                for (int x = column * wide; x < (column + 1) * wide; x += 8, slots += 64) {
                    if (column >= d->mcus.left && column < d->mcus.right)
                        fits &= inverse_dct(slots, dc, d->steps[c], row + y * pitch + (x - plane.left), pitch);
                    dc += slot_value(slots[0]);
                    memcpy(slots, d->codes.blank[c], sizeof d->codes.blank[c]);
                }
        }
        if (!fits) return UNSUPPORTED;
        if (!run->restarts && dc != run->end.dc[c]) return MISMATCH;
    }
    return NULL;
}

static Error decode_runs(Decoder *d, Slot *slots, size_t lane_slots) {
    Run runs[LANES];
    Lane lanes[LANES] = {{0, NULL}};
    int count = 0;
    for (; count < LANES && d->row < d->mcus.bottom; count++) {
        runs[count] = (Run){.slots = slots, .clean = (size_t)count * d->room};
        for (int i = 0; i < (int)(lane_slots / 64); i++, slots += 64)
            memcpy(slots, d->codes.blank[MAX(i % d->blocks + 1 - d->jpeg.blocks[0], 0)], sizeof d->codes.blank[0]);
        if (!start_run(d, runs + count, lanes + count)) return MISMATCH;
    }
    while (count) {
        int i = decode_lanes(&d->codes, d->clean, lanes, count);
        Error error = finish_run(d, runs + i, lanes[i]);
        if (error) return error;
        if (d->row == d->mcus.bottom) {
            runs[i] = runs[--count];
            lanes[i] = lanes[count];
        } else if (!start_run(d, runs + i, lanes + i)) {
            return MISMATCH;
        }
    }
    return NULL;
}

static Error decode_region(Decoder *d, Rect region, uint8_t *out) {
    const Jpeg *jpeg = &d->jpeg;
    int wide = jpeg->mcu_width, tall = jpeg->mcu_height, tile = d->index.tile;
    Rect mcus = d->mcus = mcus_for(jpeg, region);
    /* A run goes on to the next entry, since only that shows whether it was decoded rightly. */
    d->right = MIN((mcus.right + tile - 1) / tile * tile, jpeg->columns);
    d->left = d->column = mcus.left - mcus.left % tile;
    d->row = mcus.top;
    d->blocks = jpeg->blocks[0] + jpeg->components - 1;
    size_t columns = (size_t)(mcus.right - mcus.left), area = 64 * columns * (size_t)(mcus.bottom - mcus.top);
    size_t lane_blocks = (size_t)(d->blocks * (d->right - d->left)) + 1; /* The last holds STOP. */
    size_t slot_bytes = LANES * lane_blocks * 64 * sizeof(Slot), colour_bytes = COLOUR_WORK(region.right - region.left);
    d->room = lane_blocks * SLACK;
    uint8_t *work = malloc(128 + slot_bytes + colour_bytes + (size_t)d->blocks * area + LANES * d->room);
    if (!work) return NO_MEMORY;
    uint8_t *slots = work + (-(uintptr_t)work & 127), *next = slots + slot_bytes + colour_bytes;
    for (int c = 0; c < jpeg->components; next += area * (size_t)jpeg->blocks[c++], wide = tall = 8)
        d->planes[c] = (Plane){next, columns * (size_t)wide, mcus.top * tall, mcus.left * wide};
    d->clean = next;
    prepare_codes(jpeg, &d->codes);
    Error error = decode_runs(d, (Slot *)slots, 64 * lane_blocks);
    if (!error) write_rgb(jpeg, d->planes, region, slots + slot_bytes, out);
    free(work);
    return error;
}
#endif

Error decode_jpeg(Span file, Span index, Rect region, uint8_t *out) {
#if HAVE_AVX2
    if (!cpu_has_avx2() || !__builtin_cpu_supports("bmi2")) return UNSUPPORTED;
    Decoder d;
    Error error = parse_jpeg(file, &d.jpeg);
    if (error || (error = open_index(index, file.size, &d.jpeg, &d.index))) return error;
    if (region.bottom > d.jpeg.height || region.right > d.jpeg.width) return "the region is not inside the JPEG";
    if (read_segments(&d)) return decode_region(&d, region, out);
#endif
    return UNSUPPORTED;
}
