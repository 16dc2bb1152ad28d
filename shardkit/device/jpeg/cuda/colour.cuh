/* Makes the pixels that a photo's views read: chroma upsampling and colour conversion as libjpeg-turbo's defaults
 * do them, or a copy of raw pixels. */

/* A plane of chroma, which holds the samples from (top, left) on. */
struct Chroma { int top, left, pitch, last_y, last_x, halved_down, halved_across; };

/* A halved axis takes three parts of the nearest sample, and one of the next. */
DEVICE int upsampled(const u8 *plane, const Chroma &p, int y, int x) {
    int near = ((y >> p.halved_down) - p.top) * p.pitch, own = (x >> p.halved_across) - p.left;
    int level = plane[near + own];
    if (p.halved_across ? p.last_x < 2 : !p.halved_down) return level; /* libjpeg smooths no image so narrow. */
    int far = (clamp(y / 2 + y % 2 * 2 - 1, 0, p.last_y) - p.top) * p.pitch;
    int other = clamp(x / 2 + x % 2 * 2 - 1, 0, p.last_x) - p.left;
    if (!p.halved_down) return (3 * level + plane[near + other] + 1 + x % 2) >> 2;
    if (!p.halved_across) return (3 * level + plane[far + own] + 1 + y % 2) >> 2;
    return (9 * level + 3 * (plane[far + own] + plane[near + other]) + plane[far + other] + 8 - x % 2) >> 4;
}

DEVICE u32 from_ycbcr(int luma, int blue, int red) {
    blue -= 128, red -= 128;
    return rgb(luma + ((91881 * red + 32768) >> 16), luma + ((32768 - 22554 * blue - 46802 * red) >> 16),
               luma + ((116130 * blue + 32768) >> 16));
}

DEVICE void convert_planes(const Task &task, const Photo &photo, int stop) {
    const Coded &jpeg = *task.at<Coded>(photo.source);
    const int down = jpeg.down, across = jpeg.across, components = jpeg.components;
    const Chroma p = {8 * jpeg.first_row, 8 * jpeg.first_column, 8 * jpeg.columns, (jpeg.height - 1) / down,
                      (jpeg.width - 1) / across, down - 1, across - 1};
    const u8 *planes[3];
    CHANNELS(c) planes[c] = (const u8 *)(task.scratch + jpeg.planes[c]);
    BETWEEN(i, task.first_pixel(), stop) {
        int y = photo.top + i / photo.width, x = photo.left + i % photo.width;
        int luma = planes[0][((y - p.top * down) * p.pitch - p.left) * across + x];
        if (components == 1) task.scratch[i] = luma * 0x010101;
        else task.scratch[i] = from_ycbcr(luma, upsampled(planes[1], p, y, x), upsampled(planes[2], p, y, x));
    }
}

DEVICE void make_pixels(const Task &task) {
    const Photo photo = *task.at<Photo>(0);
    const u8 *raw = task.at<u8>(photo.source);
    int stop = task.stop_pixel(photo.height * photo.width);
    if (!photo.raw_channels) return convert_planes(task, photo, stop);
    BETWEEN(i, task.first_pixel(), stop)
        task.scratch[i] = photo.raw_channels == 1 ? raw[i] * 0x010101 : rgb(raw[3 * i], raw[3 * i + 1], raw[3 * i + 2]);
}
