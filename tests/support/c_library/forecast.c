/* A host for the Python tests to build against the installed library.
 *
 *   forecast ENGINE DEVICE THREADS SAMPLES DDIM_STEPS SEED ID FRAMES < context > frames and info
 */
#include <diffusion_rollout.h>
#include <stdio.h>
#include <stdlib.h>

static void check(dro_status status) {
  if (status == DRO_OK) return;
  fprintf(stderr, "%s\n", dro_last_error());
  exit(status);
}

int main(int count, char** arguments) {
  if (count != 9) return puts(dro_version()) < 0;
  dro_settings settings = DRO_DEFAULT_SETTINGS;
  settings.samples = atoi(arguments[4]);
  settings.ddim_steps = atoi(arguments[5]);
  settings.seed = strtoull(arguments[6], NULL, 10);
  settings.id = strtoull(arguments[7], NULL, 10);
  const size_t frames = atoi(arguments[8]);

  dro_engine* engine;
  dro_rollout* rollout;
  dro_engine_info shape = {.size = sizeof shape};
  check(dro_engine_open(arguments[1], atoi(arguments[2]), atoi(arguments[3]), &engine));
  check(dro_engine_get_info(engine, &shape));
  check(dro_rollout_create(engine, &settings, &rollout));

  const size_t frame_bytes = sizeof(float) * shape.channels * shape.nx * shape.ny;
  dro_array array = {.data = calloc(shape.context + frames, frame_bytes),
                     .shape = {0, shape.channels, shape.nx, shape.ny}};
  dro_frame_info* info = calloc(frames, sizeof *info);
  array.shape[0] = fread(array.data, frame_bytes, shape.context, stdin);
  check(dro_rollout_set_context(rollout, &array));
  array.shape[0] = frames;
  check(dro_rollout_advance(rollout, DRO_ALL_FRAMES, &array, info, NULL));
  fwrite(array.data, frame_bytes, frames, stdout);
  fwrite(info, sizeof *info, frames, stdout);

  free(array.data);
  free(info);
  dro_rollout_destroy(rollout);
  dro_engine_close(engine);
  return 0;
}
