/* Writes a finished view into its row of a tensor, as it is or through each channel's table of 256 items.
 * Neighbouring threads write neighbouring items in either layout. */

template <class Item> DEVICE void store_result(const Task &task, Item *out, const Item *levels, bool planar) {
    const Result result = *task.at<Result>(task.item);
    const Picture p = result.picture;
    int pixels = p.height * p.width, first = task.first_pixel(), stop = task.stop_pixel(pixels);
    out += (u64)task.row * pixels * result.channels;
    auto item = [&](int i, int c) {
        int level = channel(pixel_at(task.scratch, p, i / p.width, i % p.width), c);
        return levels ? levels[256 * c + level] : (Item)level;
    };
    if (planar || result.channels == 1) {
        BETWEEN(i, first, stop) CHANNELS(c) if (c < result.channels) out[c * pixels + i] = item(i, c);
    } else {
        BETWEEN(i, 3 * first, 3 * stop) out[i] = item(i / 3, i % 3);
    }
}
