/* Parses the header of a baseline JPEG, and refuses any JPEG that the splice cannot handle. */
#include "jpeg.h"

static const char UNSUPPORTED[] = "not a single-scan baseline JPEG of a common sampling";
static const char BAD_HEADER[] = "the JPEG header is malformed";

static Error parse_tables(Jpeg *jpeg, const uint8_t *body, size_t size) {
    while (size) {
        if (size < 17 || body[0] >> 4 > 1 || (body[0] & 15) > 3) return BAD_HEADER;
        Table *table = &jpeg->tables[body[0] >> 4][body[0] & 15];
        size_t total = 0;
        for (int length = 1; length <= 16; length++) total += table->counts[length] = body[length];
        if (total > 256 || total > size - 17) return BAD_HEADER;
        memcpy(table->symbols, body + 17, total);
        table->total = table->own = (int)total;
        body += 17 + total;
        size -= 17 + total;
    }
    return NULL;
}

static Error parse_frame(Jpeg *jpeg, const uint8_t *body, size_t size) {
    if (size < 6 || size != 6 + 3 * (size_t)body[5]) return BAD_HEADER;
    jpeg->height = body[1] << 8 | body[2];
    jpeg->width = body[3] << 8 | body[4];
    jpeg->components = body[5];
    if (body[0] != 8 || !jpeg->height || !jpeg->width || (body[5] != 1 && body[5] != 3)) return UNSUPPORTED;
    int across = body[7] >> 4, down = body[7] & 15;
    if (across < 1 || across > 2 || down < 1 || down > 2) return UNSUPPORTED;
    if (jpeg->components == 1) across = down = 1; /* A lone component is coded block by block. */
    else if (body[10] != 0x11 || body[13] != 0x11) return UNSUPPORTED;
    jpeg->blocks[0] = across * down;
    jpeg->blocks[1] = jpeg->blocks[2] = 1;
    jpeg->mcu_width = 8 * across;
    jpeg->mcu_height = 8 * down;
    jpeg->columns = (jpeg->width + jpeg->mcu_width - 1) / jpeg->mcu_width;
    jpeg->rows = (jpeg->height + jpeg->mcu_height - 1) / jpeg->mcu_height;
    return NULL;
}

static Error parse_scan_header(Jpeg *jpeg, const uint8_t *body, size_t size) {
    if (!jpeg->frame.data) return BAD_HEADER;
    if (size != 4 + 2 * (size_t)jpeg->components || body[0] != jpeg->components) return UNSUPPORTED;
    if (body[size - 3] != 0 || body[size - 2] != 63 || body[size - 1] != 0) return UNSUPPORTED;
    for (int c = 0; c < jpeg->components; c++) {
        int dc = body[2 + 2 * c] >> 4, ac = body[2 + 2 * c] & 15;
        if (body[1 + 2 * c] != jpeg->frame.data[10 + 3 * c]) return UNSUPPORTED;
        if (dc > 3 || ac > 3) return BAD_HEADER;
        jpeg->dc[c] = &jpeg->tables[0][dc];
        jpeg->ac[c] = &jpeg->tables[1][ac];
        if (!prepare_table(jpeg->dc[c]) || !prepare_table(jpeg->ac[c])) return UNSUPPORTED;
    }
    /* A block takes two bits at least. This keeps all work and memory in proportion to the file. */
    if ((uint64_t)jpeg->rows * (uint64_t)jpeg->columns > 4 * (uint64_t)jpeg->scan.size)
        return "the JPEG is too short for its size";
    return NULL;
}

Error parse_jpeg(Span file, Jpeg *jpeg) {
    if (file.size < 4 || file.size >= 1u << 28 || file.data[0] != 0xFF || file.data[1] != 0xD8) return UNSUPPORTED;
    jpeg->restart = jpeg->kept_count = 0;
    jpeg->frame.data = NULL;
    for (int i = 0; i < 8; i++) {
        Table *table = &jpeg->tables[i / 4][i % 4];
        table->is_dc = i < 4;
        table->total = table->used = 0;
    }
    for (size_t at = 2;;) {
        while (file.size - at > 4 && file.data[at] == 0xFF && file.data[at + 1] == 0xFF) at++;
        if (file.size - at < 4 || file.data[at] != 0xFF) return BAD_HEADER;
        int marker = file.data[at + 1];
        Span segment = {file.data + at, 2 + (size_t)(file.data[at + 2] << 8 | file.data[at + 3])};
        if (segment.size < 4 || segment.size > file.size - at) return BAD_HEADER;
        const uint8_t *body = segment.data + 4;
        size_t size = segment.size - 4;
        at += segment.size;
        Error error = NULL;
        if (marker == 0xDA) {
            jpeg->scan_header = segment;
            jpeg->scan = (Span){file.data + at, file.size - at};
            return parse_scan_header(jpeg, body, size);
        } else if (marker == 0xC0 || marker == 0xC1) {
            error = jpeg->frame.data ? BAD_HEADER : parse_frame(jpeg, body, size);
            jpeg->frame = segment;
        } else if (marker == 0xC4) {
            error = parse_tables(jpeg, body, size);
        } else if (marker == 0xDD) {
            if (size != 2) return BAD_HEADER;
            jpeg->restart = body[0] << 8 | body[1];
        } else if (marker == 0xDB || marker == 0xE0 || marker == 0xEE) { /* quantisation, JFIF, Adobe */
            if (jpeg->kept_count == MAX_KEPT) return UNSUPPORTED;
            jpeg->kept[jpeg->kept_count++] = segment;
        } else if (marker != 0xFE && (marker & 0xF0) != 0xE0) {
            return UNSUPPORTED;
        }
        if (error) return error;
    }
}

Error jpeg_size(Span file, int *height, int *width) {
    for (size_t at = 2; at + 9 <= file.size && file.data[at] == 0xFF;) {
        const uint8_t *segment = file.data + at;
        if (segment[1] == 0xC0 || segment[1] == 0xC1) {
            *height = segment[5] << 8 | segment[6];
            *width = segment[7] << 8 | segment[8];
            return *height && *width ? NULL : BAD_HEADER;
        }
        at += segment[1] == 0xFF ? 1 : 2 + (size_t)(segment[2] << 8 | segment[3]);
    }
    return BAD_HEADER;
}

static int is_tagged(Span segment, int marker, const char *tag, size_t least) {
    return segment.data[1] == marker && segment.size >= 4 + least && !memcmp(segment.data + 4, tag, 5);
}

/* libjpeg's guess: JFIF decides, then Adobe's flag, then the components' names. */
int is_ycbcr_or_grey(const Jpeg *jpeg) {
    if (jpeg->components == 1) return 1;
    const uint8_t *names = jpeg->frame.data + 10;
    int guess = names[0] != 'R' || names[3] != 'G' || names[6] != 'B';
    for (int i = 0; i < jpeg->kept_count; i++) {
        if (is_tagged(jpeg->kept[i], 0xE0, "JFIF", 14)) return 1;
        if (is_tagged(jpeg->kept[i], 0xEE, "Adobe", 12)) guess = jpeg->kept[i].data[15] == 1;
    }
    return guess;
}

const uint8_t *quantiser_of(const Jpeg *jpeg, int component) {
    const uint8_t *found = NULL;
    for (const Span *segment = jpeg->kept; segment < jpeg->kept + jpeg->kept_count; segment++)
        for (size_t at = 4, size; segment->data[1] == 0xDB && at < segment->size; at += size) {
            int precision = segment->data[at] >> 4, number = segment->data[at] & 15;
            size = precision ? 129 : 65;
            if (precision > 1 || number > 3 || size > segment->size - at) return NULL;
            if (number == jpeg->frame.data[12 + 3 * component]) found = segment->data + at;
        }
    return found;
}

/* Chroma upsampling blends the pixel on an MCU's edge with the MCU beyond. */
Rect mcus_for(const Jpeg *jpeg, Rect region) {
    int across = jpeg->mcu_width > 8, down = jpeg->mcu_height > 8;
    return (Rect){MAX(region.top - down, 0) / jpeg->mcu_height, MAX(region.left - across, 0) / jpeg->mcu_width,
                  MIN((region.bottom - 1 + down) / jpeg->mcu_height + 1, jpeg->rows),
                  MIN((region.right - 1 + across) / jpeg->mcu_width + 1, jpeg->columns)};
}
