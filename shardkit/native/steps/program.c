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
        Error error = check_op(ops + i, now);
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
