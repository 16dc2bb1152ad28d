/* Runs passes. Each pixel is made from the image before, goes through the pass's steps, and may then be counted. */
#include "filters.cuh"
#include "resize.cuh"
#include "tables.cuh"
#include "warp.cuh"

DEVICE void prepare_pass(const Task &task) {
    const Pass &pass = *task.at<Pass>(task.item);
    if (pass.counts) EACH(i, (int)sizeof(Tally) / 4) task.scratch[pass.tally + i] = 0;
    if (pass.kind == PASS_RESIZE) make_weights(pass, (int *)task.scratch + pass.table);
}

DEVICE u32 made(const Task &task, const Pass &pass, const u8 *table, int y, int x) {
    switch (pass.kind) {
    case PASS_COPY: return pixel_at(task.scratch, pass.in, y, x);
    case PASS_RESIZE: return resized(task.scratch, pass, y, x);
    case PASS_LOOKUP: return looked_up(task, pass, y, x);
    case PASS_NEAREST: return nearest(task.scratch, pass, y, x);
    case PASS_BILINEAR: case PASS_BICUBIC: return interpolated(task.scratch, pass, y, x);
    case PASS_SHARPNESS: return sharpened(task.scratch, pass, y, x);
    case PASS_BOX: return boxed(task.scratch, pass, y, x);
    case PASS_GAUSS_ACROSS: return blurred_across(task, pass, y, x);
    default: return look_up(table, pixel_at(task.scratch, pass.in, y, x));
    }
}

/* A block has one pass, so all its threads take the same branches and meet at the same barriers. */
DEVICE void apply_pass(const Task &task) {
    __shared__ Pass pass; /* In global memory, every write of a pixel might change it for all the compiler knows. */
    __shared__ Counts shared;
    EACH(i, (int)sizeof(Pass)) ((u8 *)&pass)[i] = task.photo[task.item + i];
    __syncthreads();
    int stop = task.stop_pixel(pass.height * pass.width);
    if (pass.kind == PASS_GAUSS_DOWN) {
        BETWEEN(i, task.first_pixel(), stop) blur_down(task, pass, i / pass.width, i % pass.width);
        return;
    }
    if (pass.kind >= PASS_CONTRAST) make_table(shared, pass, *(const Tally *)(task.scratch + pass.table));
    if (pass.counts) start_counting(shared);
    u32 greys = 0;
    BETWEEN(i, task.first_pixel(), stop) {
        u32 pixel = made(task, pass, shared.table, i / pass.width, i % pass.width);
        for (int step = 0; step < pass.step_count; step++) pixel = take_step(task, pass.steps[step], pixel);
        task.scratch[pass.out + i] = pixel;
        if (pass.counts == TALLY_GREY) greys += grey(pixel);
        if (pass.counts == TALLY_LEVELS) CHANNELS(c) atomicAdd(shared.levels + 256 * c + channel(pixel, c), 1u);
    }
    if (pass.counts) finish_counting(shared, greys, *(Tally *)(task.scratch + pass.tally));
}
