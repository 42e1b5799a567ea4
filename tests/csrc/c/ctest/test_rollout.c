/* Advancing, pushing, trust and divergence. */
#include "support.h"

static Run whole; /* of the usual rollout, in one call */

static dro_rollout* start_with_full_steps(void) {
  dro_settings settings = usual_settings();
  settings.step = FUTURE;
  return start(&settings);
}

static void cutting_a_run_changes_nothing(void) {
  for (int piece = 1; piece <= 5; piece += 2) {
    dro_rollout* rollout = start(NULL);
    Run run = {0};
    for (int done = 0; done < RUN;) {
      done += advance(rollout, DRO_ALL_FRAMES, &run, done, piece < RUN - done ? piece : RUN - done);
    }
    CHECK(same_run(run, whole));
    dro_rollout_destroy(rollout);
  }
}

static void one_window_ends_with_the_step(void) {
  dro_rollout* rollout = start(NULL);
  Run run = {0};
  int varied = 0;
  for (int done = 0; done < RUN;) {
    const int step = whole.info[done].step, room = RUN - done;
    varied |= step != whole.info[0].step;
    const int count = advance(rollout, DRO_ONE_WINDOW, &run, done, room);
    CHECK(count == (step < room ? step : room));
    done += count;
  }
  CHECK(varied && same_run(run, whole));
  dro_rollout_destroy(rollout);

  rollout = start_with_full_steps();
  CHECK(advance(rollout, DRO_ONE_WINDOW, &run, 0, 1) == 1);
  CHECK(advance(rollout, DRO_ONE_WINDOW, &run, 0, RUN) == FUTURE - 1);
  dro_rollout_destroy(rollout);
}

static void trust_ends_and_returns_with_real_frames(void) {
  int trusted = 0;
  for (int i = 0; i < RUN; ++i) {
    const dro_frame_info info = whole.info[i];
    CHECK(info.trusted == (trusted == i && info.error_estimate < TOLERANCE));
    trusted += info.trusted;
  }
  CHECK(0 < trusted && trusted < RUN);

  dro_rollout* rollout = start(NULL);
  Run run = {0};
  CHECK(advance(rollout, DRO_WHILE_TRUSTED, &run, 0, RUN) == trusted);
  CHECK(advance(rollout, DRO_WHILE_TRUSTED, &run, trusted, 1) == 0);
  CHECK(run.frames[trusted][0] == 0 && run.info[trusted].step == 0);
  advance(rollout, DRO_ALL_FRAMES, &run, trusted, RUN - trusted);
  CHECK(same_run(run, whole));
  push(rollout, real(5), 1);
  CHECK(advance(rollout, DRO_WHILE_TRUSTED, &run, 0, 1) == 1);
  CHECK(run.info[0].gathered == run.info[0].uncertainty);
  dro_rollout_destroy(rollout);
}

static void without_a_calibration_nothing_is_trusted(void) {
  dro_rollout* rollout;
  OK(dro_rollout_create(engine, NULL, &rollout));
  push(rollout, real(0), CONTEXT);
  Run run;
  CHECK(advance(rollout, DRO_WHILE_TRUSTED, &run, 0, RUN) == 0);
  run = finish(rollout, 1);
  CHECK(run.info[0].step == FUTURE && !run.info[0].trusted && isnan(run.info[0].error_estimate));

  const dro_settings stated = {.size = sizeof stated, .samples = 2, .ddim_steps = 10};
  CHECK(same_run(finish(start(&stated), 1), run));
}

static void settings_matter(void) {
  dro_settings changed[] = {usual_settings(), usual_settings(), usual_settings(), usual_settings()};
  changed[0].seed += UINT64_C(1) << 32;
  changed[1].id += UINT64_C(1) << 32;
  changed[2].samples = 3;
  changed[3].tau = 1e-9;
  const Run usual = finish(start(NULL), FUTURE);
  for (int i = 0; i < COUNT(changed); ++i)
    CHECK(!same_run(finish(start(&changed[i]), FUTURE), usual));
}

static void pushes_build_the_first_context(void) {
  dro_rollout* rollout = create(NULL);
  float frame[FRAME];
  const dro_array output = dense(frame, 1);
  REFUSED(dro_rollout_advance(rollout, DRO_ALL_FRAMES, &output, NULL, NULL), "has 0 of the 2");
  push(rollout, real(0), 1);
  REFUSED(dro_rollout_advance(rollout, DRO_ALL_FRAMES, &output, NULL, NULL), "has 1 of the 2");
  push(rollout, real(1), 1);
  CHECK(same_run(finish(rollout, RUN), whole));

  /* Frames beyond the first context move the start, however they are grouped. */
  for (int first = 1; first < 5; ++first) {
    rollout = create(NULL);
    push(rollout, real(0), first);
    push(rollout, real(first), 5 - first);
    const State state = save(rollout);
    CHECK(state.start == 5 - CONTEXT);
    CHECK(memcmp(state.frames, real(5 - CONTEXT), sizeof(float[CONTEXT][FRAME])) == 0);
    dro_rollout_destroy(rollout);
  }
}

static void a_push_follows_the_last_frame_handed_over(void) {
  for (int taken = 1; taken <= FUTURE + 1; ++taken) {
    for (int pushed = 1; pushed <= CONTEXT + 1; ++pushed) {
      dro_rollout *rollout = start_with_full_steps(), *told = start_with_full_steps();
      Run seen = next(rollout, taken);
      push(rollout, real(9), pushed);
      push(told, (float*)seen.frames, taken);
      push(told, real(9), pushed);
      CHECK(save(rollout).start == (uint32_t)(taken + pushed));
      CHECK(same_run(finish(rollout, FUTURE), finish(told, FUTURE)));
    }
  }
}

static void set_context_starts_afresh_from_the_last_frames(void) {
  dro_rollout* rollout = start(NULL);
  next(rollout, 5);
  float frames[CONTEXT + 1][FRAME] = {{NAN}};
  memcpy(&frames[1], real(0), sizeof(float[CONTEXT][FRAME]));
  const dro_array array = dense((float*)frames, CONTEXT + 1);
  OK(dro_rollout_set_context(rollout, &array));
  CHECK(same_run(finish(rollout, RUN), whole));
}

static void divergence_stops_at_its_frame_until_a_push(void) {
  dro_rollout *rollout = start_with_full_steps(), *restored = start_with_full_steps();
  float huge[FRAME] = {3e38f}; /* infinite once normalised, which spoils the second frame */
  push(rollout, huge, 1);
  Run run = {0};
  const dro_array output = dense((float*)run.frames, RUN);
  int64_t count;
  FAILS(dro_rollout_advance(rollout, DRO_ALL_FRAMES, &output, run.info, &count), DRO_DIVERGED,
        "frame 2");
  CHECK(count == 1 && run.info[0].step == FUTURE && run.frames[1][0] == 0);

  const State state = save(rollout);
  OK(dro_rollout_restore(restored, &state, sizeof state));
  for (int32_t until = DRO_ALL_FRAMES; until <= DRO_WHILE_TRUSTED; ++until) {
    FAILS(dro_rollout_advance(restored, until, &output, NULL, &count), DRO_DIVERGED, "frame 2");
    CHECK(count == 0);
  }
  push(rollout, real(4), 1);
  push(restored, real(4), 1);
  CHECK(same_run(finish(rollout, FUTURE), finish(restored, FUTURE)));
}

static void rollouts_outlive_their_engine(void) {
  dro_rollout* rollout = start(NULL);
  dro_engine_close(engine);
  engine = NULL;
  CHECK(same_run(finish(rollout, RUN), whole));
}

void run_tests(void) {
  whole = finish(start(NULL), RUN);
  cutting_a_run_changes_nothing();
  one_window_ends_with_the_step();
  trust_ends_and_returns_with_real_frames();
  without_a_calibration_nothing_is_trusted();
  settings_matter();
  pushes_build_the_first_context();
  a_push_follows_the_last_frame_handed_over();
  set_context_starts_afresh_from_the_last_frames();
  divergence_stops_at_its_frame_until_a_push();
  rollouts_outlive_their_engine();
}
