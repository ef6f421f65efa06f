/* Runs the model, and prints its outputs' shapes and its time.
 *
 *     cc -O2 example.c ${name}.o -lm -pthread -o example && ./example
 */
#define _POSIX_C_SOURCE 200809L
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "${name}.h"

static const char usage[] =
    "usage: example [-w WEIGHTS] [-t THREADS] [-r RUNS] [-d FOLDER] [SIZE ...]\n"
    "The inputs are zeros; with -d they are read from FOLDER/input0.bin and so on,\n"
    "and the outputs are written to FOLDER/output0.bin and so on.";

static void fail(const char *subject, const char *complaint) {
    fprintf(stderr, "%s: %s\n", subject, complaint);
    exit(1);
}

static void check(int status) {
    if (status != ${NAME}_OK) fail("${name}", ${name}_message(status));
}

/* Prints a tensor's shape, and returns zeroed memory for it. */
static void *allocate(const ${name}_tensor *tensor, const int64_t *shape, size_t *bytes) {
    *bytes = (size_t)tensor->element_bytes;
    printf("%s: %s[", tensor->name, tensor->type);
    for (int axis = 0; axis < tensor->rank; axis++) {
        printf("%s%" PRId64, axis ? ", " : "", shape[axis]);
        *bytes *= (size_t)shape[axis];
    }
    puts("]");
    void *data = calloc(*bytes ? *bytes : 1, 1);
    if (!data) fail(tensor->name, "there is not enough memory");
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

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

int main(int argc, char **argv) {
    const char *weights = "${name}.weights", *folder = NULL;
    int threads = 0, runs = 1;
    for (int option; (option = getopt(argc, argv, "w:t:r:d:")) != -1;) {
        switch (option) {
        case 'w': weights = optarg; break;
        case 't': threads = atoi(optarg); break;
        case 'r': runs = atoi(optarg); break;
        case 'd': folder = optarg; break;
        default: fail("unknown option", usage);
        }
    }
    if (runs < 1 || argc - optind > ${NAME}_SIZES) fail("wrong arguments", usage);

    /* C has no empty arrays, so each has room to spare. */
    int64_t sizes[${NAME}_SIZES + 1] = {0}, shape[${NAME}_MAX_RANK + 1];
    void *inputs[${NAME}_INPUTS + 1] = {0}, *outputs[${NAME}_OUTPUTS + 1] = {0};
    size_t bytes, output_bytes[${NAME}_OUTPUTS + 1];
    for (int k = 0; ${name}_size_names[k]; k++) {
        sizes[k] = optind + k < argc ? strtoll(argv[optind + k], NULL, 10) : ${name}_usual_sizes[k];
        printf("%s = %" PRId64 "\n", ${name}_size_names[k], sizes[k]);
    }
    for (int k = 0; k < ${NAME}_INPUTS; k++) {
        check(${name}_input_shape(sizes, k, shape));
        inputs[k] = allocate(&${name}_inputs[k], shape, &bytes);
        if (folder) transfer(folder, 0, k, inputs[k], bytes);
    }
    for (int k = 0; k < ${NAME}_OUTPUTS; k++) {
        check(${name}_output_shape(sizes, k, shape));
        outputs[k] = allocate(&${name}_outputs[k], shape, &output_bytes[k]);
    }

    ${name}_session *session;
    check(${name}_open(weights, threads, &session));
    check(${name}_run(session, sizes, (const void *const *)inputs, outputs)); /* the first run allocates */
    double start = now();
    for (int run = 0; run < runs; run++) check(${name}_run(session, sizes, (const void *const *)inputs, outputs));
    printf("%.3f ms a run\n", 1e3 * (now() - start) / runs);
    ${name}_close(session);

    for (int k = 0; k < ${NAME}_OUTPUTS; k++) {
        if (folder) transfer(folder, 1, k, outputs[k], output_bytes[k]);
        free(outputs[k]);
    }
    for (int k = 0; k < ${NAME}_INPUTS; k++) free(inputs[k]);
    return 0;
}
