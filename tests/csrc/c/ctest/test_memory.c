/* Memory is flat over 10,000 windows. */
#include <malloc.h>

#include "support.h"

static size_t bytes_in_use(void) {
  const struct mallinfo2 heap = mallinfo2();
  return heap.uordblks + heap.hblkhd;
}

static void run_windows(dro_rollout* rollout, int windows) {
  Run run;
  for (int i = 1; i <= windows; ++i) {
    advance(rollout, DRO_ONE_WINDOW, &run, 0, FUTURE);
    if (i % 10 == 0) push(rollout, real(0), 1);
  }
}

void run_tests(void) {
  dro_engine_close(engine);
  engine = open_edited("", "", 2);
  dro_rollout* rollout = start(NULL);
  run_windows(rollout, 500);
  const size_t before = bytes_in_use();
  run_windows(rollout, 10000);
  /* The smallest leak in each window would take 320,000. */
  CHECK(before > 0 && bytes_in_use() < before + 32000);
  dro_rollout_destroy(rollout);
}
