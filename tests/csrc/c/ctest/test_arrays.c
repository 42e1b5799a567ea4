/* Host arrays of any type and layout give the same frames, and nothing around them is written. */
#include "layouts.h"

static void in_and_out(dro_rollout* rollout, const Layout* layout, int32_t type,
                       const Room* expected) {
  Room room = lay_out(layout, type, real(0));
  const dro_array array = describe(layout, type, &room);
  OK(dro_rollout_set_context(rollout, &array));
  room = lay_out(layout, type, NULL);
  OK(dro_rollout_advance(rollout, DRO_ALL_FRAMES, &array, NULL, NULL));
  CHECK(memcmp(&room, expected, sizeof room) == 0);
}

static void a_single_frame_needs_no_time_stride(void) {
  dro_rollout *strided = start(NULL), *plain = start(NULL);
  Room room = lay_out(&layouts[1], DRO_DOUBLE, real(7));
  dro_array array = describe(&layouts[1], DRO_DOUBLE, &room);
  array.shape[0] = 1;
  array.strides[0] = 0;
  OK(dro_rollout_push(strided, &array));
  push(plain, real(7), 1);
  CHECK(same_run(finish(strided, 2), finish(plain, 2)));
}

void run_tests(void) {
  for_each_layout(in_and_out);
  a_single_frame_needs_no_time_stride();
}
