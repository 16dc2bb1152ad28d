/* Copies the tables, index entries and bytes that a rectangle of a JPEG needs, for the kernels to decode. */
#include "pack.h"

static const char MISMATCH[] = "a damaged seek index";
static const char BAD_TABLES[] = "a damaged quantisation table";

static Error copy_quantisers(const Jpeg *jpeg, Coded *coded) {
    for (int c = 0; c < jpeg->components; c++) {
        const uint8_t *table = quantiser_of(jpeg, c);
        if (!table) return BAD_TABLES;
        for (int k = 0; k < 64; k++)
            coded->quantisers[c][k] = (u16)(*table >> 4 ? table[1 + 2 * k] << 8 | table[2 + 2 * k] : table[1 + k]);
    }
    return NULL;
}

/* Returns the table's number. Components share tables, and each block of threads must expand every one. */
static int copy_table(const Table *table, const Table *copied[6], Coded *coded) {
    for (int i = 0; i < coded->table_count; i++)
        if (copied[i] == table) return i;
    Huffman *huffman = coded->tables + coded->table_count;
    for (int length = 1; length <= 16; length++) {
        huffman->limits[length] = table->first_code[length] + table->counts[length];
        huffman->offsets[length] = table->first_symbol[length] - table->first_code[length];
    }
    memcpy(huffman->symbols, table->symbols, (size_t)table->own);
    copied[coded->table_count] = table;
    return coded->table_count++;
}

/* The next entry may lie inside a 0xFF, whose stuffed zero the decoder must see too. */
static void row_bytes(const Jpeg *jpeg, const Index *index, const Coded *coded, int row, size_t *start, size_t *stop) {
    int first = coded->first_column / coded->tile;
    *start = entry_bit(index, coded->first_row + row, first) >> 3;
    *stop = (entry_bit(index, coded->first_row + row, first + coded->tiles) >> 3) + 2;
    if (*stop == jpeg->scan.size + 1) *stop = jpeg->scan.size;
}

static void cover(const Jpeg *jpeg, Rect region, Coded *coded) {
    Rect mcus = mcus_for(jpeg, region);
    coded->first_row = mcus.top, coded->rows = mcus.bottom - mcus.top;
    coded->first_column = mcus.left / coded->tile * coded->tile;
    coded->columns = mcus.right - coded->first_column;
    coded->tiles = (coded->columns + coded->tile - 1) / coded->tile;
}

Error plan_cut(const Jpeg *jpeg, const Index *index, Rect region, uint64_t *words, Cut *cut) {
    Coded *coded = &cut->coded;
    *coded = (Coded){.height = jpeg->height, .width = jpeg->width, .components = jpeg->components,
                     .across = jpeg->mcu_width / 8, .down = jpeg->mcu_height / 8, .all_columns = jpeg->columns,
                     .restart = jpeg->restart, .tile = index->tile};
    if (!is_ycbcr_or_grey(jpeg)) return "a JPEG that is not YCbCr";
    cover(jpeg, region, coded);
    const Table *copied[6];
    for (int c = 0; c < jpeg->components; c++) {
        coded->dc[c] = copy_table(jpeg->dc[c], copied, coded);
        coded->ac[c] = copy_table(jpeg->ac[c], copied, coded);
        coded->planes[c] = (int)*words;
        *words += (uint64_t)coded->rows * (uint64_t)coded->columns * (uint64_t)jpeg->blocks[c] * 16;
        if (*words > SCRATCH_WORDS) return TOO_LARGE;
    }
    size_t total = 0, last = 0;
    for (int row = 0; row < coded->rows; row++) {
        size_t start, stop;
        row_bytes(jpeg, index, coded, row, &start, &stop);
        if (start + 2 < last || start >= stop || stop > jpeg->scan.size) return MISMATCH;
        total += stop - start;
        last = stop;
    }
    coded->scan = (u32)aligned(sizeof(Coded) + (size_t)coded->rows * (size_t)coded->tiles * sizeof(Segment), 4);
    coded->scan_size = (u32)total;
    cut->size = coded->scan + total + SCAN_SLACK;
    return copy_quantisers(jpeg, coded);
}

Error write_cut(const Jpeg *jpeg, const Index *index, const Cut *cut, uint8_t *out) {
    const Coded *coded = &cut->coded;
    Segment *segment = (Segment *)((Coded *)memcpy(out, coded, sizeof *coded) + 1);
    size_t done = 0;
    int first = coded->first_column / coded->tile;
    for (int row = 0; row < coded->rows; row++) {
        size_t start, stop;
        row_bytes(jpeg, index, coded, row, &start, &stop);
        /* The index may lie in a mapped file, which another process can change after it was measured. */
        if (start >= stop || stop > jpeg->scan.size || stop - start > coded->scan_size - done) return MISMATCH;
        size_t least = 8 * start;
        for (int tile = 0; tile < coded->tiles; tile++) {
            Entry entry = index_entry(index, coded->first_row + row, first + tile);
            size_t byte = entry.bit >> 3;
            if (entry.bit < least || byte >= stop) return MISMATCH;
            least = entry.bit + 1;
            *segment++ = (Segment){(u32)(done + byte - start), entry.bit & 7, {entry.dc[0], entry.dc[1], entry.dc[2]}};
        }
        memcpy(out + coded->scan + done, jpeg->scan.data + start, stop - start);
        done += stop - start;
    }
    memset(out + coded->scan + done, 0, SCAN_SLACK);
    return done == coded->scan_size ? NULL : MISMATCH;
}
