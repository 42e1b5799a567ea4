/* Tiny engine files, written byte by byte, so that these tests need no Python.
 *
 * In both networks, predicted frames 0 and 1 depend on context frames 0 and 1 in turn. */
#ifndef ENGINES_H
#define ENGINES_H

#include <stddef.h>
#include <stdint.h>

enum { CHANNELS = 2, NX = 3, NY = 5, FRAME = CHANNELS * NX * NY, CONTEXT = 2, FUTURE = 4 };
enum { DDIM_STEPS = 3 }; /* for which they are calibrated */
#define TOLERANCE 0.15

typedef enum { ONNX, KERNELS, PLAN } Kind;

/* Always followed by a zero. */
typedef struct {
  char* data;
  size_t size;
} Bytes;

Bytes text(const char* string);
Bytes read_file(const char* path);
/* Replaces `removed` bytes at `at`. */
void splice(Bytes* bytes, size_t at, size_t removed, const void* inserted, size_t size);
/* Replaces the first `old`, which must be there. */
void replace(Bytes* bytes, const char* old, const char* with);

/* The metadata, with room for a checksum. */
Bytes metadata(Kind kind);
/* An engine file around any metadata, which it frees. Only dit.kernels holds the `cubin`. */
Bytes wrap(Kind kind, Bytes metadata, Bytes cubin);
/* Fills in the checksum, if there is room for one. */
void seal(Bytes* bytes);
uint32_t checksum(const void* data, size_t size);

#endif
