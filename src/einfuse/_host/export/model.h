/* Written by einfuse export. Link with ${name}.o -lm -pthread, or with lib${name}.so. */
#ifndef EINFUSE_${NAME}_H
#define EINFUSE_${NAME}_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
    ${NAME}_SIZES = $size_count,
    ${NAME}_INPUTS = $input_count,
    ${NAME}_OUTPUTS = $output_count,
    ${NAME}_MAX_RANK = $most_axes
};

/* What the functions return. Every status from ${NAME}_BAD_SIZES upward is a complaint about the sizes. */
enum {
$statuses
};

/* A tensor is dense and in row-major order, and aligned like its elements. A bool is a byte that holds 0 or 1. */
typedef struct {
    const char *name;
    const char *type;
    int element_bytes;
    int rank;
    const char *shape;
} ${name}_tensor;

/* These give the order of the arrays `sizes`, `inputs` and `outputs`. Each ends with a null name. */
static const char *const ${name}_size_names[] = {$size_names};
static const ${name}_tensor ${name}_inputs[] = {
$inputs
};
static const ${name}_tensor ${name}_outputs[] = {
$outputs
};

/* Sizes that the model accepts. */
static const int64_t ${name}_usual_sizes[] = {$usual_sizes};

/* The weights, a workspace and threads. It does not survive fork. */
typedef struct ${name}_session ${name}_session;

/* Reads the file of weights. `threads` counts the caller; 0 means $threads, which the schedules were made for. */
int ${name}_open(const char *weights_path, int threads, ${name}_session **session);

/* Ends its threads and frees its memory. A null session is ignored. */
void ${name}_close(${name}_session *session);

/* These check the sizes, and write the extents of one tensor to `shape`: each -1, if only a run can tell them. */
int ${name}_input_shape(const int64_t *sizes, int input, int64_t *shape);
int ${name}_output_shape(const int64_t *sizes, int output, int64_t *shape);

/* No output may overlap another tensor. One that is null is kept by the session, as those must be whose shapes only a
 * run can tell; `outputs` itself may be null too. Calls on one session take turns. */
int ${name}_run(${name}_session *session, const int64_t *sizes, const void *const *inputs, void *const *outputs);

/* An output of the last run. It is dense, unless it is a state that has room to grow. */
typedef struct {
    const void *data;
    int64_t rank;
    int64_t shape[${NAME}_MAX_RANK + 1];
    int64_t strides[${NAME}_MAX_RANK + 1]; /* in bytes */
} ${name}_view;

/* What the session keeps lasts until the next run ends. Its `data` may be an input of that run, as it is. */
int ${name}_result(${name}_session *session, int output, ${name}_view *view);

/* Makes a run that is under way return ${NAME}_CANCELLED soon. Any thread may call it, or a signal's handler. */
void ${name}_cancel(${name}_session *session);

/* Fixes the numbers of the random operators that have no seed of their own. */
void ${name}_seed(${name}_session *session, uint64_t seed);

/* What a status means. The text is never freed. */
const char *${name}_message(int status);

#ifdef __cplusplus
}
#endif

#endif
