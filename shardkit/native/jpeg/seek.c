/* Builds and reads the seek index: the decoder's state at regular points of a JPEG's scan. */
#include "seek.h"

#include <stdlib.h>

#define VERSION 1
#define HEADER_BYTES 17
#define BUDGET_PERCENT 6 /* of the JPEG's size */

static const char CORRUPT[] = "the JPEG's image data is corrupt or cut short";

static size_t index_bytes(const Jpeg *jpeg, int tile, int entry_bits) {
    size_t entries = (size_t)jpeg->rows * (size_t)((jpeg->columns + tile - 1) / tile) + 1;
    return HEADER_BYTES + (entries * (size_t)entry_bits + 7) / 8;
}

/* Records the state before every MCU, and after the last. */
static Error walk(const Jpeg *jpeg, uint8_t *clean, Entry *entries) {
    int total = jpeg->rows * jpeg->columns;
    size_t at = 0;
    for (int mcu = 0, interval = 0; mcu < total; interval++) {
        size_t shift = at, counted = 0; /* A stuffed offset is the clean one plus `shift`. */
        size_t size = unstuff(jpeg->scan, &at, jpeg->scan.size, clean);
        memset(clean + size, 0, SLACK);
        Cursor cursor = {clean, 0, 8 * size, {0, 0, 0}};
        int stop = jpeg->restart ? MIN(total, mcu + jpeg->restart) : total;
        for (;; mcu++) {
            for (; counted < cursor.at >> 3; counted++) shift += clean[counted] == 0xFF;
            entries[mcu].bit = (uint32_t)(8 * shift + cursor.at);
            for (int c = 0; c < 3; c++) entries[mcu].dc[c] = (int16_t)cursor.dc[c];
            if (mcu == stop) break;
            if (!skip_mcus(jpeg, &cursor, 1)) return CORRUPT;
        }
        if (mcu == total) break;
        int marker = 0xD0 + interval % 8;
        if (cursor.end - cursor.at >= 8 || !is_marker(jpeg->scan, at, marker, marker)) return CORRUPT;
        at += 2;
    }
    while (is_marker(jpeg->scan, at, 0xFF, 0xFF)) at++;
    return is_marker(jpeg->scan, at, 0xD9, 0xD9) ? NULL : CORRUPT;
}

static Error pack(const Jpeg *jpeg, const Entry *entries, size_t file_size, int tile, Bytes *out) {
    int total = jpeg->rows * jpeg->columns, least[3] = {0}, greatest[3] = {0};
    for (int mcu = 0; mcu <= total; mcu++)
        for (int c = 0; c < 3; c++) {
            least[c] = MIN(least[c], entries[mcu].dc[c]);
            greatest[c] = MAX(greatest[c], entries[mcu].dc[c]);
        }
    int widths[4] = {bit_length(entries[total].bit)}, entry_bits = widths[0];
    for (int c = 0; c < 3; c++) {
        entry_bits += widths[c + 1] = bit_length((uint32_t)(greatest[c] - least[c]));
        if (widths[c + 1] >= DC_CATEGORIES) return "the JPEG's DC values are too far apart to splice";
    }
    if (tile < 1)
        for (tile = 1; tile < jpeg->columns; tile++)
            if (index_bytes(jpeg, tile, entry_bits) <= file_size / 100 * BUDGET_PERCENT) break;
    tile = MIN(tile, jpeg->columns);
    out->size = index_bytes(jpeg, tile, entry_bits);
    if (!(out->data = malloc(out->size + 8))) return NO_MEMORY;
    BitWriter writer = {out->data, 0, 0};
    put_bits(&writer, VERSION, 8);
    put_bits(&writer, file_size, 32);
    put_bits(&writer, (uint64_t)tile, 16);
    for (int i = 0; i < 4; i++) put_bits(&writer, (uint64_t)widths[i], 8);
    for (int c = 0; c < 3; c++) put_bits(&writer, (uint64_t)-least[c], 16);
    for (int row = 0; row <= jpeg->rows; row++)
        for (int column = 0; column < (row < jpeg->rows ? jpeg->columns : 1); column += tile) {
            const Entry *entry = &entries[row * jpeg->columns + column];
            put_bits(&writer, entry->bit, (unsigned)widths[0]);
            for (int c = 0; c < 3; c++)
                if (widths[c + 1]) put_bits(&writer, (uint64_t)(entry->dc[c] - least[c]), (unsigned)widths[c + 1]);
        }
    return NULL;
}

Error build_index(Span file, int tile, Bytes *out) {
    Jpeg jpeg;
    Error error = parse_jpeg(file, &jpeg);
    if (error) return error;
    uint8_t *clean = malloc(jpeg.scan.size + SLACK);
    Entry *entries = malloc(((size_t)jpeg.rows * (size_t)jpeg.columns + 1) * sizeof *entries);
    error = clean && entries ? walk(&jpeg, clean, entries) : NO_MEMORY;
    if (!error) error = pack(&jpeg, entries, file.size, tile, out);
    free(clean);
    free(entries);
    return error;
}

/* Reads up to 32 bits that lie within `data`. */
static uint32_t take(Span data, size_t *at, int count) {
    uint8_t padded[8] = {0};
    size_t byte = *at >> 3;
    const uint8_t *from = data.data + byte;
    if (data.size - byte < 8) from = memcpy(padded, from, data.size - byte);
    uint64_t bits = peek(from, *at & 7);
    *at += (size_t)count;
    return (uint32_t)(bits >> 32 >> (32 - count));
}

Error open_index(Span data, size_t file_size, const Jpeg *jpeg, Index *index) {
    static const char MISMATCH[] = "the seek index does not belong to this JPEG";
    size_t at = 0;
    if (data.size < HEADER_BYTES || take(data, &at, 8) != VERSION || take(data, &at, 32) != file_size)
        return MISMATCH;
    index->tile = (int)take(data, &at, 16);
    index->entry_bits = 0;
    for (int i = 0; i < 4; i++) {
        index->entry_bits += index->widths[i] = (int)take(data, &at, 8);
        if (index->widths[i] > (i ? DC_CATEGORIES - 1 : 32)) return MISMATCH;
    }
    for (int c = 0; c < 3; c++)
        if ((index->least[c] = -(int)take(data, &at, 16)) < -2047) return MISMATCH;
    if (!index->tile || data.size != index_bytes(jpeg, index->tile, index->entry_bits)) return MISMATCH;
    index->tiles_across = (jpeg->columns + index->tile - 1) / index->tile;
    index->packed = (Span){data.data + HEADER_BYTES, data.size - HEADER_BYTES};
    return NULL;
}

static size_t entry_start(const Index *index, int row, int tile) {
    return ((size_t)row * (size_t)index->tiles_across + (size_t)tile) * (size_t)index->entry_bits;
}

uint32_t entry_bit(const Index *index, int row, int tile) {
    size_t at = entry_start(index, row, tile);
    return take(index->packed, &at, index->widths[0]);
}

Entry index_entry(const Index *index, int row, int tile) {
    size_t at = entry_start(index, row, tile);
    Entry entry;
    entry.bit = take(index->packed, &at, index->widths[0]);
    for (int c = 0; c < 3; c++)
        entry.dc[c] = (int16_t)(index->least[c] + (int)take(index->packed, &at, index->widths[c + 1]));
    return entry;
}
