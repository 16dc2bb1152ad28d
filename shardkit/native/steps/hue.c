/* A turn of the hue through Pillow's mode HSV, which holds each of the three as a byte.
 *
 * On the way there, Pillow's floats decide the hues that fall on a whole number. Only the middle channel needs a
 * division: the hue, in sixths of a turn, is an odd number plus or minus that channel's share of the range. It is a
 * minus if the channel after the lowest is the highest. On the way back no result is near a half, so integers round
 * as Pillow's floats do. */
#include "steps.h"

#define TINY 1e-9f /* It changes no divisor but 0, and then what is divided is 0 too. */
#define SIXTH (1.0f / 6)
#define SIXTH_REST ((float)(1.0 / 6 - (float)(1.0 / 6))) /* With it, a product rounds as Pillow's quotient does. */

static void turn(Levels *p, int count, uint8_t shift) {
    uint8_t *red = p->channel[0], *green = p->channel[1], *blue = p->channel[2];
    uint8_t ranges[LEVELS], belows[LEVELS], sectors[LEVELS], lows[LEVELS], middles[LEVELS];
    int8_t odds[LEVELS], signs[LEVELS];
    for (int i = 0; i < count; i++) { /* vectorised on Arm */
        uint8_t r = red[i], g = green[i], b = blue[i], upper = MAX(r, g), lower = MIN(r, g);
        uint8_t most = MAX(upper, b), least = MIN(lower, b), after = r == least ? g : b;
        int8_t odd = r == most ? -1 : 5;
        odd = r == least ? 3 : odd, odds[i] = b == least ? 1 : odd;
        after = b == least ? r : after, signs[i] = after == most ? -1 : 1;
        ranges[i] = most - least, belows[i] = most - (r ^ g ^ b ^ most ^ least), blue[i] = most;
    }
    for (int i = 0; i < count; i++) { /* vectorised on Arm */
        float range = ranges[i], h = odds[i] + (float)(signs[i] * belows[i]) / (range + TINY);
        red[i] = (uint8_t)(int)(FUSED(h, SIXTH, h * SIXTH_REST + (h < 0 ? 1.0f : 0.0f)) * 255);
        green[i] = (uint8_t)(int)(range * 255 / (blue[i] + TINY));
    }
    for (int i = 0; i < count; i++) { /* vectorised on Arm */
        uint16_t place = (uint16_t)(2 * (uint8_t)(red[i] + shift)), sector = place / 85, part = place % 85;
        uint16_t drop = (uint16_t)(green[i] * blue[i]), share = sector & 1 ? part : 85 - part;
        /* drop * share / 85 + 127.5, within 16 bits. */
        uint16_t less = (uint16_t)(drop / 85 * share + (uint16_t)(drop % 85 * share + 10837) / 85);
        sectors[i] = (uint8_t)sector;
        lows[i] = (uint8_t)(blue[i] - (uint16_t)(drop + 127) / 255);
        middles[i] = (uint8_t)(blue[i] - less / 255);
    }
    for (int i = 0; i < count; i++) { /* vectorised on Arm */
        uint8_t sector = sectors[i], top = blue[i], low = lows[i], swap = (top ^ middles[i]) & -(sector & 1);
        /* Each pair of sectors has these two and the lowest in the same order, from red, green or blue on. */
        uint8_t first = top ^ swap, second = middles[i] ^ swap, pair = sector & 6;
        uint8_t by_green = -(pair == 2), by_blue = -(pair == 4);
        red[i] = first ^ ((first ^ low) & by_green) ^ ((first ^ second) & by_blue);
        green[i] = second ^ ((second ^ first) & by_green) ^ ((second ^ low) & by_blue);
        blue[i] = low ^ ((low ^ second) & by_green) ^ ((low ^ first) & by_blue);
    }
}

#if HAVE_AVX2
#define BYTES(value) _mm256_set1_epi8((char)(value))
#define SHORTS(value) _mm256_set1_epi16((short)(value))

AVX2 INLINE __m256i choose(__m256i mask, __m256i yes, __m256i no) { return _mm256_blendv_epi8(no, yes, mask); }

/* The k-th four bytes of each half, each at the bottom or the top of a word, in the order that two packs undo. */
AVX2 INLINE __m256i spread(const uint8_t *bytes, int k, int at_top) {
    __m256i order = _mm256_add_epi32(_mm256_setr_epi32(0, 1, 2, 3, 0, 1, 2, 3), _mm256_set1_epi32(4 * k - 256));
    if (at_top) order = _mm256_slli_epi32(order, 24) | _mm256_set1_epi32(0xFFFFFF);
    return _mm256_shuffle_epi8(LOAD(bytes), order);
}

AVX2 INLINE __m256i to_bytes(const __m256i v[4]) {
    return _mm256_packus_epi16(_mm256_packs_epi32(v[0], v[1]), _mm256_packs_epi32(v[2], v[3]));
}

AVX2 INLINE __m256i over_85(__m256i x) { return _mm256_srli_epi16(_mm256_mulhi_epu16(x, SHORTS(49345)), 6); }

/* The same four loops, on whole vectors: past `count`, a block holds bytes of no meaning. The high half of 257 times
 * one more than a number is its 255th, and that of 1543 times a hue is its sector. */
AVX2 static void turn_avx2(Levels *p, int count, uint8_t shift) {
    uint8_t *red = p->channel[0], *green = p->channel[1], *blue = p->channel[2];
    uint8_t ranges[LEVELS], belows[LEVELS], odds[LEVELS], signs[LEVELS], sectors[LEVELS], lows[LEVELS], middles[LEVELS];
    for (int i = 0; i < count; i += 32) {
        __m256i r = LOAD(red + i), g = LOAD(green + i), b = LOAD(blue + i);
        __m256i most = _mm256_max_epu8(_mm256_max_epu8(r, g), b), least = _mm256_min_epu8(_mm256_min_epu8(r, g), b);
        __m256i by_red = _mm256_cmpeq_epi8(r, least), by_blue = _mm256_cmpeq_epi8(b, least);
        STORE(odds + i, choose(by_blue, BYTES(1), choose(by_red, BYTES(3), _mm256_cmpeq_epi8(r, most) | BYTES(5))));
        STORE(signs + i, _mm256_cmpeq_epi8(choose(by_blue, r, choose(by_red, g, b)), most) & BYTES(128));
        STORE(ranges + i, _mm256_sub_epi8(most, least));
        STORE(belows + i, _mm256_sub_epi8(most, r ^ g ^ b ^ most ^ least));
        STORE(blue + i, most);
    }
    for (int i = 0; i < count; i += 32) {
        __m256i hues[4], saturations[4];
        for (int k = 0; k < 4; k++) {
            __m256 range = _mm256_cvtepi32_ps(spread(ranges + i, k, 0));
            __m256 share = _mm256_cvtepi32_ps(spread(belows + i, k, 0)) / (range + TINY);
            share = _mm256_or_ps(share, _mm256_castsi256_ps(spread(signs + i, k, 1)));
            __m256 h = _mm256_fmadd_ps(_mm256_cvtepi32_ps(spread(odds + i, k, 1)), _mm256_set1_ps(0x1p-24f), share);
            __m256 rest = _mm256_blendv_ps(h * SIXTH_REST, _mm256_set1_ps(1), h);
            hues[k] = _mm256_cvttps_epi32(_mm256_fmadd_ps(h, _mm256_set1_ps(SIXTH), rest) * 255);
            saturations[k] = _mm256_cvttps_epi32(range * 255 / (_mm256_cvtepi32_ps(spread(blue + i, k, 0)) + TINY));
        }
        STORE(red + i, _mm256_add_epi8(to_bytes(hues), BYTES(shift)));
        STORE(green + i, to_bytes(saturations));
    }
    for (int i = 0; i < count; i += 32) {
        __m256i sector[2], low[2], middle[2];
        for (int k = 0; k < 2; k++) {
            __m256i hsv[3];
            for (int c = 0; c < 3; c++) hsv[c] = widen(LOAD(p->channel[c] + i), k);
            sector[k] = _mm256_mulhi_epu16(hsv[0], SHORTS(1543));
            __m256i peak = _mm256_mullo_epi16(sector[k] | SHORTS(1), SHORTS(85));
            __m256i share = _mm256_abs_epi16(_mm256_sub_epi16(_mm256_add_epi16(hsv[0], hsv[0]), peak));
            __m256i drop = _mm256_mullo_epi16(hsv[1], hsv[2]), whole = over_85(drop);
            __m256i part = _mm256_sub_epi16(drop, _mm256_mullo_epi16(whole, SHORTS(85)));
            __m256i less = _mm256_add_epi16(_mm256_mullo_epi16(whole, share),
                                            over_85(_mm256_add_epi16(_mm256_mullo_epi16(part, share), SHORTS(10922))));
            low[k] = _mm256_mulhi_epu16(_mm256_add_epi16(drop, SHORTS(128)), SHORTS(257));
            middle[k] = _mm256_mulhi_epu16(less, SHORTS(257));
        }
        STORE(sectors + i, _mm256_packus_epi16(sector[0], sector[1]));
        STORE(lows + i, _mm256_sub_epi8(LOAD(blue + i), _mm256_packus_epi16(low[0], low[1])));
        STORE(middles + i, _mm256_sub_epi8(LOAD(blue + i), _mm256_packus_epi16(middle[0], middle[1])));
    }
    for (int i = 0; i < count; i += 32) {
        __m256i sector = LOAD(sectors + i), top = LOAD(blue + i), low = LOAD(lows + i), middle = LOAD(middles + i);
        __m256i swap = (top ^ middle) & _mm256_cmpeq_epi8(sector & BYTES(1), BYTES(1)), pair = sector & BYTES(6);
        __m256i first = top ^ swap, second = middle ^ swap;
        __m256i by_green = _mm256_cmpeq_epi8(pair, BYTES(2)), by_blue = _mm256_cmpeq_epi8(pair, BYTES(4));
        STORE(red + i, first ^ ((first ^ low) & by_green) ^ ((first ^ second) & by_blue));
        STORE(green + i, second ^ ((second ^ first) & by_green) ^ ((second ^ low) & by_blue));
        STORE(blue + i, low ^ ((low ^ second) & by_green) ^ ((low ^ first) & by_blue));
    }
}
#endif

void shift_hue(Levels *p, int count, uint8_t shift) { DISPATCHED(turn, p, count, shift); }
