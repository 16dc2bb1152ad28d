/* Turns a view's operations into passes.
 *
 * Every pass reads only inside its picture. So the kernels are safe if every picture lies inside the image that it
 * was cut from, which `crop` sees to, and if every image has its scratch memory, which `end_view` does. */
#include <stdlib.h>

#include "pack.h"

const char TOO_LARGE[] = "too large for the scratch memory";
const char BAD_OP[] = "an operation out of the kernels' range";

enum { WIDEST_GAUSSIAN = 255 };

int grow(Draft *d, size_t size) {
    size_t at = d->head.size, stop = at + (size_t)aligned(size, 8);
    if (stop > SCRATCH_CAP) return -1;
    if (stop > d->room) {
        uint8_t *data = realloc(d->head.data, 2 * stop + 1024);
        if (!data) return -1;
        d->head.data = data, d->room = 2 * stop + 1024;
    }
    memset(d->head.data + at, 0, stop - at);
    d->head.size = stop;
    return (int)at;
}

/* A place past the cap is never used, since `end_view` then refuses the photo. */
static int take_scratch(Draft *d, uint64_t words) {
    int at = (int)MIN(d->words, SCRATCH_WORDS);
    d->words += aligned(words, 32);
    return at;
}

static Pass *last_pass(Draft *d) { return d->passes + d->pass_count - 1; }

/* Its places are counted from its buffers' starts until `end_view`. */
static Pass *add_pass(Draft *d, int kind, int height, int width) {
    uint64_t words = (uint64_t)height * (uint64_t)width * (kind == PASS_GAUSS_DOWN ? 3 : 1);
    uint64_t *buffer = d->buffers + d->stage % 2;
    *buffer = MAX(*buffer, words);
    Pass *pass = memset(d->passes + d->pass_count++, 0, sizeof(Pass));
    pass->kind = kind, pass->stage = d->stage++, pass->in = d->now, pass->height = height, pass->width = width;
    d->now = (Picture){0, width, 1, height, width};
    return pass;
}

static Pass *add_same_size(Draft *d, int kind) { return add_pass(d, kind, d->now.height, d->now.width); }

Error end_view(Draft *d, Result *result) {
    int starts[2] = {take_scratch(d, d->buffers[0]), 0}, last = 0;
    starts[1] = take_scratch(d, d->buffers[1]);
    if (d->words > SCRATCH_WORDS) return TOO_LARGE;
    for (Pass *pass = d->passes + d->pass_count - d->stage; pass < d->passes + d->pass_count; pass++) {
        pass->in.start += last;
        pass->out = last = starts[pass->stage % 2];
    }
    d->now.start += last;
    *result = (Result){d->now, d->channels};
    d->buffers[0] = d->buffers[1] = 0;
    d->stage = 0;
    return NULL;
}

/* ---- Moves ---- */

static void crop(Picture *p, Rect r) {
    p->start += r.top * p->down + r.left * p->across;
    p->height = r.bottom - r.top, p->width = r.right - r.left;
}

static void mirror(Picture *p) { p->start += (p->width - 1) * p->across, p->across = -p->across; }

static Error turn(Picture *p, int method) {
    if (method == FLIP_LEFT_RIGHT || method == ROTATE_90 || method == ROTATE_180 || method == TRANSVERSE) mirror(p);
    if (method == FLIP_TOP_BOTTOM || method == ROTATE_180 || method == ROTATE_270 || method == TRANSVERSE)
        p->start += (p->height - 1) * p->down, p->down = -p->down;
    if (swaps_axes(method)) *p = (Picture){p->start, p->across, p->down, p->width, p->height};
    return NULL;
}

/* ---- Views ---- */

static int is_valid(Axis a) { /* written so that NaN fails */
    return fabs(a.start) <= LONGEST_SIDE && a.extent >= 1 && a.extent <= LONGEST_SIDE && a.start == floor(a.start) &&
           a.extent == floor(a.extent) && a.resized > 0 && a.resized <= LONGEST_SIDE && a.first >= 0 && a.count > 0 &&
           a.count <= a.resized - a.first;
}

static double support_of(Axis a, int bicubic) { return (bicubic ? 2 : 1) * MAX(a.extent / a.resized, 1); }

/* The pixels that are read, counted along the rectangle after its first mirror. */
static void axis_reach(Axis a, int bicubic, int *low, int *high) {
    double scale = a.extent / a.resized, support = support_of(a, bicubic);
    *low = a.first, *high = a.first + a.count;
    if (a.extent == a.resized) return;
    *low = MAX((int)(scale * (a.first + 0.5) - support + 0.5), 0);
    *high = MIN((int)(scale * (a.first + a.count - 0.5) + support + 0.5), (int)a.extent);
}

Error view_reach(const View *view, int height, int width, Rect *reach) {
    Axis y = view->rows, x = view->columns;
    if (!is_valid(y) || !is_valid(x) || view->rounding < 0 || view->rounding > TORCH_ROUNDING) return BAD_OP;
    Rect r;
    axis_reach(y, view->bicubic, &r.top, &r.bottom);
    axis_reach(x, view->bicubic, &r.left, &r.right);
    if (x.mirror_before) r = (Rect){r.top, (int)x.extent - r.right, r.bottom, (int)x.extent - r.left};
    *reach = r = (Rect){r.top + (int)y.start, r.left + (int)x.start, r.bottom + (int)y.start, r.right + (int)x.start};
    return r.top >= 0 && r.top < r.bottom && r.bottom <= height && r.left >= 0 && r.left < r.right && r.right <= width
               ? NULL : BAD_OP;
}

static Error add_resize(Draft *d, const View *view, int vertical) {
    Axis a = vertical ? view->rows : view->columns;
    int height = vertical ? a.count : d->now.height, width = vertical ? d->now.width : a.count, low, high;
    if (a.extent == a.resized) return NULL;
    if (!has_valid_size(height, width)) return TOO_LARGE;
    axis_reach(a, view->bicubic, &low, &high);
    int taps = 2 * (int)ceil(support_of(a, view->bicubic));
    Pass *pass = add_pass(d, PASS_RESIZE, height, width);
    pass->vertical = vertical;
    pass->table = take_scratch(d, (uint64_t)(taps + 2) * (uint64_t)a.count);
    pass->as.resize =
        (Resampling){(int)a.extent, a.resized, a.first, low, taps, view->bicubic, view->rounding == TORCH_ROUNDING};
    return NULL;
}

static Error add_view(Draft *d, const View *view) {
    Rect reach;
    Error error = view_reach(view, d->now.height, d->now.width, &reach);
    if (error) return error;
    crop(&d->now, reach);
    if (view->columns.mirror_before) mirror(&d->now);
    int down_first = view->rounding == PILLOW_DOWN_FIRST;
    if ((error = add_resize(d, view, down_first)) || (error = add_resize(d, view, !down_first))) return error;
    if (view->columns.mirror_after) mirror(&d->now);
    return NULL;
}

/* ---- Borders and warps ---- */

static u32 fill_word(const Draft *d, const uint8_t fill[3]) {
    return d->channels == 1 ? fill[0] * 0x010101u : (u32)(fill[0] | fill[1] << 8 | fill[2] << 16);
}

static Error add_lookup(Draft *d, Image out, const double *m, u32 fill) {
    int table = grow(d, ((size_t)out.height + (size_t)out.width) * sizeof(int));
    if (table < 0) return TOO_LARGE;
    int32_t *from = (int32_t *)(d->head.data + table);
    scaled_axis(m[4], m[5], out.height, d->now.height, from);
    scaled_axis(m[0], m[2], out.width, d->now.width, from + out.height);
    Pass *pass = add_pass(d, PASS_LOOKUP, out.height, out.width);
    pass->table = table, pass->fill = fill;
    return NULL;
}

static Error add_border(Draft *d, const Op *op) {
    double shift[6] = {1, 0, -op->as.pad.left, 0, 1, -op->as.pad.top};
    return add_lookup(d, op->result, shift, fill_word(d, op->as.pad.fill));
}

static Error add_warp(Draft *d, const Warp *warp, Image out) {
    const double *m = warp->matrix;
    uint8_t fill[3] = {(uint8_t)warp->fill[0], (uint8_t)warp->fill[1], (uint8_t)warp->fill[2]};
    int how = warp->resample;
    int shifts = m[0] == 1 && m[4] == 1 && m[2] == floor(m[2]) && m[5] == floor(m[5]);
    if (m[1] == 0 && m[3] == 0 && (how == NEAREST || shifts)) return add_lookup(d, out, m, fill_word(d, fill));
    int kind = how == NEAREST ? PASS_NEAREST : how == BILINEAR ? PASS_BILINEAR : PASS_BICUBIC;
    Pass *pass = add_pass(d, kind, out.height, out.width);
    pass->fill = fill_word(d, fill);
    if (how == NEAREST) return to_fixed_point(m, out, pass->as.fixed) ? BAD_OP : NULL;
    memcpy(pass->as.matrix, m, sizeof pass->as.matrix);
    return NULL;
}

/* ---- Blurs ---- */

static Error add_boxes(Draft *d, const double sigma[2]) {
    for (int i = 0; i < 6; i++) {
        Pass *pass = add_same_size(d, PASS_BOX);
        Box box = box_for((float)sigma[pass->vertical = i / 3]);
        pass->as.box.radius = box.radius;
        pass->as.box.inner = (u32)box.inner_high << 16 | box.inner_low;
        pass->as.box.outer = (u32)box.outer_high << 16 | box.outer_low;
    }
    return NULL;
}

static Error add_gaussian(Draft *d, int size, double sigma, int vertical) {
    float weights[WIDEST_GAUSSIAN + 3];
    int radius = gaussian_taps(MIN(size / 2, WIDEST_GAUSSIAN + 1), sigma, weights).radius;
    if (radius > WIDEST_GAUSSIAN) return BAD_OP;
    int table = grow(d, (size_t)(radius + 1) * sizeof(float));
    if (table < 0) return TOO_LARGE;
    memcpy(d->head.data + table, weights, (size_t)(radius + 1) * sizeof(float));
    Pass *pass = add_same_size(d, vertical ? PASS_GAUSS_DOWN : PASS_GAUSS_ACROSS);
    pass->table = table, pass->as.radius = radius;
    return NULL;
}

/* ---- Colours ---- */

/* A step gives the same before a move as after it, so it can join the last pass whatever came between. */
static Error add_step(Draft *d, int code, int option, float factor) {
    if (!d->stage || last_pass(d)->step_count == MOST_STEPS) add_same_size(d, PASS_COPY);
    Pass *pass = last_pass(d);
    pass->steps[pass->step_count++] = (Step){code, option, factor};
    return NULL;
}

static Error add_table(Draft *d, const Op *op) {
    int table = grow(d, 3 * 256);
    if (table < 0) return TOO_LARGE;
    for (int c = 0; c < 3; c++) memcpy(d->head.data + table + 256 * c, op->as.table[c % d->channels], 256);
    return add_step(d, STEP_TABLE, table, 0);
}

/* The pass before does the counting, unless some of its pixels have been cropped away since. */
static Error add_counted(Draft *d, int kind, float factor) {
    if (!d->stage || last_pass(d)->height * last_pass(d)->width != d->now.height * d->now.width)
        add_same_size(d, PASS_COPY);
    Pass *counter = last_pass(d), *pass = add_same_size(d, kind);
    counter->counts = kind == PASS_CONTRAST ? TALLY_GREY : TALLY_LEVELS;
    pass->table = counter->tally = take_scratch(d, sizeof(Tally) / 4);
    pass->as.factor = factor;
    return NULL;
}

static Error add_blend(Draft *d, int code, double wanted) {
    float factor = (float)MIN(MAX(wanted, -256), 256); /* Past that, every change ends at 0 or 255. */
    if (code == CONTRAST) return add_counted(d, PASS_CONTRAST, factor);
    if (code != SHARPNESS) return add_step(d, code == BRIGHTNESS ? STEP_BRIGHTNESS : STEP_SATURATION, 0, factor);
    add_same_size(d, PASS_SHARPNESS)->as.factor = factor;
    return NULL;
}

Error add_op(Draft *d, Op *op) {
    const double *sigma = op->as.blur.sigma;
    const int *size = op->as.blur.size, *order = op->as.order;
    Error error = check_op(op, (Image){NULL, d->now.height, d->now.width, d->channels});
    if (error) return BAD_OP;
    switch (op->code) {
    case VIEW: return add_view(d, &op->as.view);
    case PAD: return add_border(d, op);
    case TRANSPOSE: return turn(&d->now, op->option);
    case WARP: return add_warp(d, &op->as.warp, op->result);
    case TABLE: return add_table(d, op);
    case BRIGHTNESS: case CONTRAST: case SATURATION: case SHARPNESS: return add_blend(d, op->code, op->as.factor);
    case HUE: return add_step(d, STEP_HUE, op->option, 0);
    case GREY:
        d->channels = op->option;
        return add_step(d, STEP_GREY, 0, 0);
    case AUTOCONTRAST: return add_counted(d, PASS_AUTOCONTRAST, 0);
    case EQUALIZE: return add_counted(d, PASS_EQUALIZE, 0);
    case PERMUTE: return add_step(d, STEP_PERMUTE, order[0] | order[1] << 8 | order[2] << 16, 0);
    case BLUR: return add_boxes(d, sigma);
    case TORCH_BLUR:
        return (error = add_gaussian(d, size[1], sigma[1], 1)) ? error : add_gaussian(d, size[0], sigma[0], 0);
    default: return BAD_OP;
    }
}
