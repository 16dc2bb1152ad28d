/* The operations that depend on the whole image. The pass before has counted it, and each block makes the table. */

/* A block's own counts, and its table. */
struct Counts {
    u32 levels[3 * 256], grey;
    int least[3], most[3];
    u8 table[3 * 256];
};

DEVICE int stretched(int level, int least, int most) {
    double scale = 255.0 / MAX(most - least, 1), offset = -least * scale;
    return least == most ? level : (int)(level * scale + offset);
}

DEVICE int equalized(int level, const u32 *counts, int most, int pixels) {
    u32 step = (pixels - counts[most]) / 255, below = step / 2;
    for (int i = 0; i < level; i++) below += counts[i];
    return step ? (int)(below / step) : level;
}

DEVICE void find_extremes(Counts &shared, const Tally &tally) {
    EACH(c, 3) shared.least[c] = 255, shared.most[c] = 0;
    __syncthreads();
    EACH(i, 3 * 256) {
        shared.levels[i] = tally.counts[i];
        if (shared.levels[i]) atomicMin(shared.least + i / 256, i % 256), atomicMax(shared.most + i / 256, i % 256);
    }
    __syncthreads();
}

DEVICE void make_table(Counts &shared, const Pass &pass, const Tally &tally) {
    int pixels = pass.height * pass.width, mean = 0;
    if (pass.kind == PASS_CONTRAST) mean = (int)((double)tally.grey / pixels + 0.5);
    else find_extremes(shared, tally);
    EACH(i, 3 * 256) {
        int c = i / 256, level = i % 256;
        if (pass.kind == PASS_CONTRAST) level = blend_level(mean, level, pass.as.factor);
        else if (pass.kind == PASS_AUTOCONTRAST) level = stretched(level, shared.least[c], shared.most[c]);
        else level = equalized(level, shared.levels + 256 * c, shared.most[c], pixels);
        shared.table[i] = (u8)clamp(level, 0, 255);
    }
    __syncthreads();
}

DEVICE void start_counting(Counts &shared) {
    EACH(i, 3 * 256) shared.levels[i] = 0;
    if (threadIdx.x == 0) shared.grey = 0;
    __syncthreads();
}

/* `grey` is this thread's sum. Integers add up alike in any order, so the result does not depend on the schedule. */
DEVICE void finish_counting(Counts &shared, u32 grey, Tally &tally) {
    if (grey) atomicAdd(&shared.grey, grey);
    __syncthreads();
    if (threadIdx.x == 0) atomicAdd(&tally.grey, (u64)shared.grey);
    EACH(i, 3 * 256) if (shared.levels[i]) atomicAdd(tally.counts + i, shared.levels[i]);
}
