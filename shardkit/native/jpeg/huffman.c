/* Builds Huffman tables, and walks a JPEG's entropy-coded data without decoding more than its DC values. */
#include "jpeg.h"

static unsigned symbol_entry(const Table *table, int length, int place) {
    if (place >= table->own) return 0;
    int symbol = table->symbols[place];
    if (table->is_dc) return symbol < DC_CATEGORIES ? (unsigned)(symbol << 8 | (length + symbol)) : 0;
    int run = symbol >> 4, size = symbol & 15;
    if (size > 10) return 0;
    return (unsigned)((size || run == 15 ? run + 1 : END_OF_BLOCK) << 8 | (length + size));
}

/* An optimised table lacks the categories that its image never used, and a splice may need any. They are
 * added after the last code, which leaves every existing code as it is. */
static int complete_dc_table(Table *table) {
    int present[DC_CATEGORIES] = {0}, missing = DC_CATEGORIES, longest = 0;
    for (int i = 0; i < table->total; i++) {
        int symbol = table->symbols[i];
        if (symbol > 15) return 0;
        if (symbol < DC_CATEGORIES && !present[symbol]++) missing--;
    }
    if (!missing) return 1;
    for (int length = 1; length <= 16; length++)
        if (table->counts[length]) longest = length;
    int32_t unused = 1;
    for (int length = 1; length <= 16; length++) {
        unused = 2 * unused - table->counts[length];
        if (length < longest || unused <= missing) continue; /* The code of all ones must stay unused. */
        if (table->total + missing > 255) return 0;
        table->counts[length] = (uint8_t)(table->counts[length] + missing);
        for (int category = 0; category < DC_CATEGORIES; category++)
            if (!present[category]) table->symbols[table->total++] = (uint8_t)category;
        return 1;
    }
    return 0;
}

int prepare_table(Table *table) {
    if (table->used) return 1;
    if (!table->total || (table->is_dc && !complete_dc_table(table))) return 0;
    table->used = 1;
    memset(table->fast, 0, sizeof table->fast);
    int32_t code = 0, next = 0;
    for (int length = 1; length <= 16; length++, code <<= 1) {
        table->first_code[length] = code;
        table->first_symbol[length] = next;
        if (code + table->counts[length] >= (int32_t)1 << length) return 0;
        for (int i = 0; i < table->counts[length]; i++, code++) {
            int symbol = table->symbols[next++];
            if (table->is_dc && symbol < DC_CATEGORIES) {
                table->category_code[symbol] = (uint16_t)code;
                table->category_length[symbol] = (uint8_t)length;
            }
            if (length > FAST_BITS) continue;
            uint16_t entry = (uint16_t)symbol_entry(table, length, next - 1);
            uint16_t *slots = table->fast + (code << (FAST_BITS - length));
            for (int slot = 0; slot < 1 << (FAST_BITS - length); slot++) slots[slot] = entry;
        }
    }
    return 1;
}

size_t copy_until_ff(const uint8_t *from, size_t size, uint8_t *out) {
    size_t done = 0;
#if HAVE_AVX2 /* This needs only SSE2, which every x86-64 has. One byte in 256 is 0xFF: too often to call memchr. */
    const __m128i ff = _mm_set1_epi8(-1);
    for (; size - done >= 32; done += 32) {
        __m128i low = _mm_loadu_si128((const __m128i *)(from + done));
        __m128i high = _mm_loadu_si128((const __m128i *)(from + done + 16));
        _mm_storeu_si128((__m128i *)(out + done), low);
        _mm_storeu_si128((__m128i *)(out + done + 16), high);
        unsigned found = (unsigned)_mm_movemask_epi8(_mm_cmpeq_epi8(low, ff)) |
                         (unsigned)_mm_movemask_epi8(_mm_cmpeq_epi8(high, ff)) << 16;
        if (found) return done + (size_t)__builtin_ctz(found);
    }
#endif
    const uint8_t *found = memchr(from + done, 0xFF, size - done);
    if (found) size = (size_t)(found - from);
    memcpy(out + done, from + done, size - done);
    return size;
}

size_t unstuff(Span scan, size_t *at, size_t stop, uint8_t *out) {
    size_t from = *at, written = 0;
    stop = MIN(stop, scan.size);
    while (from < stop) {
        size_t plain = copy_until_ff(scan.data + from, stop - from, out + written);
        written += plain;
        from += plain;
        if (from == stop || from + 1 == scan.size || scan.data[from + 1]) break;
        out[written++] = 0xFF;
        from += 2;
    }
    *at = from;
    return written;
}

int is_marker(Span scan, size_t at, int first, int last) {
    return at + 2 <= scan.size && scan.data[at] == 0xFF && scan.data[at + 1] >= first && scan.data[at + 1] <= last;
}

static unsigned long_code_entry(const Table *table, uint64_t bits) {
    for (int length = FAST_BITS + 1; length <= 16; length++) {
        int32_t place = (int32_t)(bits >> (64 - length)) - table->first_code[length];
        if (place >= 0 && place < table->counts[length])
            return symbol_entry(table, length, table->first_symbol[length] + place);
    }
    return 0;
}

static inline unsigned next_entry(const Table *table, uint64_t bits) {
    unsigned entry = table->fast[bits >> (64 - FAST_BITS)];
    return entry ? entry : long_code_entry(table, bits);
}

int read_dc(const Table *table, Cursor *cursor, int component) {
    if (cursor->at >= cursor->end) return 0;
    uint64_t bits = peek(cursor->data, cursor->at);
    unsigned entry = next_entry(table, bits), taken = entry & 255, category = entry >> 8;
    if (!entry) return 0;
    int mask = (1 << category) - 1, value = (int)(bits >> (64 - taken)) & mask;
    cursor->dc[component] += value > mask >> 1 ? value : value - mask;
    cursor->at += taken;
    return cursor->dc[component] >= -2047 && cursor->dc[component] <= 2047;
}

int skip_ac(const Table *table, Cursor *cursor) {
    size_t at = cursor->at;
    unsigned coefficient = 1;
    while (coefficient < 64) { /* Two codes and their values always fit in one peek. */
        uint64_t bits = peek(cursor->data, at);
        unsigned entry = next_entry(table, bits);
        if (!entry) return 0;
        at += entry & 255;
        if ((coefficient += entry >> 8) >= 64) break;
        if (!(entry = next_entry(table, bits << (entry & 63)))) return 0;
        at += entry & 255;
        coefficient += entry >> 8;
    }
    cursor->at = at;
    return at <= cursor->end && (coefficient == 64 || coefficient >= END_OF_BLOCK);
}

int skip_blocks(const Jpeg *jpeg, Cursor *cursor, int component, int count) {
    while (count--)
        if (!read_dc(jpeg->dc[component], cursor, component) || !skip_ac(jpeg->ac[component], cursor)) return 0;
    return 1;
}

int skip_mcus(const Jpeg *jpeg, Cursor *cursor, int count) {
    for (; count > 0; count--)
        for (int c = 0; c < jpeg->components; c++)
            if (!skip_blocks(jpeg, cursor, c, jpeg->blocks[c])) return 0;
    return 1;
}
