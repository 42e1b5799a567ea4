/* Sits between a wrapper and the library, by the linker's --wrap, and notes what passes. */
#include <diffusion_rollout.h>

int spy_live; /* engines and rollouts */
int32_t spy_device, spy_threads, spy_memory;
void *spy_data, *spy_stream;

__typeof__(dro_engine_open) __real_dro_engine_open;
__typeof__(dro_engine_close) __real_dro_engine_close;
__typeof__(dro_rollout_create) __real_dro_rollout_create;
__typeof__(dro_rollout_destroy) __real_dro_rollout_destroy;
__typeof__(dro_rollout_push) __real_dro_rollout_push;

static dro_status count(dro_status status) {
  spy_live += status == DRO_OK;
  return status;
}

dro_status __wrap_dro_engine_open(const char* path, int32_t device, int32_t threads,
                                  dro_engine** engine) {
  spy_device = device;
  spy_threads = threads;
  return count(__real_dro_engine_open(path, device, threads, engine));
}

void __wrap_dro_engine_close(dro_engine* engine) {
  spy_live -= engine != NULL;
  __real_dro_engine_close(engine);
}

dro_status __wrap_dro_rollout_create(const dro_engine* engine, const dro_settings* settings,
                                     dro_rollout** rollout) {
  return count(__real_dro_rollout_create(engine, settings, rollout));
}

void __wrap_dro_rollout_destroy(dro_rollout* rollout) {
  spy_live -= rollout != NULL;
  __real_dro_rollout_destroy(rollout);
}

dro_status __wrap_dro_rollout_push(dro_rollout* rollout, const dro_array* frames) {
  spy_data = frames->data;
  spy_memory = frames->memory;
  spy_stream = frames->stream;
  return __real_dro_rollout_push(rollout, frames);
}
