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

/* Sizes that the model accepts, and for which its workspace was laid out. */
static const int64_t ${name}_usual_sizes[] = {$usual_sizes};

/* The weights, a workspace and threads. It does not survive fork. */
typedef struct ${name}_session ${name}_session;

/* Reads the file of weights. `threads` counts the caller; 0 means $threads, which the schedules were made for. */
int ${name}_open(const char *weights_path, int threads, ${name}_session **session);

/* Ends its threads and frees its memory. A null session is ignored. */
void ${name}_close(${name}_session *session);

/* These check the sizes, and write the extents of one tensor to `shape`. */
int ${name}_input_shape(const int64_t *sizes, int input, int64_t *shape);
int ${name}_output_shape(const int64_t *sizes, int output, int64_t *shape);

/* The caller owns all tensors, and no output may overlap another tensor. Calls on one session take turns. */
int ${name}_run(${name}_session *session, const int64_t *sizes, const void *const *inputs, void *const *outputs);

/* What a status means. The text is never freed. */
const char *${name}_message(int status);

#ifdef __cplusplus
}
#endif

#endif
