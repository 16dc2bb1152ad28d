/* A pixel as a word, and Pillow's operations on one pixel alone. */

#define CHANNELS(c) _Pragma("unroll") for (int c = 0; c < 3; c++)

DEVICE int clamp(int value, int low, int high) { return MIN(MAX(value, low), high); }
DEVICE int channel(u32 pixel, int c) { return pixel >> 8 * c & 255; }
DEVICE u32 rgb(int r, int g, int b) { return clamp(r, 0, 255) | clamp(g, 0, 255) << 8 | clamp(b, 0, 255) << 16; }

DEVICE u32 pixel_at(const u32 *scratch, Picture p, int y, int x) {
    return scratch[p.start + y * p.down + x * p.across];
}

DEVICE int grey(u32 pixel) {
    return (channel(pixel, 0) * 19595 + channel(pixel, 1) * 38470 + channel(pixel, 2) * 7471 + 0x8000) >> 16;
}

DEVICE int blend_level(int from, int to, float factor) { return (int)((float)from + factor * (float)(to - from)); }

DEVICE u32 blend(u32 from, u32 to, float factor) {
    int levels[3];
    CHANNELS(c) levels[c] = blend_level(channel(from, c), channel(to, c), factor);
    return rgb(levels[0], levels[1], levels[2]);
}

DEVICE u32 look_up(const u8 *table, u32 pixel) {
    return table[channel(pixel, 0)] | table[256 + channel(pixel, 1)] << 8 | table[512 + channel(pixel, 2)] << 16;
}

/* steps/hue.c says why these floats and integers round as Pillow's doubles do. */
DEVICE u32 turn_hue(u32 pixel, int shift) {
    const float sixth = 1.0f / 6, sixth_rest = (float)(1.0 / 6 - (float)(1.0 / 6));
    int r = channel(pixel, 0), g = channel(pixel, 1), b = channel(pixel, 2);
    int most = MAX(r, MAX(g, b)), least = MIN(r, MIN(g, b)), below = most - (r + g + b - most - least);
    if (most == least) return pixel;
    int odd = b == least ? 1 : r == least ? 3 : r == most ? -1 : 5, after = b == least ? r : r == least ? g : b;
    float range = (float)(most - least), sixths = (float)odd + (float)(after == most ? -below : below) / range;
    int hue = (int)(fmaf(sixths, sixth, sixths * sixth_rest + (sixths < 0 ? 1.0f : 0.0f)) * 255);
    int drop = (int)(range * 255 / (float)most) * most;

    int place = 2 * ((hue + shift) & 255), sector = place / 85, share = sector & 1 ? place % 85 : 85 - place % 85;
    int low = most - (drop + 127) / 255, middle = most - (drop * share + 10837) / (85 * 255);
    int first = sector & 1 ? middle : most, second = sector & 1 ? most : middle, pair = sector & 6;
    return pair == 2 ? rgb(low, first, second) : pair == 4 ? rgb(second, low, first) : rgb(first, second, low);
}

DEVICE u32 take_step(const Task &task, Step step, u32 pixel) {
    switch (step.code) {
    case STEP_TABLE: return look_up(task.at<u8>(step.option), pixel);
    case STEP_BRIGHTNESS: return blend(0, pixel, step.factor);
    case STEP_SATURATION: return blend(grey(pixel) * 0x010101, pixel, step.factor);
    case STEP_HUE: return turn_hue(pixel, step.option);
    case STEP_GREY: return grey(pixel) * 0x010101;
    default:
        return rgb(channel(pixel, channel(step.option, 0)), channel(pixel, channel(step.option, 1)),
                   channel(pixel, channel(step.option, 2)));
    }
}
