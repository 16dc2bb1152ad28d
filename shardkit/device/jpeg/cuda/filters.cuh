/* Sharpness, one of the six box blurs of Pillow's Gaussian, and the two halves of torchvision's. */

DEVICE u32 sharpened(const u32 *scratch, const Pass &pass, int y, int x) {
    u32 own = pixel_at(scratch, pass.in, y, x);
    if (x == 0 || y == 0 || x == pass.width - 1 || y == pass.height - 1) return own;
    int sums[3];
    CHANNELS(c) sums[c] = 4 * channel(own, c) + 6;
#pragma unroll
    for (int i = 0; i < 9; i++) {
        u32 pixel = pixel_at(scratch, pass.in, y + i / 3 - 1, x + i % 3 - 1);
        CHANNELS(c) sums[c] += channel(pixel, c);
    }
    return blend(rgb(sums[0] / 13, sums[1] / 13, sums[2] / 13), own, pass.as.factor);
}

DEVICE u32 boxed(const u32 *scratch, const Pass &pass, int y, int x) {
    int reach = pass.as.box.radius + 1;
    u32 sums[3] = {1 << 23, 1 << 23, 1 << 23};
    for (int k = -reach; k <= reach; k++) {
        u32 pixel = pass.vertical ? pixel_at(scratch, pass.in, clamp(y + k, 0, pass.height - 1), x)
                                  : pixel_at(scratch, pass.in, y, clamp(x + k, 0, pass.width - 1));
        u32 weight = k == -reach || k == reach ? pass.as.box.outer : pass.as.box.inner;
        CHANNELS(c) sums[c] += channel(pixel, c) * weight;
    }
    return sums[0] >> 24 | sums[1] >> 24 << 8 | sums[2] >> 24 << 16;
}

/* The host has checked that the radius is less than the length. */
DEVICE int reflected(int i, int length) { return i < 0 ? -i : i < length ? i : 2 * (length - 1) - i; }

/* This leaves three planes of floats. The sums are fused, in the order of steps/torch_blur.c. */
DEVICE void blur_down(const Task &task, const Pass &pass, int y, int x) {
    const float *weights = task.at<float>(pass.table);
    float sums[3], *out = (float *)task.scratch + pass.out + y * pass.width + x;
    u32 own = pixel_at(task.scratch, pass.in, y, x);
    CHANNELS(c) sums[c] = (float)channel(own, c) * weights[0];
    for (int k = 1; k <= pass.as.radius; k++) {
        u32 above = pixel_at(task.scratch, pass.in, reflected(y - k, pass.height), x);
        u32 below = pixel_at(task.scratch, pass.in, reflected(y + k, pass.height), x);
        CHANNELS(c) sums[c] = fmaf((float)(channel(above, c) + channel(below, c)), weights[k], sums[c]);
    }
    CHANNELS(c) out[c * pass.height * pass.width] = MIN(sums[c], 255.0f);
}

DEVICE u32 blurred_across(const Task &task, const Pass &pass, int y, int x) {
    const float *weights = task.at<float>(pass.table);
    const float *row = (const float *)task.scratch + pass.in.start + y * pass.width;
    int plane = pass.height * pass.width;
    float sums[3];
    CHANNELS(c) sums[c] = row[c * plane + x] * weights[0];
    for (int k = 1; k <= pass.as.radius; k++) {
        int before = reflected(x - k, pass.width), after = reflected(x + k, pass.width);
        CHANNELS(c) sums[c] = fmaf(row[c * plane + before] + row[c * plane + after], weights[k], sums[c]);
    }
    return rgb((int)rintf(sums[0]), (int)rintf(sums[1]), (int)rintf(sums[2]));
}
