/* Borders and Pillow's affine transforms, as steps/pillow_warp.c does them. */

/* The table gives the source of each row and then of each column, or -1 for the fill. */
DEVICE u32 looked_up(const Task &task, const Pass &pass, int y, int x) {
    const int *from = task.at<int>(pass.table);
    int row = from[y], column = from[pass.height + x];
    return row < 0 || column < 0 ? pass.fill : pixel_at(task.scratch, pass.in, row, column);
}

DEVICE u32 nearest(const u32 *scratch, const Pass &pass, int y, int x) {
    const u32 *f = pass.as.fixed;
    int column = (int)(f[0] * x + f[1] * y + f[2]) >> 16, row = (int)(f[3] * x + f[4] * y + f[5]) >> 16;
    bool inside = column >= 0 && column < pass.in.width && row >= 0 && row < pass.in.height;
    return inside ? pixel_at(scratch, pass.in, row, column) : pass.fill;
}

/* The point lies `d` past `b`. Doubles are slow on most cards, so levels are combined as integers first, and a shear
 * or a shift, which has no fraction along one axis, skips that axis. */
template <class T> DEVICE double between(T a, T b, T c, T e, bool bicubic, double d) {
    if (d == 0) return b;
    if (!bicubic) return b + (c - b) * d;
    return b + d * ((c - a) + d * ((2 * (a - b) + c - e) + d * (b - a - c + e)));
}

DEVICE u32 interpolated(const u32 *scratch, const Pass &pass, int y, int x) {
    const double *m = pass.as.matrix;
    const Picture in = pass.in;
    double u = m[0] * (x + 0.5) + m[1] * (y + 0.5) + m[2], v = m[3] * (x + 0.5) + m[4] * (y + 0.5) + m[5];
    if (!(u >= 0 && u < in.width && v >= 0 && v < in.height)) return pass.fill;
    double left = floor(u - 0.5), top = floor(v - 0.5), dx = u - 0.5 - left, dy = v - 0.5 - top;
    bool bicubic = pass.kind == PASS_BICUBIC;
    double rows[3][4] = {};
#pragma unroll
    for (int j = 0; j < 4; j++) {
        if (j != 1 && (dy == 0 || (j != 2 && !bicubic))) continue;
        int row = clamp((int)top + j - 1, 0, in.height - 1);
        u32 taps[4];
#pragma unroll
        for (int i = 0; i < 4; i++) taps[i] = pixel_at(scratch, in, row, clamp((int)left + i - 1, 0, in.width - 1));
        CHANNELS(c)
            rows[c][j] = between(channel(taps[0], c), channel(taps[1], c), channel(taps[2], c), channel(taps[3], c),
                                 bicubic, dx);
    }
    int levels[3];
    CHANNELS(c) levels[c] = (int)between(rows[c][0], rows[c][1], rows[c][2], rows[c][3], bicubic, dy);
    return rgb(levels[0], levels[1], levels[2]);
}
