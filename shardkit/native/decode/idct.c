/* The accurate integer inverse DCT. Its sums are exact until each pass rounds them, so any order of them gives
 * libjpeg-turbo's bytes. */
#include "decode.h"

#if HAVE_AVX2
#define UNROLLED _Pragma("GCC unroll 16")

/* The zigzag place of each input. A line pairs two rows, as a multiply-add wants them: 0 with 4, 2 with 6, 1 with 3
 * and 5 with 7. The columns are in that order too, which leaves them paired for the second pass. */
static const uint8_t ORDER[64] = {
    0, 10, 14, 39, 5, 23, 27, 52, 1, 19, 6, 32, 15, 45, 28, 54,
    3, 21, 25, 50, 12, 37, 41, 59, 8, 34, 17, 47, 30, 56, 43, 61,
    2, 9, 16, 31, 7, 18, 29, 44, 4, 11, 13, 24, 26, 40, 42, 53,
    20, 35, 46, 57, 33, 48, 55, 62, 22, 36, 38, 49, 51, 58, 60, 63,
};

void order_steps(const uint8_t *zigzag, int16_t *steps) {
    for (int i = 0; i < 64; i++) steps[i] = zigzag[ORDER[i]];
}

/* One line of ORDER. The compiler folds the inner loop to a constant shuffle, and drops those that take nothing. */
AVX2 INLINE __m256i gather_line(const Slot *block, int line) {
    __m256i found = _mm256_setzero_si256();
    UNROLLED for (int part = 0; part < 8; part++) {
        __v16hi shuffle = {0};
        int wanted = 0;
        UNROLLED for (int i = 0; i < 16; i++) {
            int place = ORDER[16 * line + i];
            shuffle[i] = (short)(place / 8 == part ? 0x0100 + 0x0202 * (place % 8) : -1);
            wanted |= place / 8 == part;
        }
        __m256i slots = _mm256_broadcastsi128_si256(_mm_load_si128((const __m128i *)block + part));
        if (wanted) found = _mm256_or_si256(found, _mm256_shuffle_epi8(slots, (__m256i)shuffle));
    }
    return _mm256_srai_epi16(_mm256_slli_epi16(found, 16 - VALUE_BITS), 16 - VALUE_BITS);
}

/* Eight transforms side by side. Each of `out` packs two neighbouring outputs. */
AVX2 INLINE void pass(const __m256i *in, int bias, int shift, __m256i *out) {
    static const int16_t ODD[4][4] = {
        {11363, 9633, 6437, 2260}, {9633, -2259, -11362, -6436},
        {6437, -11362, 2261, 9633}, {2260, -6436, 9633, -11363},
    };
    __m256i rounding = _mm256_set1_epi32(bias + (1 << (shift - 1))), results[8];
    __m256i sum = _mm256_add_epi32(weigh(in[0], 8192, 8192), rounding), outer = weigh(in[1], 10703, 4433);
    __m256i difference = _mm256_add_epi32(weigh(in[0], 8192, -8192), rounding), inner = weigh(in[1], 4433, -10704);
    __m256i even[4] = {_mm256_add_epi32(sum, outer), _mm256_add_epi32(difference, inner),
                       _mm256_sub_epi32(difference, inner), _mm256_sub_epi32(sum, outer)};
    UNROLLED for (int i = 0; i < 4; i++) {
        __m256i odd = _mm256_add_epi32(weigh(in[2], ODD[i][0], ODD[i][1]), weigh(in[3], ODD[i][2], ODD[i][3]));
        results[i] = _mm256_srai_epi32(_mm256_add_epi32(even[i], odd), shift);
        results[7 - i] = _mm256_srai_epi32(_mm256_sub_epi32(even[i], odd), shift);
    }
    UNROLLED for (int i = 0; i < 4; i++) out[i] = _mm256_packs_epi32(results[2 * i], results[2 * i + 1]);
}

AVX2 INLINE void transpose(const __m256i *rows, __m256i *out) {
    __m256 a = (__m256)rows[0], b = (__m256)rows[1], c = (__m256)rows[2], d = (__m256)rows[3];
    __m256 upper[2] = {_mm256_shuffle_ps(a, b, 0x88), _mm256_shuffle_ps(a, b, 0xDD)};
    __m256 lower[2] = {_mm256_shuffle_ps(c, d, 0x88), _mm256_shuffle_ps(c, d, 0xDD)};
    UNROLLED for (int i = 0; i < 2; i++) {
        out[i] = (__m256i)_mm256_permute2f128_ps(upper[i], lower[i], 0x20);
        out[2 + i] = (__m256i)_mm256_permute2f128_ps(upper[i], lower[i], 0x31);
    }
}

AVX2 INLINE void store_columns(const __m256i *columns, uint8_t *out, size_t pitch) {
    __m256i turn = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
    __m256i left = _mm256_shuffle_epi8(_mm256_packus_epi16(columns[0], columns[1]), turn);
    __m256i right = _mm256_shuffle_epi8(_mm256_packus_epi16(columns[2], columns[3]), turn);
    __m256i rows[2] = {_mm256_unpacklo_epi32(left, right), _mm256_unpackhi_epi32(left, right)};
    UNROLLED for (int i = 0; i < 4; i++, out += 2 * pitch) {
        __m128i two = i < 2 ? _mm256_castsi256_si128(rows[i % 2]) : _mm256_extracti128_si256(rows[i % 2], 1);
        _mm_storel_epi64((__m128i *)out, two);
        _mm_storeh_pi((__m64 *)(out + pitch), (__m128)two);
    }
}

AVX2 int inverse_dct(const Slot *block, int dc, const int16_t *steps, uint8_t *out, size_t pitch) {
    const __m256i *slots = (const __m256i *)block;
    __m256i in[4], done[4], any = _mm256_and_si256(slots[0], _mm256_setr_epi64x(-1 ^ 0xFFFF, -1, -1, -1));
    UNROLLED for (int i = 1; i < 4; i++) any = _mm256_or_si256(any, slots[i]);
    if (_mm256_testz_si256(any, _mm256_set1_epi16(VALUE_MASK))) { /* The block is flat. */
        int64_t value = (int64_t)(dc + slot_value(block[0])) * steps[0], level = 128 + ((value + 4) >> 3);
        UNROLLED for (size_t row = 0; row < 8; row++) memset(out + row * pitch, (int)MIN(MAX(level, 0), 255), 8);
        return value > -4096 && value < 4096;
    }
    UNROLLED for (int i = 0; i < 4; i++) {
        in[i] = gather_line(block, i);
        if (!i) in[i] = _mm256_add_epi16(in[i], _mm256_setr_epi32((uint16_t)dc, 0, 0, 0, 0, 0, 0, 0));
        in[i] = _mm256_mullo_epi16(in[i], _mm256_loadu_si256((const __m256i *)steps + i));
    }
    pass(in, 0, 11, done);
    /* Real pixels give about 4,096 at most here. Under 16,384 no sum of two overflows, in either pass. */
    __m256i largest = _mm256_setzero_si256();
    UNROLLED for (int i = 0; i < 4; i++) largest = _mm256_or_si256(largest, _mm256_abs_epi16(done[i]));
    transpose(done, in);
    pass(in, 128 << 18, 18, done);
    store_columns(done, out, pitch);
    return _mm256_testz_si256(largest, _mm256_set1_epi16(-16384));
}
#endif
