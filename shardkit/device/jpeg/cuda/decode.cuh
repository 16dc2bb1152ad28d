/* Huffman decoding and the inverse DCT, with one thread for each entry of the seek index.
 *
 * The scan may hold anything. So no loop's length and no address depends on it, but through a mask or a limit. */

enum { FAST_BITS = 9 };

static __device__ const u8 NATURAL_ORDER[64] = {
    0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33, 40, 48,
    41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23,
    30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63};

/* What a block keeps in shared memory. Each thread has a column of `coefficients`, which it leaves as zeros. */
struct Decoder {
    u16 fast[6][1 << FAST_BITS]; /* what `search` gives for the short codes */
    u32 steps[3][64];            /* each coefficient's quantiser, above its place in the block */
    short coefficients[64][THREADS];
};

/* The next `count` bits are the highest of `held`. `at` never passes `size`. */
struct Bits { const u8 *scan; u32 at, size; u64 held; int count; };

/* To 32 bits or more, which hold any code with its value. A marker or the end gives zeros. */
DEVICE void refill(Bits &bits) {
    if (bits.count >= 32) return;
    const u32 *words = (const u32 *)bits.scan + bits.at / 4;
    u32 four = (u32)(((u64)words[1] << 32 | words[0]) >> bits.at % 4 * 8);
    bool has_ff = (~four - 0x01010101u) & four & 0x80808080u;
    if (!has_ff && bits.at + 4 <= bits.size) {
        bits.held |= (u64)__byte_perm(four, 0, 0x0123) << (32 - bits.count);
        bits.count += 32, bits.at += 4;
        return;
    }
    for (; bits.count < 32; bits.count += 8) {
        u32 byte = bits.scan[bits.at];
        if (byte == 0xFF && bits.scan[bits.at + 1]) continue;
        bits.at = MIN(bits.at + 1 + (byte == 0xFF), bits.size);
        bits.held |= (u64)byte << (56 - bits.count);
    }
}

/* The length of the code that these bits start with, above its symbol. An invalid code gives 0, which ends a block. */
DEVICE u32 search(const Huffman &table, u32 sixteen, int shortest, int longest) {
    for (int length = shortest; length <= longest; length++) {
        int code = (int)(sixteen >> (16 - length));
        if (code < table.limits[length]) return length << 8 | table.symbols[(code + table.offsets[length]) & 255];
    }
    return 0;
}

DEVICE int next_symbol(Bits &bits, const u16 *fast, const Huffman &table, int &value) {
    refill(bits);
    u32 found = fast[bits.held >> (64 - FAST_BITS)];
    if (!found) found = search(table, (u32)(bits.held >> 48), FAST_BITS + 1, 16);
    int length = found >> 8, size = found & 15;
    u32 rest = (u32)(bits.held << length >> 32);
    value = (int)(rest >> 1 >> (31 - size));
    if (!(rest >> 31)) value -= (1 << size) - 1;
    bits.held <<= length + size, bits.count -= length + size;
    return found & 255;
}

/* Returns whether the block has coefficients in its first row alone. */
DEVICE bool read_block(Decoder &d, const Coded &jpeg, int c, Bits &bits, u32 &dc) {
    int value, ac = jpeg.ac[c];
    u32 places = 0;
    next_symbol(bits, d.fast[jpeg.dc[c]], jpeg.tables[jpeg.dc[c]], value);
    dc += value;
    d.coefficients[0][threadIdx.x] = (short)(dc * (d.steps[c][0] >> 8));
    for (int k = 1; k < 64; k++) {
        int symbol = next_symbol(bits, d.fast[ac], jpeg.tables[ac], value);
        if (!(symbol & 15) && symbol != 0xF0) break;
        k += symbol >> 4;
        u32 step = d.steps[c][MIN(k, 63)];
        d.coefficients[step & 63][threadIdx.x] = (short)(value * (step >> 8));
        places |= value ? step : 0;
    }
    return (places & 63) < 8;
}

/* The accurate integer transform of Loeffler, Ligtenberg and Moschytz, with libjpeg's 13-bit constants.
 * No photo overflows it, but a file that was damaged before it was indexed may. So it is unsigned, and has 16 bits
 * wherever libjpeg-turbo's x86 code does. */
DEVICE void idct8(u32 *v, int step, int shift) {
    u32 half = 1 << (shift - 1), turned = (v[2 * step] + v[6 * step]) * 4433;
    u32 p = turned + v[2 * step] * 6270, q = turned - v[6 * step] * 15137;
    u32 sum = (short)(v[0] + v[4 * step]) * 8192 + half, difference = (short)(v[0] - v[4 * step]) * 8192 + half;
    u32 even[4] = {sum + p, difference + q, difference - q, sum - p};

    u32 a = v[step], b = v[3 * step], c = v[5 * step], d = v[7 * step];
    u32 ac = (short)(a + c), bd = (short)(b + d), all = (ac + bd) * 9633, ad = (a + d) * 7373, bc = (b + c) * 20995;
    ac = all - ac * 3196, bd = all - bd * 16069;
    u32 odd[4] = {a * 12299 - ad + ac, b * 25172 - bc + bd, c * 16819 - bc + ac, d * 2446 - ad + bd};
#pragma unroll
    for (int i = 0; i < 4; i++) {
        v[i * step] = (int)(even[i] + odd[i]) >> shift;
        v[(7 - i) * step] = (int)(even[i] - odd[i]) >> shift;
    }
}

/* `pitch` is the blocks in a row of the plane. Unrolled, all 64 values stay in registers. */
DEVICE void write_block(Decoder &d, bool is_one_row, u64 *out, int pitch) {
    u32 v[64];
#pragma unroll
    for (int i = 0; i < 64; i++) v[i] = d.coefficients[i][threadIdx.x], d.coefficients[i][threadIdx.x] = 0;
#pragma unroll
    for (int x = 0; x < 8; x++) idct8(v + x, 8, 11);
#pragma unroll
    for (int i = 0; i < 64; i++) v[i] = is_one_row ? (short)v[i] : clamp((int)v[i], -32768, 32767);
#pragma unroll
    for (int y = 0; y < 8; y++) {
        u64 eight = 0;
        idct8(v + 8 * y, 1, 18);
#pragma unroll
        for (int x = 0; x < 8; x++) eight |= (u64)clamp((int)v[8 * y + x] + 128, 0, 255) << 8 * x;
        out[y * pitch] = eight;
    }
}

DEVICE void decode_segment(Decoder &d, const Coded &jpeg, u32 *scratch, int number) {
    Segment segment = ((const Segment *)(&jpeg + 1))[number];
    Bits bits = {(const u8 *)&jpeg + jpeg.scan, segment.byte, jpeg.scan_size, 0, 0};
    refill(bits);
    bits.held <<= segment.bit, bits.count -= segment.bit;
    u32 luma = segment.dc[0], blue = segment.dc[1], red = segment.dc[2];

    int row = number / jpeg.tiles, first = number % jpeg.tiles * jpeg.tile, stop = MIN(first + jpeg.tile, jpeg.columns);
    int before = (jpeg.first_row + row) * jpeg.all_columns + jpeg.first_column, lumas = jpeg.across * jpeg.down;
    for (int column = first; column < stop; column++) {
        if (column > first && jpeg.restart && (before + column) % jpeg.restart == 0) {
            bits.at = MIN(bits.at + 2, bits.size); /* `refill` has stopped at the marker. */
            bits.held = bits.count = luma = blue = red = 0;
        }
        for (int block = 0; block < lumas + jpeg.components - 1; block++) {
            int c = MAX(block - lumas + 1, 0);
            u32 dc = c == 0 ? luma : c == 1 ? blue : red; /* An array would not stay in registers. */
            bool is_one_row = read_block(d, jpeg, c, bits, dc);
            luma = c == 0 ? dc : luma, blue = c == 1 ? dc : blue, red = c == 2 ? dc : red;
            int y = c ? row : row * jpeg.down + block / jpeg.across;
            int x = c ? column : column * jpeg.across + block % jpeg.across;
            int pitch = c ? jpeg.columns : jpeg.columns * jpeg.across;
            write_block(d, is_one_row, (u64 *)(scratch + jpeg.planes[c]) + 8 * y * pitch + x, pitch);
        }
    }
}

DEVICE void decode_segments(const Task &task) {
    __shared__ Decoder d;
    const Coded &jpeg = *task.at<Coded>(task.at<Photo>(0)->source);
    EACH(i, jpeg.table_count << FAST_BITS) {
        int table = i >> FAST_BITS, code = i % (1 << FAST_BITS);
        d.fast[table][code] = (u16)search(jpeg.tables[table], code << (16 - FAST_BITS), 1, FAST_BITS);
    }
    EACH(i, 3 * 64) d.steps[i / 64][i % 64] = jpeg.quantisers[i / 64][i % 64] << 8 | NATURAL_ORDER[i % 64];
    for (int i = 0; i < 64; i++) d.coefficients[i][threadIdx.x] = 0;
    __syncthreads();
    int first = task.part * THREADS, stop = MIN(first + THREADS, jpeg.rows * jpeg.tiles);
    BETWEEN(number, first, stop) decode_segment(d, jpeg, task.scratch, number);
}
