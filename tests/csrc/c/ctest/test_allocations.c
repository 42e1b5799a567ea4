/* Once a rollout exists, the core allocates nothing, on the host or on the GPU. */
#include <dlfcn.h>

#include "support.h"

extern long host_allocations;

static int driver_count(const char* name) {
  return *(int*)dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
}

void run_tests(void) {
  const long at_first = host_allocations;
  dro_rollout* rollout = create(NULL);
  const long on_host = host_allocations;
  const int on_gpu = driver_count("fake_allocations");
  CHECK(on_host > at_first);

  double frames[RUN * FRAME] = {0};
  dro_array array = dense((float*)frames, RUN);
  array.type = DRO_DOUBLE;
  OK(dro_rollout_set_context(rollout, &array));
  OK(dro_rollout_advance(rollout, DRO_ALL_FRAMES, &array, NULL, NULL));
  push(rollout, real(0), 1);
  Run run;
  const int launches = driver_count("fake_graph_launches");
  advance(rollout, DRO_ONE_WINDOW, &run, 0, RUN);
  CHECK(driver_count("fake_graph_launches") == launches + 2); /* one is the hindcast */
  const State state = save(rollout);
  OK(dro_rollout_restore(rollout, &state, sizeof state));
  advance(rollout, DRO_WHILE_TRUSTED, &run, 0, RUN);
  CHECK(host_allocations == on_host && driver_count("fake_allocations") == on_gpu);

  dro_rollout_destroy(rollout);
  dro_engine_close(engine);
  engine = NULL;
  CHECK(driver_count("fake_live") == 0);
}
