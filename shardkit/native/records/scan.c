/* Finds the pixels and the label of each raw sample of a batch. It takes only what `pack` in record.py writes,
 * and leaves anything else to the parser there. */
#include "../bindings.h"

#include <string.h>

enum { BLOCK = 512, LONGEST_KEY = 32, SIZE_AT = 124, SIZE_DIGITS = 11, MOST_LABEL_DIGITS = 18 };

static const char UNUSUAL[] = "a sample is not like the first";

/* The value of at most 18 digits, or -1 if one of them is none. */
static int64_t number(const uint8_t *digits, size_t count, unsigned base) {
    int64_t value = 0;
    for (size_t i = 0; i < count; i++) {
        unsigned digit = (unsigned)digits[i] - '0';
        if (digit >= base) return -1;
        value = value * base + digit;
    }
    return value;
}

/* What follows the digits that a member's name starts with. */
static const uint8_t *after_key(const uint8_t *name) {
    size_t at = 0;
    while (at < LONGEST_KEY && name[at] >= '0' && name[at] <= '9') at++;
    return name + at;
}

static int is_named(const uint8_t *name, const char *extension) {
    return !memcmp(after_key(name), extension, strlen(extension) + 1);
}

/* The label, or -1 if there is none. */
static Error scan(Span sample, Span header, size_t image_size, int64_t *label) {
    *label = -1;
    for (size_t at = 0; at == 0 || at < sample.size;) {
        if (sample.size - at < BLOCK) return UNUSUAL;
        const uint8_t *name = sample.data + at, *body = name + BLOCK;
        int64_t stated = number(name + SIZE_AT, SIZE_DIGITS, 8);
        if (stated < 0 || (uint64_t)stated > sample.size - at - BLOCK) return UNUSUAL;
        size_t size = (size_t)stated;
        if (at == 0) {
            if (!is_named(name, ".npy") || size != image_size || size < header.size) return UNUSUAL;
            if (memcmp(body, header.data, header.size)) return UNUSUAL;
        } else if (is_named(name, ".cls")) {
            *label = size && size <= MOST_LABEL_DIGITS ? number(body, size, 10) : -1;
        } else if (*after_key(name) != '.' || is_named(name, ".npy")) {
            return UNUSUAL;
        }
        at += BLOCK + (size + BLOCK - 1) / BLOCK * BLOCK;
    }
    return NULL;
}

static Error scan_each(Span data, const uint8_t *ranges, size_t count, Span header, size_t image_size, uint8_t *out) {
    for (size_t i = 0; i < count; i++) {
        uint64_t range[2];
        memcpy(range, ranges + i * sizeof range, sizeof range);
        if (range[0] > data.size || range[1] > data.size - range[0]) return "a sample lies outside the buffer";
        int64_t found[2] = {(int64_t)(range[0] + BLOCK + header.size), 0};
        Error error = scan((Span){data.data + range[0], (size_t)range[1]}, header, image_size, &found[1]);
        if (error) return error;
        memcpy(out + i * sizeof found, found, sizeof found);
    }
    return NULL;
}

PyObject *py_scan_raw(PyObject *module, PyObject *args) {
    Py_buffer data, ranges, header, out;
    Py_ssize_t image_size;
    if (!PyArg_ParseTuple(args, "y*y*y*nw*", &data, &ranges, &header, &image_size, &out)) return NULL;
    Span all = {data.buf, (size_t)data.len}, start = {header.buf, (size_t)header.len};
    Error error = "the ranges and the result must be pairs of 64-bit numbers, one for each sample";
    if (ranges.len % 16 == 0 && out.len == ranges.len && header.len)
        WITHOUT_GIL(error = scan_each(all, ranges.buf, (size_t)ranges.len / 16, start, (size_t)image_size, out.buf));
    RELEASE(&data, &ranges, &header, &out);
    return to_none(error);
}
