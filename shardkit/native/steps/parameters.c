/* Checks an operation's parameters, and works out the weights and places that follow from them alone. */
#include "../pixels/gather.h"
#include "program.h"

static Error check_warp(const Warp *how, int like_torch) {
    for (int i = 0; i < 6; i++)
        if (!(fabs(how->matrix[i]) <= 1e9)) return "the matrix must hold numbers from -1e9 to 1e9";
    for (int c = 0; c < 3; c++)
        if (!(how->fill[c] >= 0 && how->fill[c] <= 255)) return "a fill must be from 0 to 255";
    int known = like_torch || how->resample == NEAREST || how->resample == BILINEAR || how->resample == BICUBIC;
    return known ? NULL : "there is no such resampling";
}

static Error check_gaussian(Image image, const int kernel_size[2], const double sigma[2]) {
    for (int axis = 0; axis < 2; axis++) {
        if (kernel_size[axis] < 1 || kernel_size[axis] % 2 == 0) return "a kernel's size must be odd and positive";
        if (kernel_size[axis] / 2 >= (axis ? image.height : image.width))
            return "the kernel is too large for the image";
        if (!(sigma[axis] >= 1e-9 && sigma[axis] <= 1e30)) return "a sigma must be from 1e-9 to 1e30";
    }
    return NULL;
}

Error check_op(Op *op, Image in) {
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
    case WARP: case TORCH_WARP: return check_warp(&op->as.warp, op->code == TORCH_WARP);
    case BLUR: /* A box's radius is less than its sigma. */
        for (int axis = 0; axis < 2; axis++)
            if (!(op->as.blur.sigma[axis] >= 0 && op->as.blur.sigma[axis] <= WIDEST_BOX))
                return "a radius must be from 0 to 32";
        return NULL;
    case TORCH_BLUR: return check_gaussian(in, op->as.blur.size, op->as.blur.sigma);
    default: return NULL;
    }
}

/* The box of Gwosdek and others (2011), in Pillow's mix of floats and doubles. */
Box box_for(float sigma) {
    float variance = sigma * sigma / 3, length = (float)sqrt(12.0 * variance + 1.0);
    float whole = (float)floor((length - 1.0) / 2.0);
    float part = (2 * whole + 1) * (whole * (whole + 1) - 3 * variance) / (6 * (variance - (whole + 1) * (whole + 1)));
    float radius = MAX(whole + part, 0.0f);
    uint32_t inner = (uint32_t)(16777216.0f / (radius * 2 + 1));
    uint32_t outer = ((1u << 24) - ((uint32_t)radius * 2 + 1) * inner) / 2;
    return (Box){(int)radius, (uint16_t)(inner >> 16), (uint16_t)inner, (uint16_t)(outer >> 16), (uint16_t)outer};
}

/* Leaves out the far taps, which together move a value by less than a float's rounding does. */
Taps gaussian_taps(int radius, double sigma, float *weights) {
    double total = 1;
    int kept = 0;
    weights[0] = 1;
    for (int k = 1; k <= radius; k++) {
        double weight = exp(-0.5 * (k / sigma) * (k / sigma));
        if (weight < 2e-7 * total) break;
        weights[kept = k] = (float)weight;
        total += 2 * weight;
    }
    for (int k = 0; k <= kept; k++) weights[k] = (float)(weights[k] / total);
    weights[kept + 1] = 0;
    return (Taps){weights, kept};
}

/* With no turn or shear, Pillow finds the nearest pixels by adding up doubles. */
void scaled_axis(double scale, double offset, int count, int length, int32_t *from) {
    double place = offset + scale * 0.5;
    for (int i = 0; i < count; i++, place += scale) from[i] = place >= 0 && place < length ? (int)place : BORDER;
}

/* For the nearest pixel, Pillow steps in 16.16 fixed point. Past 32768 at a corner it takes doubles, and just short
 * of that its steps may overflow. */
Error to_fixed_point(const double *m, Image out, uint32_t fixed[6]) {
    for (int axis = 0; axis < 2; axis++, m += 3) {
        for (int corner = 0; corner < 4; corner++) {
            double place = corner % 2 * out.width * m[0] + corner / 2 * out.height * m[1] + m[2];
            if (fabs(place) > 32000 || fabs(m[corner % 2]) > 32000) return "the matrix reaches too far for fixed point";
        }
        double exact[3] = {m[0], m[1], m[2] + m[0] * 0.5 + m[1] * 0.5};
        for (int i = 0; i < 3; i++) *fixed++ = (uint32_t)(int64_t)floor(exact[i] * 65536.0 + 0.5);
    }
    return NULL;
}
