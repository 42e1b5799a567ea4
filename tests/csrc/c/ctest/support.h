/* What the C tests share. A test prints nothing unless it fails. */
#ifndef SUPPORT_H
#define SUPPORT_H

#include <diffusion_rollout.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engines.h"

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define OK(call) CHECK((call) == DRO_OK)
#define FAILS(call, status, words) CHECK((call) == (status) && strstr(dro_last_error(), words))
#define REFUSED(call, words) FAILS(call, DRO_INVALID_INPUT, words)
#define COUNT(array) (int)(sizeof(array) / sizeof *(array))

__attribute__((noreturn)) void fail(const char* file, int line, const char* condition);

extern int32_t device; /* DRO_CPU or 0 */
extern Kind kind;      /* which runs there */
extern dro_engine* engine;

/* Each test defines this. It is called with `engine` open on the device that was asked for. */
void run_tests(void);

/* Opens these bytes as a file on `device`, and frees them. */
dro_status open_bytes(Bytes file, int32_t threads, dro_engine** opened);
/* The test engine, with `old` replaced in its metadata. */
dro_engine* open_edited(const char* old, const char* with, int32_t threads);

dro_settings usual_settings(void);
/* A rollout of `engine`, with the usual settings if they are NULL: empty, or given a context. */
dro_rollout* create(const dro_settings* settings);
dro_rollout* start(const dro_settings* settings);

enum { RUN = 16 };
dro_array dense(float* data, int64_t frames);
/* Real frames, from this one of 2 * RUN on. */
float* real(int first);
void push(dro_rollout* rollout, float* frames, int count);

typedef struct {
  float frames[RUN][FRAME];
  dro_frame_info info[RUN];
} Run;

/* Advances by at most `count` frames, into a run from `first` on, and returns how many came. */
int advance(dro_rollout* rollout, int32_t until, Run* run, int first, int count);
/* The next `count` frames, followed by zeros. */
Run next(dro_rollout* rollout, int count);
/* The next `count` frames, after which the rollout is destroyed. */
Run finish(dro_rollout* rollout, int count);
int same_run(Run one, Run other);

/* A saved state, as docs/reference/formats.md lays it out. */
typedef struct {
  char magic[8];
  uint32_t format, model;
  float probe[8];
  char settings[32];
  uint32_t start;
  float gathered;
  int32_t held, waiting, finite;
  int16_t horizon;
  uint8_t withheld, awaits_hindcast;
  dro_frame_info info[FUTURE]; /* with the reason for withholding trust in place of `trusted` */
  float frames[CONTEXT + FUTURE][FRAME];
  uint32_t checksum;
} State;

State save(dro_rollout* rollout);
int same_state(State one, State other);
void seal_state(State* state);

#endif
