/* The hindcast, and the reasons for which trust is withheld. */
#include <sys/wait.h>
#include <unistd.h>

#include "support.h"

static int32_t reason_of(const dro_rollout* rollout, const char* words) {
  int32_t reason;
  const char* text;
  OK(dro_rollout_get_withheld(rollout, &reason, &text));
  CHECK(strstr(text, words));
  return reason;
}

/* On an engine with this edit: the usual frames, none of them trusted, also after a restore. */
static void check_untrusted(const char* old, const char* with, int32_t reason, const char* words) {
  const Run usual = finish(start(NULL), RUN);
  dro_engine* first = engine;
  engine = open_edited(old, with, 1);
  dro_rollout *rollout = start(NULL), *restored = create(NULL);
  const State fresh = save(rollout);
  Run run;
  CHECK(advance(rollout, DRO_WHILE_TRUSTED, &run, 0, RUN) == 0);
  CHECK(reason_of(rollout, words) == reason);
  const State states[] = {fresh, save(rollout)};
  for (int i = 0; i < COUNT(states); ++i) {
    OK(dro_rollout_restore(restored, &states[i], sizeof(State)));
    run = next(restored, RUN);
    CHECK(memcmp(run.frames, usual.frames, sizeof run.frames) == 0);
    for (int t = 0; t < RUN; ++t) CHECK(!run.info[t].trusted);
    CHECK(reason_of(restored, words) == reason);
  }
  dro_rollout_destroy(rollout);
  dro_rollout_destroy(restored);
  dro_engine_close(engine);
  engine = first;
}

static void pushed_frames_are_hindcast_too(void) {
  dro_rollout* rollout = start(NULL);
  Run run;
  CHECK(advance(rollout, DRO_WHILE_TRUSTED, &run, 0, RUN) > 0);
  CHECK(reason_of(rollout, "tolerance") == DRO_WITHHELD_UNCERTAIN);

  /* Beside so faint a frame, any miss is beyond the limit. */
  float faint[FRAME];
  for (int i = 0; i < FRAME; ++i) faint[i] = 1e-12f;
  push(rollout, faint, 1);
  CHECK(advance(rollout, DRO_WHILE_TRUSTED, &run, 0, RUN) == 0);
  CHECK(reason_of(rollout, "hindcast") == DRO_WITHHELD_HINDCAST);
  CHECK(isinf(next(rollout, 1).info[0].gathered));

  push(rollout, real(0), CONTEXT);
  CHECK(reason_of(rollout, "") == DRO_WITHHELD_NONE);
  CHECK(advance(rollout, DRO_WHILE_TRUSTED, &run, 0, RUN) > 0);
  REFUSED(dro_rollout_get_withheld(NULL, NULL, NULL), "'rollout'");
  dro_rollout_destroy(rollout);
}

static void a_forked_child_runs_on_the_cpu_and_is_told_why_not_on_a_gpu(void) {
  dro_rollout* rollout = start(NULL);
  const Run expected = finish(start(NULL), RUN);
  const pid_t child = fork();
  if (child == 0) {
    Run run;
    const dro_array array = dense(run.frames[0], RUN);
    const dro_status status = dro_rollout_advance(rollout, DRO_ALL_FRAMES, &array, NULL, NULL);
    _exit(kind == ONNX ? status || memcmp(run.frames, expected.frames, sizeof run.frames)
                       : status != DRO_DEVICE_ERROR || !strstr(dro_last_error(), "forked"));
  }
  int status;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
  dro_rollout_destroy(rollout);
}

void run_tests(void) {
  check_untrusted("[1e6,", "[1e-6,", DRO_WITHHELD_HINDCAST, "hindcast");
  check_untrusted("hindcast_limits", "unknown", DRO_WITHHELD_OLD_CALIBRATION, "calibrate it again");
  check_untrusted("error_gain", "unknown", DRO_WITHHELD_UNCALIBRATED, "not been calibrated");
  pushed_frames_are_hindcast_too();
  a_forked_child_runs_on_the_cpu_and_is_told_why_not_on_a_gpu();
}
