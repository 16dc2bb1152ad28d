/* Crop, antialiased resize and mirror in one step: along one axis and then the other, rounded to bytes after each.
 *
 * A sum of whole rows fills every lane of a vector, with one weight for all. So to resize across, a band of rows is
 * transposed, its columns are summed in the same way, and the result is transposed back. */
#include "resize.h"

#include <stdlib.h>
#include <string.h>

#define MAX_SIDE (1 << 24)
static const char OUTSIDE[] = "the resize reads outside the image";

/* `in` is the source from the first column that is read, and its rows have `in_size` such bytes. `between` holds the
 * rows that lie between the axes, and the columns those of one band, before and after they are resized. */
typedef struct {
    Filter down, across;
    int channels;
    size_t in_size, out_size;
    Lines in, between, out, in_columns, out_columns;
} Resize;

/* At most a band. A short one repeats its last row. */
static void resize_across(const Resize *r, Lines in, int first, int stop, Lines out) {
    uint8_t *from[BAND], *to[BAND];
    for (int y = 0; y < BAND; y++) {
        from[y] = line_at(in, MIN(first + y, stop - 1));
        to[y] = line_at(out, MIN(first + y, stop - 1));
    }
    to_columns(from, (int)r->in_size, r->in_columns.data);
    blend_lines(&r->across, 0, r->across.count, r->in_columns, (size_t)BAND * r->channels, r->out_columns);
    from_columns(to, (int)r->out_size, r->out_columns.data);
}

static void across_then_down(const Resize *r) {
    const Filter *down = &r->down;
    Lines between = r->between;
    between.first = down->start;
    for (int made = down->start, done = 0, ready = 0; done < down->count; done = ready) {
        int needed = MIN(down->firsts[done], made), stop = MIN(made + BAND, down->stop);
        memmove(between.data, line_at(between, needed), (size_t)(made - needed) * between.stride);
        between.first = needed;
        resize_across(r, r->in, made, stop, between);
        made = stop;
        while (ready < down->count && down->firsts[ready] + down->taps[ready] <= made) ready++;
        blend_lines(down, done, ready, between, r->out_size, r->out);
    }
}

static void down_then_across(const Resize *r) {
    for (Lines between = r->between; between.first < r->down.count; between.first += BAND) {
        int stop = MIN(between.first + BAND, r->down.count);
        blend_lines(&r->down, between.first, stop, r->in, r->in_size, between);
        resize_across(r, between, between.first, stop, r->out);
    }
}

static int is_copy(Axis axis) { return axis.extent == axis.resized && axis.start == floor(axis.start); }

static int is_mirrored(Axis axis) { return axis.mirror_before != axis.mirror_after; }

static int copy_start(Axis axis) {
    return (int)axis.start + (axis.mirror_before ? axis.resized - axis.first - axis.count : axis.first);
}

static Error copy(Image image, Axis rows, Axis columns, Image out) {
    int top = copy_start(rows), left = copy_start(columns), mirrored = is_mirrored(columns);
    if (top < 0 || top + out.height > image.height || left < 0 || left + out.width > image.width) return OUTSIDE;
    size_t corner = top * row_size(image) + (size_t)(left + (mirrored ? out.width - 1 : 0)) * out.channels;
    copy_pixels(image.data + corner, (ptrdiff_t)row_size(image), mirrored ? -out.channels : out.channels, out);
    return NULL;
}

static size_t whole_lines(size_t size) { return (size + 63) & ~(size_t)63; } /* of the cache */

static Error apply_filters(Resize *r, Image image, const View *view, Image out) {
    if (r->down.start < 0 || r->down.stop > image.height || r->across.start < 0 || r->across.stop > image.width)
        return OUTSIDE;
    int channels = r->channels = image.channels, down_first = view->rounding == PILLOW_DOWN_FIRST;
    r->in_size = (size_t)(r->across.stop - r->across.start) * channels;
    r->out_size = row_size(out);
    r->in = (Lines){image.data + (size_t)r->across.start * channels, (ptrdiff_t)row_size(image), 0};
    r->out = (Lines){out.data, (ptrdiff_t)r->out_size, 0};
    if (is_copy(view->columns) && !is_mirrored(view->columns)) {
        blend_lines(&r->down, 0, out.height, r->in, r->out_size, r->out);
        return NULL;
    }
    size_t stride = whole_lines(down_first ? r->in_size : r->out_size), columns = BAND * (r->in_size + r->out_size);
    uint64_t size = 63 + columns + (uint64_t)stride * (BAND + (down_first ? 0 : r->down.widest));
    uint8_t *memory = size <= SIZE_MAX ? malloc((size_t)size) : NULL;
    if (!memory) return NO_MEMORY;
    r->in_columns = (Lines){memory + (-(uintptr_t)memory & 63), BAND * channels, r->across.start};
    r->out_columns = (Lines){r->in_columns.data + BAND * r->in_size, BAND * channels, 0};
    r->between = (Lines){r->in_columns.data + columns, (ptrdiff_t)stride, 0};
    if (is_copy(view->rows)) {
        r->out.first = r->down.start;
        for (int y = r->down.start; y < r->down.stop; y += BAND)
            resize_across(r, r->in, y, MIN(y + BAND, r->down.stop), r->out);
    } else if (down_first) {
        down_then_across(r);
    } else {
        across_then_down(r);
    }
    free(memory);
    return NULL;
}

static int is_valid(Axis axis) { /* written so that NaN fails */
    return fabs(axis.start) <= MAX_SIDE && axis.extent >= 0.0625 && axis.extent <= MAX_SIDE && axis.resized > 0 &&
           axis.resized <= MAX_SIDE && axis.first >= 0 && axis.count > 0 && axis.count <= axis.resized - axis.first;
}

Error resize(Image image, const View *view, Image out) {
    Axis rows = view->rows, columns = view->columns;
    if (!is_valid(rows) || !is_valid(columns)) return "the resize's sizes are out of range";
    if (view->rounding < 0 || view->rounding > TORCH_ROUNDING) return "there is no such rounding";
    if (is_copy(rows) && is_copy(columns)) return copy(image, rows, columns, out);
    Resize r = {0};
    /* A bilinear copy reads no neighbour. */
    int like_torch = view->rounding == TORCH_ROUNDING;
    Error error = make_filter(rows, view->bicubic && !is_copy(rows), like_torch, &r.down);
    if (!error) error = make_filter(columns, view->bicubic && !is_copy(columns), like_torch, &r.across);
    if (!error) error = apply_filters(&r, image, view, out);
    free(r.down.firsts);
    free(r.across.firsts);
    return error;
}
