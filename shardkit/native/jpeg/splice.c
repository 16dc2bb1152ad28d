/* Cuts a rectangle of MCUs out of a JPEG as a small JPEG of its own, without decoding it. */
#include <limits.h>
#include <stdlib.h>

#include "seek.h"

static const char MISMATCH[] = "the JPEG's image data does not match its seek index";

typedef struct {
    const Jpeg *jpeg;
    const Index *index;
    uint8_t *clean; /* room for the unstuffed bytes of one row */
    size_t clean_size;
    BitWriter writer; /* unstuffed too */
    const uint8_t *writer_end;
    int dc[3]; /* the predictors of whoever decodes the result */
} Splice;

/* Whole bytes that start `shift` bits into `from`. The masks keep each byte's bits within it, in any byte order. */
static void copy_shifted(const uint8_t *__restrict from, unsigned shift, size_t words, uint8_t *__restrict out) {
    const uint64_t high = 0x0101010101010101ull * (uint8_t)(0xFF << shift);
    for (size_t i = 0; i < 8 * words; i += 8) {
        uint64_t these, next;
        memcpy(&these, from + i, 8);
        memcpy(&next, from + i + 1, 8);
        these = (these << shift & high) | (next >> (8 - shift) & ~high);
        memcpy(out + i, &these, 8);
    }
}

static int copy_bits(Splice *s, const uint8_t *data, size_t from, size_t to) {
    /* The spare bytes are for the DC code that may follow. */
    if (to < from || (ptrdiff_t)((to - from) / 8 + 16) > s->writer_end - s->writer.next) return 0;
    BitWriter writer = s->writer;
    if (to - from >= 256) {
        unsigned to_boundary = 8 - writer.count;
        put_bits(&writer, peek(data, from) >> (64 - to_boundary), to_boundary);
        from += to_boundary;
        size_t words = (to - from) / 64;
        copy_shifted(data + (from >> 3), from & 7, words, writer.next);
        writer.next += 8 * words;
        from += 64 * words;
    }
    for (; to - from >= 56; from += 56) put_bits(&writer, peek(data, from) >> 8, 56);
    if (to > from) put_bits(&writer, peek(data, from) >> (64 - (to - from)), (unsigned)(to - from));
    s->writer = writer;
    return 1;
}

/* Passes one MCU, coding each component's first DC value against the end of the previous run. The bits
 * from *uncopied on are left for the caller to copy. */
static int join_run(Splice *s, Cursor *cursor, size_t *uncopied) {
    const Jpeg *jpeg = s->jpeg;
    *uncopied = cursor->at;
    for (int c = 0; c < jpeg->components; c++) {
        const Table *table = jpeg->dc[c];
        if (!copy_bits(s, cursor->data, *uncopied, cursor->at) || !read_dc(table, cursor, c)) return 0;
        int difference = cursor->dc[c] - s->dc[c], category = bit_length((uint32_t)abs(difference));
        if (category >= DC_CATEGORIES) return 0;
        uint64_t value = (uint64_t)(difference < 0 ? difference + (1 << category) - 1 : difference);
        put_bits(&s->writer, (uint64_t)table->category_code[category] << category | value,
                 (unsigned)(table->category_length[category] + category));
        *uncopied = cursor->at;
        if (!skip_ac(jpeg->ac[c], cursor) || !skip_blocks(jpeg, cursor, c, jpeg->blocks[c] - 1)) return 0;
    }
    return 1;
}

static void set_state(Cursor *cursor, size_t byte, Entry entry) {
    cursor->at = 8 * byte + (entry.bit & 7);
    for (int c = 0; c < 3; c++) cursor->dc[c] = entry.dc[c];
}

/* The stuffed bytes that hold the columns [left, right) of a row, and some before and after. */
static void row_bytes(const Index *index, int row, int left, int right, size_t *start, size_t *stop) {
    *start = entry_bit(index, row, left / index->tile) >> 3;
    *stop = (entry_bit(index, row, (right + index->tile - 1) / index->tile) >> 3) + 1;
}

/* Copies the columns [left, right) of a row, as one run for each restart interval that they touch. Only
 * the MCUs between a run's ends and the index entries before them are walked. */
static int copy_row(Splice *s, int row, int left, int right) {
    const Jpeg *jpeg = s->jpeg;
    int tile = s->index->tile, column = left - left % tile;
    size_t at, limit;
    row_bytes(s->index, row, left, right, &at, &limit);
    if (limit < at || limit - at > s->clean_size) return 0;
    Entry entry = index_entry(s->index, row, left / tile);
    for (;;) {
        int restart = INT_MAX;
        if (jpeg->restart) restart = column + jpeg->restart - (row * jpeg->columns + column) % jpeg->restart;
        int stop = MIN(right, restart), first = MAX(column, left);
        /* An entry at a restart points past the marker, so it does not say where the run before it ends. */
        int reach = MIN(right, restart - 1);
        int last_tile = reach == jpeg->columns ? s->index->tiles_across : reach / tile;
        int last_column = MIN(last_tile * tile, jpeg->columns);
        Entry last = index_entry(s->index, row, last_tile);
        size_t last_byte = last_column > first ? unstuff(jpeg->scan, &at, MIN(last.bit >> 3, limit), s->clean) : 0;
        if (last_column > first && at != last.bit >> 3) return 0;
        size_t size = last_byte + unstuff(jpeg->scan, &at, limit, s->clean + last_byte);
        memset(s->clean + size, 0, SLACK);

        if (first < stop) {
            Cursor cursor = {s->clean, 0, 8 * size, {0, 0, 0}};
            size_t uncopied;
            set_state(&cursor, 0, entry);
            if (!skip_mcus(jpeg, &cursor, first - column) || !join_run(s, &cursor, &uncopied)) return 0;
            if (last_column > first) set_state(&cursor, last_byte, last);
            if (!skip_mcus(jpeg, &cursor, stop - MAX(last_column, first + 1)) || cursor.at > cursor.end) return 0;
            if (!copy_bits(s, s->clean, uncopied, cursor.at)) return 0;
            memcpy(s->dc, cursor.dc, sizeof s->dc);
        }
        if (stop == right) return 1;
        if (!is_marker(jpeg->scan, at, 0xD0, 0xD7)) return 0;
        at += 2;
        column = stop;
        entry = (Entry){0, {0, 0, 0}};
    }
}

static uint8_t *append(uint8_t *out, const void *data, size_t size) {
    return (uint8_t *)memcpy(out, data, size) + size;
}

static uint8_t *write_header(const Jpeg *jpeg, int height, int width, uint8_t *out) {
    out = append(out, "\xFF\xD8", 2);
    for (int i = 0; i < jpeg->kept_count; i++) out = append(out, jpeg->kept[i].data, jpeg->kept[i].size);
    uint8_t size[4] = {(uint8_t)(height >> 8), (uint8_t)height, (uint8_t)(width >> 8), (uint8_t)width};
    uint8_t *frame = out;
    out = append(out, jpeg->frame.data, jpeg->frame.size);
    memcpy(frame + 5, size, 4);
    for (int i = 0; i < 8; i++) {
        const Table *table = &jpeg->tables[i / 4][i % 4];
        if (!table->used) continue;
        int length = 19 + table->total;
        uint8_t start[5] = {0xFF, 0xC4, (uint8_t)(length >> 8), (uint8_t)length, (uint8_t)(i / 4 << 4 | i % 4)};
        out = append(append(append(out, start, 5), table->counts + 1, 16), table->symbols, (size_t)table->total);
    }
    return append(out, jpeg->scan_header.data, jpeg->scan_header.size);
}

static uint8_t *stuff(const uint8_t *data, const uint8_t *end, uint8_t *out) {
    for (;; data++) {
        size_t plain = copy_until_ff(data, (size_t)(end - data), out);
        out += plain;
        if ((data += plain) == end) return out;
        out = append(out, "\xFF\x00", 2);
    }
}

static Error splice_mcus(const Jpeg *jpeg, const Index *index, Rect mcus, Rect pixels, Bytes *out) {
    size_t longest = 0, total = 0, rows = (size_t)(mcus.bottom - mcus.top);
    for (int row = mcus.top; row < mcus.bottom; row++) {
        size_t start, stop;
        row_bytes(index, row, mcus.left, mcus.right, &start, &stop);
        if (start >= stop || stop > jpeg->scan.size) return MISMATCH;
        longest = MAX(longest, stop - start);
        if ((total += stop - start) > jpeg->scan.size + rows) return MISMATCH;
    }
    /* A DC value that is coded again grows by four bytes at most. */
    size_t runs = rows * (size_t)(jpeg->restart ? (mcus.right - mcus.left) / jpeg->restart + 2 : 1);
    size_t capacity = total + 12 * runs + 32;
    uint8_t *work = malloc(capacity + 8 + longest + SLACK);
    if (!work) return NO_MEMORY;
    Splice s = {jpeg, index, work + capacity + 8, longest, {work, 0, 0}, work + capacity, {0, 0, 0}};
    Error error = NULL;
    for (int row = mcus.top; row < mcus.bottom && !error; row++)
        if (!copy_row(&s, row, mcus.left, mcus.right)) error = MISMATCH;
    if (!error) {
        put_bits(&s.writer, 0x7F, 7); /* Ones fill the last byte. */
        size_t header = 4 + jpeg->frame.size + jpeg->scan_header.size + 6 * (21 + sizeof jpeg->dc[0]->symbols);
        for (int i = 0; i < jpeg->kept_count; i++) header += jpeg->kept[i].size;
        if ((out->data = malloc(header + 2 * (size_t)(s.writer.next - work)))) {
            uint8_t *end = write_header(jpeg, pixels.bottom - pixels.top, pixels.right - pixels.left, out->data);
            out->size = (size_t)(append(stuff(work, s.writer.next, end), "\xFF\xD9", 2) - out->data);
        } else {
            error = NO_MEMORY;
        }
    }
    free(work);
    return error;
}

Error splice_jpeg(Span file, Span index_data, Rect *region, Bytes *out) {
    Jpeg jpeg;
    Index index;
    Error error = parse_jpeg(file, &jpeg);
    if (error || (error = open_index(index_data, file.size, &jpeg, &index))) return error;
    if (region->top < 0 || region->top >= region->bottom || region->bottom > jpeg.height || region->left < 0 ||
        region->left >= region->right || region->right > jpeg.width)
        return "the region is not inside the JPEG";
    Rect mcus = mcus_for(&jpeg, *region);
    /* libjpeg-turbo upsamples another way when an image is up to four pixels wide. */
    if (jpeg.mcu_width > 8 && mcus.left && jpeg.width - mcus.left * jpeg.mcu_width <= 4) mcus.left--;
    *region = (Rect){mcus.top * jpeg.mcu_height, mcus.left * jpeg.mcu_width,
                     MIN(mcus.bottom * jpeg.mcu_height, jpeg.height), MIN(mcus.right * jpeg.mcu_width, jpeg.width)};
    return splice_mcus(&jpeg, &index, mcus, *region, out);
}
