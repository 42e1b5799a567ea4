/* Hosts keep saved states in their checkpoints, so every release must open those of format 1.
 * Never write the fixture again. It holds the usual rollout, with full steps, after 5 frames. */
#include "support.h"

enum { TAKEN = 5 };

void run_tests(void) {
  dro_settings settings = usual_settings();
  settings.step = FUTURE;
  const Run expected = finish(start(&settings), RUN);

  const Bytes stored = read_file(SOURCES "/state_format_1.bin");
  dro_rollout* rollout = create(&settings);
  OK(dro_rollout_restore(rollout, stored.data, stored.size));
  free(stored.data);
  int32_t reason;
  OK(dro_rollout_get_withheld(rollout, &reason, NULL));
  CHECK(reason == DRO_WITHHELD_OLD_RUN);
  const Run run = finish(rollout, RUN - TAKEN);
  for (int t = 0; t < RUN - TAKEN; ++t) {
    const dro_frame_info info = expected.info[TAKEN + t];
    CHECK(!run.info[t].trusted && fabs(run.info[t].gathered - info.gathered) < 1e-4);
    for (int i = 0; i < FRAME; ++i)
      CHECK(fabs(run.frames[t][i] - expected.frames[TAKEN + t][i]) < 1e-5);
  }
}
