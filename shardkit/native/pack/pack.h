/* The host's half of the GPU back end. It checks all that the kernels will trust, and lays it out as layout.h says. */
#ifndef SHARDKIT_PACK_H
#define SHARDKIT_PACK_H

#include "../jpeg/seek.h"
#include "../steps/program.h"
#include "layout.h"

enum { SCRATCH_CAP = 256 << 20, SCRATCH_WORDS = SCRATCH_CAP / 4 };
enum { MOST_PASSES_AN_OP = 6, MOST_OPS = 4096 };

extern const char TOO_LARGE[], BAD_OP[];

static inline uint64_t aligned(uint64_t size, uint64_t unit) { return (size + unit - 1) / unit * unit; }

/* A photo in the making. */
typedef struct {
    Bytes head; /* all but its source */
    size_t room;
    Pass *passes; /* with room for the most that its operations can need */
    int pass_count;
    uint64_t words; /* of scratch memory, so far */
    /* These are of the view at hand. */
    int stage, channels;
    Picture now;
    uint64_t buffers[2]; /* the words of the two images that its passes write in turn */
} Draft;

/* passes.c. `grow` adds zeroed bytes to the head, which may move, and returns their offset, or -1. */
int grow(Draft *draft, size_t size);
Error view_reach(const View *view, int height, int width, Rect *reach);
Error add_op(Draft *draft, Op *op);
Error end_view(Draft *draft, Result *result);

/* coded.c. Planning checks everything, and adds the planes to `words`. Writing then fills `size` bytes. */
typedef struct { Coded coded; size_t size; } Cut;

Error plan_cut(const Jpeg *jpeg, const Index *index, Rect region, uint64_t *words, Cut *cut);
Error write_cut(const Jpeg *jpeg, const Index *index, const Cut *cut, uint8_t *out);

#endif
