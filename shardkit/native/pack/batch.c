/* Joins packed photos into the one buffer that goes to the GPU, and lists the launches that turn it into tensors.
 *
 * The buffer holds the photos, and then each launch's jobs. The photos run in portions, which use the same scratch
 * memory one after another. They are trusted, since only photo.c makes them. */
#include "../bindings.h"

#include <stdlib.h>

#include "pack.h"

enum { ALIGNMENT = 16, MOST_BLOCKS = 0x7FFFFFFF };
static const char BAD_ROWS[] = "an output must have rows of one shape, each of which is a view of a photo";

typedef struct { Span bytes; uint64_t at; u32 scratch; } Placed;
typedef struct { int output, photo, view, row; } Row;

typedef struct {
    Placed *photos;
    Row *rows; /* by output */
    Py_ssize_t photo_count, row_count;
    uint64_t jobs_at; /* in the buffer */
    Job *jobs;
    size_t job_count, launched; /* The jobs from `launched` on are for the next launch. */
    uint64_t blocks;            /* of those */
    PyObject *launches;
} Joiner;

static const Photo *photo_of(const Placed *placed) { return (const Photo *)placed->bytes.data; }

static const void *part_of(const Placed *placed, size_t offset) { return placed->bytes.data + offset; }

static size_t result_offset(const Joiner *j, Row row) {
    return (size_t)photo_of(j->photos + row.photo)->results + (size_t)row.view * sizeof(Result);
}

static const Result *result_of(const Joiner *j, Row row) {
    return part_of(j->photos + row.photo, result_offset(j, row));
}

static int blocks_for(int height, int width) { return (height * width + PIXELS_A_BLOCK - 1) / PIXELS_A_BLOCK; }

static void add_job(Joiner *j, const Placed *placed, size_t item, int blocks, int row) {
    j->jobs[j->job_count++] = (Job){placed->at, placed->scratch, (u32)item, (u32)j->blocks, (u32)row};
    j->blocks += (uint64_t)blocks;
}

/* The functions that return an int return -1 with an exception set. */
static int append(PyObject *list, PyObject *item) {
    int status = item ? PyList_Append(list, item) : -1;
    Py_XDECREF(item);
    return status;
}

static int refuse(Error error) { return fail(error), -1; }

static int end_launch(Joiner *j, int kernel, int output) {
    u64 at = j->jobs_at + j->launched * sizeof(Job), count = j->job_count - j->launched, blocks = j->blocks;
    j->launched = j->job_count, j->blocks = 0;
    if (blocks > MOST_BLOCKS) return refuse("the batch is too large");
    return count ? append(j->launches, Py_BuildValue("iKiKKi", kernel, blocks, THREADS, at, count, output)) : 0;
}

/* With `stage` -1 this lists the passes that need weights or an empty tally. Returns the number of stages. */
static int add_passes(Joiner *j, const Placed *first, const Placed *stop, int stage) {
    int stages = 0;
    for (const Placed *p = first; p < stop; p++)
        for (int i = 0; i < photo_of(p)->pass_count; i++) {
            size_t item = (size_t)photo_of(p)->passes + (size_t)i * sizeof(Pass);
            const Pass *pass = part_of(p, item);
            stages = MAX(stages, pass->stage + 1);
            if (pass->stage == stage) add_job(j, p, item, blocks_for(pass->height, pass->width), 0);
            if (stage < 0 && (pass->kind == PASS_RESIZE || pass->counts)) add_job(j, p, item, 1, 0);
        }
    return stages;
}

static int add_portion(Joiner *j, const Placed *first, const Placed *stop) {
    for (const Placed *p = first; p < stop; p++) {
        const Coded *coded = part_of(p, (size_t)photo_of(p)->source);
        if (!photo_of(p)->raw_channels) add_job(j, p, 0, (coded->rows * coded->tiles + THREADS - 1) / THREADS, 0);
    }
    if (end_launch(j, KERNEL_DECODE, 0)) return -1;
    for (const Placed *p = first; p < stop; p++)
        add_job(j, p, 0, blocks_for(photo_of(p)->height, photo_of(p)->width), 0);
    if (end_launch(j, KERNEL_COLOUR, 0)) return -1;
    for (int stage = -1, stages = 0; stage < stages; stage++) {
        stages = add_passes(j, first, stop, stage);
        if (end_launch(j, stage < 0 ? KERNEL_PREPARE : KERNEL_APPLY, 0)) return -1;
    }
    for (const Row *row = j->rows, *end = row + j->row_count; row < end; row++) {
        const Placed *p = j->photos + row->photo;
        Picture picture = result_of(j, *row)->picture;
        if (p >= first && p < stop)
            add_job(j, p, result_offset(j, *row), blocks_for(picture.height, picture.width), row->row);
        if ((row + 1 == end || !row[1].row) && end_launch(j, KERNEL_STORE, row->output)) return -1;
    }
    return 0;
}

/* Sets *most to the words of scratch memory that the largest portion needs. */
static int add_portions(Joiner *j, u32 *most) {
    for (Placed *first = j->photos, *end = first + j->photo_count, *p = first; first < end; first = p) {
        u32 words = 0;
        do p->scratch = words, words += (u32)photo_of(p)->scratch;
        while (++p < end && words + (u32)photo_of(p)->scratch <= SCRATCH_WORDS);
        *most = MAX(*most, words);
        if (add_portion(j, first, p)) return -1;
    }
    return 0;
}

static int read_photos(Joiner *j, PyObject *photos) {
    size_t jobs = (size_t)j->row_count;
    for (Py_ssize_t i = 0; i < j->photo_count; i++) {
        char *data;
        Py_ssize_t size;
        if (PyBytes_AsStringAndSize(PyTuple_GetItem(photos, i), &data, &size)) return -1;
        if ((size_t)size < sizeof(Photo)) return refuse("that is not a packed photo");
        j->photos[i] = (Placed){{(uint8_t *)data, (size_t)size}, j->jobs_at, 0};
        j->jobs_at += aligned((uint64_t)size, ALIGNMENT);
        jobs += 2 + 2 * (size_t)photo_of(j->photos + i)->pass_count;
    }
    return (j->jobs = malloc((jobs + 1) * sizeof(Job))) ? 0 : refuse(NO_MEMORY);
}

/* Adds each output's shape to `shapes`. */
static int read_rows(Joiner *j, PyObject *rows, PyObject *shapes) {
    for (Py_ssize_t i = 0; i < j->row_count; i++) {
        Row *row = j->rows + i;
        if (!PyArg_Parse(PyTuple_GetItem(rows, i), "(iii)", &row->output, &row->photo, &row->view)) return -1;
        if (row->photo < 0 || row->photo >= j->photo_count || row->view < 0 ||
            row->view >= photo_of(j->photos + row->photo)->views)
            return refuse(BAD_ROWS);
        row->row = i && row->output == row[-1].output ? row[-1].row + 1 : 0;
    }
    for (const Row *row = j->rows, *end = row + j->row_count; row < end; row++) {
        const Result *own = result_of(j, *row), *first = result_of(j, row[-row->row]);
        int height = own->picture.height, width = own->picture.width;
        if (row->output != PyList_Size(shapes) || height != first->picture.height || width != first->picture.width ||
            own->channels != first->channels)
            return refuse(BAD_ROWS);
        if (row + 1 < end && row[1].row) continue;
        if (append(shapes, Py_BuildValue("iiii", row->row + 1, height, width, own->channels))) return -1;
    }
    return 0;
}

static void copy_all(const Joiner *j, uint8_t *out) {
    for (const Placed *p = j->photos; p < j->photos + j->photo_count; p++)
        memcpy(out + p->at, p->bytes.data, p->bytes.size);
    memcpy(out + j->jobs_at, j->jobs, j->job_count * sizeof(Job));
}

static int fill(const Joiner *j, PyObject *take, u64 size) {
    Py_buffer buffer;
    PyObject *array = PyObject_CallFunction(take, "K", size);
    int status = array ? PyObject_GetBuffer(array, &buffer, PyBUF_WRITABLE) : -1;
    Py_XDECREF(array);
    if (status) return -1;
    if ((u64)buffer.len < size) status = refuse("the buffer is too small");
    else if (size) WITHOUT_GIL(copy_all(j, buffer.buf));
    RELEASE(&buffer);
    return status;
}

PyObject *py_join_photos(PyObject *module, PyObject *args) {
    PyObject *photos, *rows, *take, *result = NULL;
    if (!PyArg_ParseTuple(args, "O!O!O", &PyTuple_Type, &photos, &PyTuple_Type, &rows, &take)) return NULL;
    Joiner j = {.photo_count = PyTuple_Size(photos), .row_count = PyTuple_Size(rows), .launches = PyList_New(0)};
    j.photos = calloc((size_t)j.photo_count + 1, sizeof(Placed));
    j.rows = calloc((size_t)j.row_count + 1, sizeof(Row));
    PyObject *shapes = PyList_New(0);
    u32 words = 0;
    if (!j.photos || !j.rows || !j.launches || !shapes) {
        fail(NO_MEMORY);
    } else if (!read_photos(&j, photos) && !read_rows(&j, rows, shapes) && !add_portions(&j, &words)) {
        u64 size = j.jobs_at + j.job_count * sizeof(Job);
        if (!fill(&j, take, size)) result = Py_BuildValue("KKOO", size, 4ull * words, shapes, j.launches);
    }
    Py_XDECREF(shapes);
    Py_XDECREF(j.launches);
    free(j.photos);
    free(j.rows);
    free(j.jobs);
    return result;
}
