/* Checks a program, cuts it into passes over the image, and gives each pass somewhere to write. */
#include <stdlib.h>
#include <string.h>

#include "steps.h"

/* The neighbours of one family share a pass, which may write over its image. */
typedef enum { ALONE, COLOUR, TORCH_JITTER } Family;

static Family family_of(int code) {
    switch (code) {
    case TABLE: case BRIGHTNESS: case CONTRAST: case SATURATION: case HUE: case GREY: case AUTOCONTRAST:
    case EQUALIZE: case PERMUTE: case TORCH_AUTOCONTRAST: return COLOUR;
    case TORCH_BRIGHTNESS: case TORCH_CONTRAST: case TORCH_SATURATION: case TORCH_HUE: return TORCH_JITTER;
    default: return ALONE;
    }
}

/* Checks what the shape of the result depends on, and the parameters of the operations that share passes. */
static Error plan(Op *op, Image in) {
    Image given = op->result, *result = &op->result;
    *result = (Image){NULL, in.height, in.width, in.channels};
    if (op->code == PAD || op->code == WARP || op->code == TORCH_WARP)
        result->height = given.height, result->width = given.width;
    if (op->code == VIEW) result->height = op->as.view.rows.count, result->width = op->as.view.columns.count;
    if (!has_valid_size(result->height, result->width)) return "a result is empty or too large";
    if ((op->code == HUE || op->code == PERMUTE) && in.channels != 3) return "the image must have 3 channels";
    switch (op->code) {
    case PAD:
        return op->as.pad.top >= 0 && op->as.pad.top <= result->height - in.height && op->as.pad.left >= 0 &&
               op->as.pad.left <= result->width - in.width ? NULL : "the image must lie inside its border";
    case TRANSPOSE:
        if (swaps_axes(op->option)) result->height = in.width, result->width = in.height;
        return op->option >= 0 && op->option <= TRANSVERSE ? NULL : "there is no such transposition";
    case TABLE: return op->option == 256 * in.channels ? NULL : "a table must have 256 levels for each channel";
    case HUE: return op->option >= 0 && op->option <= 255 ? NULL : "a hue's shift must be from 0 to 255";
    case GREY: case TORCH_GREY:
        result->channels = op->option;
        return op->option == 1 || op->option == 3 ? NULL : "grey has 1 or 3 channels";
    case PERMUTE:
        for (int c = 0; c < 3; c++)
            if (op->as.order[c] < 0 || op->as.order[c] > 2) return "a channel's number must be 0, 1 or 2";
        return NULL;
    case BRIGHTNESS: case CONTRAST: case SATURATION: case SHARPNESS:
        return fabs(op->as.factor) <= 3.4e38 ? NULL : "a factor must be finite as a 32-bit float";
    case TORCH_BRIGHTNESS: case TORCH_CONTRAST: case TORCH_SATURATION:
        return op->as.factor >= 0 && op->as.factor <= 1e6 ? NULL : "a factor must be from 0 to 1e6";
    case TORCH_SHARPNESS: return op->as.factor >= 0 && op->as.factor <= 1e30 ? NULL : "a factor must be from 0 to 1e30";
    case TORCH_HUE: return fabs(op->as.factor) <= 0.5 ? NULL : "a hue's factor must be from -0.5 to 0.5";
    default: return NULL;
    }
}

static size_t pass_length(const Op *ops, size_t count) {
    Family family = family_of(ops->code);
    size_t length = 1;
    while (family != ALONE && length < count && family_of(ops[length].code) == family &&
           (family != COLOUR || (length < LONGEST_PASS && !reads_whole_image(ops[length].code))))
        length++;
    return length;
}

static Error run_pass(Image image, const Op *op, size_t length, Image out) {
    if (family_of(op->code) == TORCH_JITTER) return torch_jitter(image, op, length, out.data);
    switch (op->code) {
    case VIEW: return resize(image, &op->as.view, out);
    case WARP: return pillow_warp(image, &op->as.warp, out);
    case BLUR: return pillow_blur(image, op->as.blur.sigma, out.data);
    case TORCH_WARP: return torch_warp(image, &op->as.warp, out);
    case TORCH_BLUR: return torch_blur(image, op->as.blur.size, op->as.blur.sigma, out.data);
    case PAD: paste(image, op->as.pad.top, op->as.pad.left, op->as.pad.fill, out); break;
    case TRANSPOSE: transpose(image, op->option, out); break;
    case SHARPNESS: case TORCH_SHARPNESS: sharpness(image, op->as.factor, op->code != SHARPNESS, out.data); break;
    case TORCH_GREY: torch_grey(image, out); break;
    default: recolour(image, op, length, out);
    }
    return NULL;
}

Error run_program(Image image, Op *ops, size_t count, Image out) {
    Image now = image;
    size_t settled = 0; /* The operations from this one on can all work in place. */
    for (size_t i = 0; i < count; now = ops[i++].result) {
        Error error = plan(ops + i, now);
        if (error) return error;
        if (family_of(ops[i].code) == ALONE || ops[i].result.channels != now.channels) settled = i + 1;
    }
    if (now.height != out.height || now.width != out.width || now.channels != out.channels)
        return "the result's shape is not the one that the operations give";
    if (!count) memcpy(out.data, image.data, pixel_count(image) * image.channels);

    Error error = NULL;
    uint8_t *scratch = NULL;
    now = image;
    for (size_t i = 0, length; i < count && !error; i += length) {
        length = pass_length(ops + i, count - i);
        Image next = ops[i + length - 1].result;
        uint8_t *used = scratch;
        if (i + length >= settled) next.data = out.data;
        else if (scratch && family_of(ops[i].code) != ALONE && next.channels == now.channels) next.data = scratch;
        else next.data = scratch = malloc(pixel_count(next) * next.channels);
        error = next.data ? run_pass(now, ops + i, length, next) : NO_MEMORY;
        if (used != scratch) free(used);
        now = next;
    }
    free(scratch);
    return error;
}
