/* Runs the model, and prints its outputs' shapes and its time.
 *
 *     cc -O2 example.c ${name}.o -lm -pthread -o example && ./example
 */
#define _POSIX_C_SOURCE 200809L
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "${name}.h"

static const char usage[] =
    "usage: example [-w WEIGHTS] [-t THREADS] [-r RUNS] [-s SEED] [-d FOLDER] [SIZE ...]\n"
    "The inputs are zeros; with -d they are read from FOLDER/input0.bin and so on,\n"
    "and the outputs are written to FOLDER/output0.bin and so on.";

static void fail(const char *subject, const char *complaint) {
    fprintf(stderr, "%s: %s\n", subject, complaint);
    exit(1);
}

static void check(int status) {
    if (status != ${NAME}_OK) fail("${name}", ${name}_message(status));
}

static size_t byte_count(const ${name}_tensor *tensor, int rank, const int64_t *shape) {
    size_t bytes = (size_t)tensor->element_bytes;
    for (int axis = 0; axis < rank; axis++) bytes *= (size_t)shape[axis];
    return bytes;
}

/* Prints a tensor's shape, and returns its size. */
static size_t describe(const ${name}_tensor *tensor, int rank, const int64_t *shape) {
    printf("%s: %s[", tensor->name, tensor->type);
    for (int axis = 0; axis < rank; axis++) printf("%s%" PRId64, axis ? ", " : "", shape[axis]);
    puts("]");
    return byte_count(tensor, rank, shape);
}

static void *allocate(size_t bytes) {
    void *data = calloc(bytes ? bytes : 1, 1);
    if (!data) fail("${name}", "there is not enough memory");
    return data;
}

static void transfer(const char *folder, int is_output, int number, void *data, size_t bytes) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s%d.bin", folder, is_output ? "output" : "input", number);
    FILE *file = fopen(path, is_output ? "wb" : "rb");
    if (!file) fail(path, "cannot open it");
    int whole = is_output ? fwrite(data, 1, bytes, file) == bytes
                          : fread(data, 1, bytes, file) == bytes && fgetc(file) == EOF;
    if (fclose(file) || !whole) fail(path, is_output ? "cannot write it" : "its length does not suit the sizes");
}

/* A state may have gaps, so its elements are gathered by their strides. */
static void write_dense(const char *folder, int number, const ${name}_view *view, size_t element, size_t bytes) {
    char *dense = allocate(bytes);
    for (size_t place = 0; place < bytes / element; place++) {
        int64_t rest = (int64_t)place, offset = 0;
        for (int64_t axis = view->rank - 1; axis >= 0; rest /= view->shape[axis--])
            offset += rest % view->shape[axis] * view->strides[axis];
        memcpy(dense + place * element, (const char *)view->data + offset, element);
    }
    transfer(folder, 1, number, dense, bytes);
    free(dense);
}

static double now(void) {
#ifdef _WIN32
    return (double)clock() / CLOCKS_PER_SEC; /* which there is the time that has passed */
#else
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
#endif
}

int main(int argc, char **argv) {
    const char *weights = "${name}.weights", *folder = NULL;
    int threads = 0, runs = 1;
    uint64_t seed = 0;
    for (int option; (option = getopt(argc, argv, "w:t:r:s:d:")) != -1;) {
        switch (option) {
        case 'w': weights = optarg; break;
        case 't': threads = atoi(optarg); break;
        case 'r': runs = atoi(optarg); break;
        case 's': seed = strtoull(optarg, NULL, 10); break;
        case 'd': folder = optarg; break;
        default: fail("unknown option", usage);
        }
    }
    if (runs < 1 || argc - optind > ${NAME}_SIZES) fail("wrong arguments", usage);

    /* C has no empty arrays, so each has room to spare. */
    int64_t sizes[${NAME}_SIZES + 1] = {0}, shape[${NAME}_MAX_RANK + 1];
    void *inputs[${NAME}_INPUTS + 1] = {0}, *outputs[${NAME}_OUTPUTS + 1] = {0};
    for (int k = 0; ${name}_size_names[k]; k++) {
        sizes[k] = optind + k < argc ? strtoll(argv[optind + k], NULL, 10) : ${name}_usual_sizes[k];
        printf("%s = %" PRId64 "\n", ${name}_size_names[k], sizes[k]);
    }
    for (int k = 0; k < ${NAME}_INPUTS; k++) {
        check(${name}_input_shape(sizes, k, shape));
        size_t bytes = describe(&${name}_inputs[k], ${name}_inputs[k].rank, shape);
        inputs[k] = allocate(bytes);
        if (folder) transfer(folder, 0, k, inputs[k], bytes);
    }
    for (int k = 0; k < ${NAME}_OUTPUTS; k++) {
        check(${name}_output_shape(sizes, k, shape));
        int rank = ${name}_outputs[k].rank;
        if (!rank || shape[0] >= 0) outputs[k] = allocate(byte_count(&${name}_outputs[k], rank, shape));
    }

    ${name}_session *session;
    check(${name}_open(weights, threads, &session));
    check(${name}_run(session, sizes, (const void *const *)inputs, outputs)); /* the first run allocates */
    double start = now();
    for (int run = 0; run < runs; run++) {
        ${name}_seed(session, seed);
        check(${name}_run(session, sizes, (const void *const *)inputs, outputs));
    }
    double seconds = (now() - start) / runs;

    for (int k = 0; k < ${NAME}_OUTPUTS; k++) {
        ${name}_view view;
        check(${name}_result(session, k, &view));
        size_t bytes = describe(&${name}_outputs[k], (int)view.rank, view.shape);
        if (folder) write_dense(folder, k, &view, (size_t)${name}_outputs[k].element_bytes, bytes);
        free(outputs[k]);
    }
    printf("%.3f ms a run\n", 1e3 * seconds);
    ${name}_close(session);
    for (int k = 0; k < ${NAME}_INPUTS; k++) free(inputs[k]);
    return 0;
}
