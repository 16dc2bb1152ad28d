/* Copies pixels, or draws run-length masks, through a lookup for each axis. The caller checks the lookups. */
#include "gather.h"

#include <stdlib.h>
#include <string.h>

INLINE void gather_columns(const uint8_t *row, const int32_t *from, int count, const uint8_t *fill, size_t pixel,
                           uint8_t *out) {
    for (int x = 0; x < count; x++, out += pixel)
        memcpy(out, from[x] == BORDER ? fill : row + (size_t)from[x] * pixel, pixel);
}

/* A constant size lets the compiler turn each memcpy into a move. */
static void gather_any(const uint8_t *row, const int32_t *from, int count, Span fill, uint8_t *out) {
    if (fill.size == 1) gather_columns(row, from, count, fill.data, 1, out);
    else if (fill.size == 2) gather_columns(row, from, count, fill.data, 2, out);
    else if (fill.size == 3) gather_columns(row, from, count, fill.data, 3, out);
    else if (fill.size == 4) gather_columns(row, from, count, fill.data, 4, out);
    else gather_columns(row, from, count, fill.data, fill.size, out);
}

/* Columns of the result that are neighbours in the source too, in its order (`step` 1) or mirrored (-1). */
typedef struct { int first, count, step; } Stretch;

static Stretch longest_stretch(Lookup columns, int step) {
    Stretch longest = {0, 0, step};
    for (int x = 0, start = 0; x < columns.count; x++) {
        if (columns.from[x] == BORDER) start = x + 1;
        else if (x > start && columns.from[x] - step != columns.from[x - 1]) start = x;
        if (x + 1 - start > longest.count) longest = (Stretch){start, x + 1 - start, step};
    }
    return longest;
}

/* `in` is the rightmost of the RGB pixels. Between the ends, a move takes a spare byte that the next overwrites. */
static void mirror_rgb(const uint8_t *in, size_t count, uint8_t *out) {
    memcpy(out, in, 3);
    for (size_t x = 1; x + 1 < count; x++) memcpy(out + 3 * x, in - 3 * x, 4);
    memcpy(out + 3 * (count - 1), in - 3 * (count - 1), 3);
}

void gather(const uint8_t *source, Lookup rows, Lookup columns, Span fill, uint8_t *out) {
    size_t pixel = fill.size, size = (size_t)columns.count * pixel;
    Stretch stretch = longest_stretch(columns, 1);
    if (pixel == 3 && stretch.count <= columns.count / 2) stretch = longest_stretch(columns, -1);
    int rest = stretch.first + stretch.count;
    for (int y = 0; y < rows.count; y++, out += size) {
        if (y && rows.from[y] == rows.from[y - 1]) {
            memcpy(out, out - size, size);
        } else if (rows.from[y] == BORDER) {
            memcpy(out, fill.data, pixel);
            for (size_t done = pixel; done < size; done *= 2) memcpy(out + done, out, MIN(done, size - done));
        } else {
            const uint8_t *row = source + (size_t)rows.from[y] * (size_t)columns.length * pixel;
            gather_any(row, columns.from, stretch.first, fill, out);
            gather_any(row, columns.from + rest, columns.count - rest, fill, out + (size_t)rest * pixel);
            if (!stretch.count) continue;
            const uint8_t *in = row + (size_t)columns.from[stretch.first] * pixel;
            uint8_t *to = out + (size_t)stretch.first * pixel;
            if (stretch.step > 0) memcpy(to, in, (size_t)stretch.count * pixel);
            else mirror_rgb(in, (size_t)stretch.count, to);
        }
    }
}

/* A mask as the places where a column differs from the row above, so that one line of the result can be walked
 * up or down the source. Each chain holds places counted from 1, and ends with 0. */
typedef struct { size_t next; int column; } Edge;
typedef struct {
    size_t *row_edges; /* by source row: its first edge */
    Edge *edges;
    int *shown_at, *also_at; /* by source column: a column of the result that shows it; by that: the next one */
    uint8_t *line;
} Outline;

static void toggle(const Outline *outline, int column) {
    for (int x = outline->shown_at[column]; x; x = outline->also_at[x - 1]) outline->line[x - 1] ^= 1;
}

static void cross(const Outline *outline, int row) {
    for (size_t e = outline->row_edges[row]; e; e = outline->edges[e - 1].next)
        toggle(outline, outline->edges[e - 1].column);
}

/* Chains the edges, and leaves the source's first row in the line. */
static Error trace(const Outline *outline, const int64_t *runs, size_t count, int height, int width) {
    int64_t at = 0, area = (int64_t)height * width;
    int column = 0; /* the first whose top pixel is not yet known */
    for (size_t i = 0; i < count; i++) {
        int64_t run = runs[i];
        if (run < 0 || run > area - at) return "the runs do not fill the mask";
        at += run;
        for (; (int64_t)column * height < at; column++)
            if (i & 1) toggle(outline, column);
        int row = (int)(at % height);
        if (row) {
            outline->edges[i] = (Edge){outline->row_edges[row], (int)(at / height)};
            outline->row_edges[row] = i + 1;
        }
    }
    return at == area ? NULL : "the runs do not fill the mask";
}

static Error draw(const Outline *outline, const int64_t *runs, size_t count, Lookup rows, Lookup columns,
                  uint8_t fill, uint8_t *out) {
    for (int x = 0; x < columns.count; x++) {
        int from = columns.from[x];
        if (from == BORDER) outline->line[x] = fill;
        else outline->also_at[x] = outline->shown_at[from], outline->shown_at[from] = x + 1;
    }
    Error error = trace(outline, runs, count, rows.length, columns.length);
    size_t size = (size_t)columns.count;
    for (int y = 0, at = 0; !error && y < rows.count; y++, out += size) {
        if (rows.from[y] == BORDER) {
            memset(out, fill, size);
            continue;
        }
        while (at < rows.from[y]) cross(outline, ++at);
        while (at > rows.from[y]) cross(outline, at--);
        memcpy(out, outline->line, size);
    }
    return error;
}

Error render_runs(const int64_t *runs, size_t count, Lookup rows, Lookup columns, uint8_t fill, uint8_t *out) {
    Outline outline = {
        calloc((size_t)rows.length, sizeof(size_t)), calloc(count + 1, sizeof(Edge)),
        calloc((size_t)columns.length, sizeof(int)), calloc((size_t)columns.count, sizeof(int)),
        calloc((size_t)columns.count, 1),
    };
    int allocated = outline.row_edges && outline.edges && outline.shown_at && outline.also_at && outline.line;
    Error error = allocated ? draw(&outline, runs, count, rows, columns, fill, out) : NO_MEMORY;
    free(outline.row_edges), free(outline.edges), free(outline.shown_at), free(outline.also_at), free(outline.line);
    return error;
}
