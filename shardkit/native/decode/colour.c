/* Chroma upsampling and the conversion to RGB, rounded as libjpeg-turbo's defaults round them. */
#include "decode.h"

#if HAVE_AVX2
INLINE const uint8_t *sample(const Plane *plane, int y, int x) {
    return plane->data + (size_t)(y - plane->top) * plane->pitch + (x - plane->left);
}

AVX2 INLINE __m256i widen(const uint8_t *at) { return _mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i *)at)); }
AVX2 INLINE __m256i load(const uint16_t *at) { return _mm256_loadu_si256((const __m256i *)at); }
AVX2 INLINE __m256i thrice(__m256i x) { return _mm256_mullo_epi16(x, _mm256_set1_epi16(3)); }

/* A chroma value for each pixel of the region's row `y`: 3/4 of the nearest sample and 1/4 of the next, along each
 * halved axis. The samples at the image's edges repeat. */
AVX2 INLINE const uint8_t *upsample(const Jpeg *jpeg, const Plane *plane, Rect region, int y, uint16_t *sums,
                                    uint8_t *__restrict out) {
    int across = jpeg->mcu_width > 8, down = jpeg->mcu_height > 8;
    int first = region.left >> across, count = ((region.right - 1) >> across) + 1 - first;
    const uint8_t *near = sample(plane, y >> down, first), *far = near;
    if (!across && !down) return near;
    if (down) far = sample(plane, MIN(MAX(y / 2 + (y & 1 ? 1 : -1), 0), (jpeg->height - 1) / 2), first);
    if (!across) {
        for (ptrdiff_t i = 0; i < count; i++) out[i] = (uint8_t)((3 * near[i] + far[i] + 1 + (y & 1)) >> 2);
    } else if (jpeg->width <= 4) { /* libjpeg-turbo blends nothing in so narrow an image. */
        for (int i = 0; i < 2 * count; i++) out[i] = near[i / 2];
    } else {
        /* A sample beyond the plane would go only into a pixel outside the region. */
        int before = first > plane->left ? -1 : 0;
        int after = first + count < MIN((jpeg->width + 1) / 2, plane->left + (int)plane->pitch) ? count : count - 1;
        sums[0] = (uint16_t)(3 * near[before] + far[before]);
        for (int i = 0; i < count; i += 16)
            _mm256_storeu_si256((__m256i *)(sums + i + 1), _mm256_add_epi16(thrice(widen(near + i)), widen(far + i)));
        sums[count + 1] = (uint16_t)(3 * near[after] + far[after]);
        __m256i even_bias = _mm256_set1_epi16(down ? 8 : 4), odd_bias = _mm256_set1_epi16(down ? 7 : 8);
        for (int i = 0; i < count; i += 16) {
            __m256i own = thrice(load(sums + i + 1));
            __m256i even = _mm256_srli_epi16(_mm256_add_epi16(_mm256_add_epi16(own, even_bias), load(sums + i)), 4);
            __m256i odd = _mm256_srli_epi16(_mm256_add_epi16(_mm256_add_epi16(own, odd_bias), load(sums + i + 2)), 4);
            _mm256_storeu_si256((__m256i *)(out + 2 * i), _mm256_or_si256(even, _mm256_slli_epi16(odd, 8)));
        }
    }
    return out + (region.left & across);
}

AVX2 INLINE __m256i pick(__m256i bytes, __m128i places) {
    return _mm256_shuffle_epi8(bytes, _mm256_broadcastsi128_si256(places));
}

AVX2 INLINE __m256i green_part(__m256i pairs) {
    return _mm256_srai_epi32(_mm256_add_epi32(weigh(pairs, -22554, 18734), _mm256_set1_epi32(32768)), 16);
}

/* The factors are 1.402, -0.34414, -0.71414 and 1.772, less whole numbers so that they fit in 16 bits. */
AVX2 INLINE void convert_16(const uint8_t *luma, const uint8_t *blue, const uint8_t *red, uint8_t *out) {
    __m256i y = widen(luma), middle = _mm256_set1_epi16(128);
    __m256i cb = _mm256_sub_epi16(widen(blue), middle), cr = _mm256_sub_epi16(widen(red), middle);
    __m256i r = _mm256_add_epi16(cr, _mm256_mulhrs_epi16(cr, _mm256_set1_epi16(13173)));
    __m256i low = _mm256_unpacklo_epi16(cb, cr), high = _mm256_unpackhi_epi16(cb, cr);
    __m256i g = _mm256_packs_epi32(green_part(low), green_part(high));
    __m256i b = _mm256_add_epi16(_mm256_add_epi16(cb, cb), _mm256_mulhrs_epi16(cb, _mm256_set1_epi16(-7471)));
    __m256i rg = _mm256_packus_epi16(_mm256_add_epi16(y, r), _mm256_add_epi16(y, _mm256_sub_epi16(g, cr)));
    b = _mm256_packus_epi16(_mm256_add_epi16(y, b), middle);
    __m256i head = _mm256_or_si256(pick(rg, _mm_setr_epi8(0, 8, -1, 1, 9, -1, 2, 10, -1, 3, 11, -1, 4, 12, -1, 5)),
                                   pick(b, _mm_setr_epi8(-1, -1, 0, -1, -1, 1, -1, -1, 2, -1, -1, 3, -1, -1, 4, -1)));
    __m256i tail = _mm256_or_si256(pick(rg, _mm_setr_epi8(13, -1, 6, 14, -1, 7, 15, -1, 0, 0, 0, 0, 0, 0, 0, 0)),
                                   pick(b, _mm_setr_epi8(-1, 5, -1, -1, 6, -1, -1, 7, 0, 0, 0, 0, 0, 0, 0, 0)));
    _mm_storeu_si128((__m128i *)out, _mm256_castsi256_si128(head));
    _mm_storel_epi64((__m128i *)(out + 16), _mm256_castsi256_si128(tail));
    _mm_storeu_si128((__m128i *)(out + 24), _mm256_extracti128_si256(head, 1));
    _mm_storel_epi64((__m128i *)(out + 40), _mm256_extracti128_si256(tail, 1));
}

AVX2 void write_rgb(const Jpeg *jpeg, const Plane *planes, Rect region, void *work, uint8_t *out) {
    size_t width = (size_t)(region.right - region.left), room = COLOUR_WORK(width) / 4;
    uint8_t *rows = (uint8_t *)work + 2 * room, last[48];
    const uint8_t *chroma[2] = {memset(rows, 128, room), rows}; /* Grey keeps these. */
    for (int y = region.top; y < region.bottom; y++, out += 3 * width) {
        for (int c = 1; c < jpeg->components; c++)
            chroma[c - 1] = upsample(jpeg, planes + c, region, y, work, rows + (size_t)(c - 1) * room);
        const uint8_t *luma = sample(planes, y, region.left), *blue = chroma[0], *red = chroma[1];
        size_t x = 0;
        for (; x + 16 <= width; x += 16) convert_16(luma + x, blue + x, red + x, out + 3 * x);
        convert_16(luma + x, blue + x, red + x, last);
        memcpy(out + 3 * x, last, 3 * (width - x));
    }
}
#endif
