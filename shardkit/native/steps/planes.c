/* Moves pixels between interleaved bytes and the forms that the steps compute in: planes of floats, and words.
 * Arm loads and stores triples of bytes in one instruction. x86 needs shuffles, which compilers choose badly. */
#include "steps.h"

INLINE void split_from(const uint8_t *__restrict pixels, int first, int count, Planes *__restrict planes) {
    for (ptrdiff_t i = first; i < count; i++) { /* vectorised */
        planes->channel[0][i] = pixels[3 * i];
        planes->channel[1][i] = pixels[3 * i + 1];
        planes->channel[2][i] = pixels[3 * i + 2];
    }
}

INLINE void split_rgb(const uint8_t *pixels, int count, Planes *planes) { split_from(pixels, 0, count, planes); }

INLINE void join_rgb(const float *red, const float *green, const float *blue, int count, uint8_t *__restrict out) {
    for (ptrdiff_t i = 0; i < count; i++) { /* vectorised */
        out[3 * i] = (uint8_t)(int)red[i];
        out[3 * i + 1] = (uint8_t)(int)green[i];
        out[3 * i + 2] = (uint8_t)(int)blue[i];
    }
}

INLINE void narrow(const float *values, int count, uint8_t *__restrict out) {
    for (int i = 0; i < count; i++) out[i] = (uint8_t)(int)values[i]; /* vectorised */
}

INLINE void rgb_to_words(const uint8_t *pixels, int count, uint32_t high, uint32_t *__restrict words) {
    for (ptrdiff_t i = 0; i < count; i++) /* vectorised */
        words[i] = pixels[3 * i] | (uint32_t)pixels[3 * i + 1] << 8 | (uint32_t)pixels[3 * i + 2] << 16 | high;
}

INLINE void words_to_rgb(const uint32_t *words, int count, uint8_t *__restrict out) {
    for (ptrdiff_t i = 0; i < count; i++) { /* vectorised */
        out[3 * i] = (uint8_t)words[i];
        out[3 * i + 1] = (uint8_t)(words[i] >> 8);
        out[3 * i + 2] = (uint8_t)(words[i] >> 16);
    }
}

#if HAVE_AVX2
/* Eight pixels as words, from exactly their 24 bytes. */
AVX2 INLINE __m256i load_eight(const uint8_t *pixels) {
    __m256i halves = _mm256_loadu2_m128i((const __m128i *)(pixels + 8), (const __m128i *)pixels);
    return _mm256_shuffle_epi8(halves, _mm256_setr_epi8(0, 1, 2, -1, 3, 4, 5, -1, 6, 7, 8, -1, 9, 10, 11, -1, 4, 5, 6,
                                                        -1, 7, 8, 9, -1, 10, 11, 12, -1, 13, 14, 15, -1));
}

AVX2 INLINE void store_eight(__m256i words, uint8_t *out) {
    __m128i order = _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1);
    __m256i bytes = _mm256_shuffle_epi8(words, _mm256_broadcastsi128_si256(order));
    bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 1, 2, 4, 5, 6, 3, 7));
    _mm_storeu_si128((__m128i *)out, _mm256_castsi256_si128(bytes));
    _mm_storel_epi64((__m128i *)(out + 16), _mm256_extracti128_si256(bytes, 1));
}

AVX2 INLINE __m256i load_whole(const float *values) { return _mm256_cvttps_epi32(_mm256_loadu_ps(values)); }

AVX2 static void split_rgb_avx2(const uint8_t *pixels, int count, Planes *planes) {
    int i = 0;
    for (; i + 8 <= count; i += 8) {
        __m256i words = load_eight(pixels + 3 * i), low = _mm256_set1_epi32(255);
        __m256i green = _mm256_and_si256(_mm256_srli_epi32(words, 8), low);
        _mm256_storeu_ps(planes->channel[0] + i, _mm256_cvtepi32_ps(_mm256_and_si256(words, low)));
        _mm256_storeu_ps(planes->channel[1] + i, _mm256_cvtepi32_ps(green));
        _mm256_storeu_ps(planes->channel[2] + i, _mm256_cvtepi32_ps(_mm256_srli_epi32(words, 16)));
    }
    split_from(pixels, i, count, planes);
}

AVX2 static void join_rgb_avx2(const float *red, const float *green, const float *blue, int count, uint8_t *out) {
    int i = 0;
    for (; i + 8 <= count; i += 8) {
        __m256i upper = _mm256_or_si256(_mm256_slli_epi32(load_whole(green + i), 8),
                                        _mm256_slli_epi32(load_whole(blue + i), 16));
        store_eight(_mm256_or_si256(load_whole(red + i), upper), out + 3 * i);
    }
    join_rgb(red + i, green + i, blue + i, count - i, out + 3 * i);
}

AVX2 static void narrow_avx2(const float *values, int count, uint8_t *out) {
    int i = 0;
    for (; i + 32 <= count; i += 32) {
        __m256i first = _mm256_packs_epi32(load_whole(values + i), load_whole(values + i + 8));
        __m256i second = _mm256_packs_epi32(load_whole(values + i + 16), load_whole(values + i + 24));
        __m256i bytes = _mm256_packus_epi16(first, second);
        bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
        _mm256_storeu_si256((__m256i *)(out + i), bytes);
    }
    narrow(values + i, count - i, out + i);
}

AVX2 static void rgb_to_words_avx2(const uint8_t *pixels, int count, uint32_t high, uint32_t *words) {
    int i = 0;
    for (; i + 8 <= count; i += 8)
        _mm256_storeu_si256((__m256i *)(words + i),
                            _mm256_or_si256(load_eight(pixels + 3 * i), _mm256_set1_epi32((int)high)));
    rgb_to_words(pixels + 3 * i, count - i, high, words + i);
}

AVX2 static void words_to_rgb_avx2(const uint32_t *words, int count, uint8_t *out) {
    int i = 0;
    for (; i + 8 <= count; i += 8) store_eight(_mm256_loadu_si256((const __m256i *)(words + i)), out + 3 * i);
    words_to_rgb(words + i, count - i, out + 3 * i);
}
#endif

void split(const uint8_t *pixels, int count, int channels, Planes *planes) {
    if (channels == 3) DISPATCHED(split_rgb, pixels, count, planes);
    else for (int i = 0; i < count; i++) planes->channel[0][i] = pixels[i];
}

void join(const float *red, const float *green, const float *blue, int count, int channels, uint8_t *out) {
    if (channels == 3) DISPATCHED(join_rgb, red, green, blue, count, out);
    else to_levels(red, count, out);
}

void to_levels(const float *values, int count, uint8_t *out) { DISPATCHED(narrow, values, count, out); }

void to_words(const uint8_t *pixels, int count, int channels, uint8_t fourth, uint32_t *words) {
    uint32_t high = (uint32_t)fourth << 24;
    if (channels == 3) DISPATCHED(rgb_to_words, pixels, count, high, words);
    else for (int i = 0; i < count; i++) words[i] = pixels[i] | high;
}

void from_words(const uint32_t *words, int count, int channels, uint8_t *out) {
    if (channels == 3) DISPATCHED(words_to_rgb, words, count, out);
    else for (int i = 0; i < count; i++) out[i] = (uint8_t)words[i];
}

Error repack(Image image, Image out) {
    if (image.height != out.height || image.width != out.width) return "the result's shape is not the image's";
    if (image.channels + out.channels != 7) return "one array must have 3 channels, and the other 4";
    const uint32_t one = 1;
    void *words = image.channels == 4 ? image.data : out.data;
    if ((uintptr_t)words % sizeof(uint32_t) || !*(const uint8_t *)&one)
        return "the pixels are not aligned little-endian words";
    if (image.channels == 4) from_words(words, (int)pixel_count(image), 3, out.data);
    else to_words(image.data, (int)pixel_count(image), 3, 255, words);
    return NULL;
}
