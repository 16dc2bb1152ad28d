/* Huffman decoding of several streams in turn. Each code waits for the one before it in its own stream only, so the
 * processor overlaps the streams, and the one branch is for the rare long code. */
#include "decode.h"

#if HAVE_AVX2
#define BMI2 __attribute__((target("bmi2")))

/* The `place`-th code of a length. */
static Code describe(const Table *table, int length, int place) {
    int number = table->first_symbol[length] + place, symbol = table->symbols[number];
    int size = symbol & 15, zeros = symbol >> 4, code = table->first_code[length] + place;
    if (number >= table->own || size > 10 + table->is_dc) return (Code){0, 0, 0};
    if (!table->is_dc && !size && zeros != 15) zeros = 63;
    return (Code){(uint8_t)(length + size), (uint8_t)zeros, (uint16_t)((1u - (unsigned)code) << size)};
}

/* Returns the slot that names the table. Components that share a table share its memory, to spare the cache. */
static Slot add_table(Codes *codes, const Table *table) {
    int id = 1;
    for (; codes->tables[id]; id++)
        if (codes->tables[id] == table) return (Slot)(id << VALUE_BITS);
    codes->tables[id] = table;
    Code *next = codes->fast[id];
    for (int length = 1; length <= FAST_BITS; length++)
        for (int place = 0; place < table->counts[length]; place++) {
            Code code = describe(table, length, place);
            for (int i = 0; i < 1 << (FAST_BITS - length); i++) memcpy(next++, &code, sizeof code);
        }
    memset(next, 0, (size_t)(codes->fast[id] + (1 << FAST_BITS) - next) * sizeof *next);
    return (Slot)(id << VALUE_BITS);
}

void prepare_codes(const Jpeg *jpeg, Codes *codes) {
    memset(codes->tables, 0, sizeof codes->tables);
    memset(codes->fast[STOP], 0, sizeof codes->fast[STOP]);
    for (int c = 0; c < jpeg->components; c++) {
        Slot dc = add_table(codes, jpeg->dc[c]), ac = add_table(codes, jpeg->ac[c]);
        for (int i = 0; i < 64; i++) codes->blank[c][i] = i ? ac : dc;
    }
    /* A value's place is its bits with a 1 before them. The lower half of each size is negative. */
    codes->values[1] = 0;
    for (int half = 1; half < 1 << (VALUE_BITS - 1); half *= 2)
        for (int i = 0; i < half; i++) {
            codes->values[2 * half + i] = (Slot)((i + 1 - 2 * half) & VALUE_MASK);
            codes->values[3 * half + i] = (Slot)(half + i);
        }
}

INLINE Code long_code(const Table *table, uint64_t bits) {
    for (int length = FAST_BITS + 1; table && length <= 16; length++) {
        int32_t place = (int32_t)(bits >> (64 - length)) - table->first_code[length];
        if (place >= 0 && place < table->counts[length]) return describe(table, length, place);
    }
    return (Code){0, 0, 0};
}

/* Decodes one code, or returns 0. */
INLINE int step(const Codes *codes, const uint8_t *data, Lane *lane) {
    _Static_assert(sizeof codes->fast[0] == 1 << VALUE_BITS, "a blank slot is its table's offset");
    uint64_t bits = peek(data, lane->at);
    const Code *code = (const Code *)((const char *)codes->fast + *lane->slot) + (bits >> (64 - FAST_BITS));
    size_t taken = code->bits, zeros = code->zeros, offset = code->offset;
    if (__builtin_expect(!taken, 0)) {
        Code found = long_code(codes->tables[*lane->slot >> VALUE_BITS], bits);
        if (!(taken = found.bits)) return 0;
        zeros = found.zeros;
        offset = found.offset;
    }
    /* Blocks are aligned. The end of a block is a zero in its last slot, and no run of zeros can leave it. */
    uintptr_t here = (uintptr_t)lane->slot;
    Slot *slot = (Slot *)MIN(here + zeros * sizeof(Slot), here | 63 * sizeof(Slot));
    *slot = codes->values[(uint16_t)((bits >> (-taken & 63)) + offset)];
    lane->slot = slot + 1;
    lane->at += taken;
    return 1;
}

/* With a constant `count`, the lanes stay in registers. */
INLINE int interleave(const Codes *codes, const uint8_t *data, Lane *lanes, int count) {
    Lane a = lanes[0], b = lanes[1], c = lanes[2], d = lanes[3];
    int stopped = -1;
    while (stopped < 0) {
        if (!step(codes, data, &a)) stopped = 0;
        else if (count > 1 && !step(codes, data, &b)) stopped = 1;
        else if (count > 2 && !step(codes, data, &c)) stopped = 2;
        else if (count > 3 && !step(codes, data, &d)) stopped = 3;
    }
    memcpy(lanes, (Lane[LANES]){a, b, c, d}, LANES * sizeof *lanes);
    return stopped;
}

BMI2 int decode_lanes(const Codes *codes, const uint8_t *data, Lane *lanes, int count) {
    switch (count) {
    case 1: return interleave(codes, data, lanes, 1);
    case 2: return interleave(codes, data, lanes, 2);
    case 3: return interleave(codes, data, lanes, 3);
    default: return interleave(codes, data, lanes, 4);
    }
}
#endif
