/* What the host writes and the kernels read. It is both C and CUDA, and includes nothing, as NVRTC has no headers.
 *
 * A packed photo is a Photo followed by its parts, which are found by their offsets in bytes from its start. Each
 * photo has its own share of the scratch memory, where places are counted in words. A pixel is one word, with red in
 * its lowest byte. A grey image has three equal channels until it is stored. */
#ifndef SHARDKIT_LAYOUT_H
#define SHARDKIT_LAYOUT_H

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

enum { THREADS = 128, PIXELS_A_BLOCK = 2048, MOST_STEPS = 8 };
enum { SCAN_SLACK = 16 }; /* The zeros after a scan, since the decoder loads whole words. */
enum { KERNEL_DECODE, KERNEL_COLOUR, KERNEL_PREPARE, KERNEL_APPLY, KERNEL_STORE };

/* Pixel (y, x) is the word start + y * down + x * across. So crops, mirrors and quarter turns move no pixels. */
typedef struct { int start, down, across, height, width; } Picture;
typedef struct { Picture picture; int channels; } Result;

typedef struct {
    int scratch;                  /* the words that it needs */
    int top, left, height, width; /* the part of the image that its views read, which is made at word 0 */
    int results, views;           /* a Result for each view */
    int passes, pass_count;
    int source, raw_channels; /* that part's bytes, or with no channels a Coded */
} Photo;

/* A code of length n is below limits[n], and its symbol lies offsets[n] further on. */
typedef struct { int limits[17], offsets[17]; u8 symbols[256]; } Huffman;

/* An entry of the seek index, from which one thread decodes up to the next. */
typedef struct { u32 byte; short bit, dc[3]; } Segment;

/* The wanted MCUs of a JPEG. It is followed by rows * tiles segments, and then by their bytes. */
typedef struct {
    int height, width, components;
    int across, down;                           /* an MCU's blocks of luma */
    int all_columns, restart;                   /* the MCUs in a row of the image, and between restart markers */
    int first_row, first_column, rows, columns; /* in MCUs */
    int tile, tiles;                            /* the MCUs of a segment, and the segments of a row */
    int planes[3];                              /* where each component's samples go */
    u32 scan, scan_size;                        /* `scan` is counted from this struct */
    int table_count, dc[3], ac[3];
    u16 quantisers[3][64]; /* in zigzag order */
    Huffman tables[6];
} Coded;

/* A step changes a pixel by itself, on its way out of a pass. A table's `option` is the offset of its 768 bytes. */
enum { STEP_TABLE, STEP_BRIGHTNESS, STEP_SATURATION, STEP_HUE, STEP_GREY, STEP_PERMUTE };
typedef struct { int code, option; float factor; } Step;

/* What a pass counts for the next one, which depends on the whole image. */
enum { TALLY_NOTHING, TALLY_GREY, TALLY_LEVELS };
typedef struct { u64 grey; u32 counts[3 * 256]; } Tally;

/* `extent` pixels become `resized`, of which the pass makes some from `first` on. Its picture starts at `low`.
 * The weights have a row for each output's first source, one for its number of taps, and then `taps` rows. */
typedef struct { int extent, resized, first, low, taps, bicubic, like_torch; } Resampling;

enum {
    PASS_COPY, PASS_RESIZE, PASS_LOOKUP, PASS_NEAREST, PASS_BILINEAR, PASS_BICUBIC, PASS_SHARPNESS, PASS_BOX,
    PASS_GAUSS_DOWN, PASS_GAUSS_ACROSS, PASS_CONTRAST, PASS_AUTOCONTRAST, PASS_EQUALIZE
};

/* One sweep that makes every pixel of an image from the image before. A view's nth pass runs in the nth launch. */
typedef struct {
    int kind, stage, vertical;
    Picture in;
    int out, height, width;
    int table; /* in scratch, a resize's weights or the last pass's tally; in the photo, lookups or Gaussian taps */
    int counts, tally;
    u32 fill;
    int step_count;
    Step steps[MOST_STEPS];
    union {
        Resampling resize;
        double matrix[6];
        u32 fixed[6]; /* the matrix in 16.16 fixed point */
        struct { int radius; u32 inner, outer; } box;
        int radius;
        float factor;
    } as;
} Pass;

/* A launch runs a list of these, each on the blocks from its first to the next one's. `item` is the offset in the
 * photo of a Pass or a Result, and `row` is where in its tensor a result goes. */
typedef struct { u64 photo; u32 scratch, item, first_block, row; } Job;

#endif
