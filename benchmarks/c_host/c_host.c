/* Times whole rollouts of one trajectory through the C API, as benchmarks/harness/worker.py times
 * Python's: host arrays, fixed steps of F, and one window first that is not timed. It prints each
 * rollout's milliseconds per window, for
 *
 *   python -m benchmarks.rollout --trajectories 1 --external \
 *     'c=c_host {engine} {device} {threads} {trajectories} {frames} {seconds}'
 */
#define _POSIX_C_SOURCE 199309L

#include <diffusion_rollout.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static void fail(const char* message) {
  fprintf(stderr, "%s\n", message);
  exit(1);
}

static void check(dro_status status) {
  if (status != DRO_OK) fail(dro_last_error());
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

/* Uniform noise on the scale of the training data. */
static dro_array random_frames(const dro_engine* engine, const dro_engine_info* info, int count) {
  const size_t cells = (size_t)info->nx * info->ny, planes = (size_t)count * info->channels;
  float* values = malloc(planes * cells * sizeof(float));
  if (!values) fail("out of memory");
  for (size_t plane = 0; plane < planes; ++plane) {
    double mean, deviation;
    check(dro_engine_get_channel(engine, plane % info->channels, NULL, &mean, &deviation));
    for (size_t i = 0; i < cells; ++i) {
      values[plane * cells + i] = mean + deviation * (2.0 * rand() / RAND_MAX - 1);
    }
  }
  return (dro_array){.data = values, .shape = {count, info->channels, info->nx, info->ny}};
}

static double roll_out(dro_rollout* rollout, const dro_array* context, const dro_array* frames) {
  const double began = now();
  check(dro_rollout_set_context(rollout, context));
  check(dro_rollout_advance(rollout, DRO_ALL_FRAMES, frames, NULL, NULL));
  return now() - began;
}

int main(int argc, char** argv) {
  if (argc != 7 || (strcmp(argv[2], "cpu") && strcmp(argv[2], "cuda")) || atoi(argv[5]) < 1) {
    fail("usage: c_host ENGINE cpu|cuda THREADS TRAJECTORIES FRAMES SECONDS");
  }
  if (atoi(argv[4]) != 1) fail("a C rollout holds one trajectory; use --trajectories 1");

  dro_engine* engine;
  dro_engine_info info = {.size = sizeof info};
  check(dro_engine_open(argv[1], strcmp(argv[2], "cpu") ? 0 : DRO_CPU, atoi(argv[3]), &engine));
  check(dro_engine_get_info(engine, &info));
  dro_rollout* rollout;
  const dro_settings settings = {.size = sizeof settings, .step = info.future};
  check(dro_rollout_create(engine, &settings, &rollout));

  const int windows = (atoi(argv[5]) - 1) / info.future + 1;
  const dro_array context = random_frames(engine, &info, info.context);
  const dro_array frames = random_frames(engine, &info, atoi(argv[5]));
  dro_array first = frames;
  if (info.device == DRO_CPU) first.shape[0] = 1; /* a GPU needs longer to raise its clocks */
  roll_out(rollout, &context, &first);

  double spent = 0;
  for (int runs = 0; runs < 2 || spent < atof(argv[6]); ++runs) {
    const double seconds = roll_out(rollout, &context, &frames);
    printf("%.6g\n", 1000 * seconds / windows);
    spent += seconds;
  }
  free(context.data);
  free(frames.data);
  dro_rollout_destroy(rollout);
  dro_engine_close(engine);
  return 0;
}
