/* What format 2 added: the engine's own DDIM steps, and short windows. */
#include "support.h"

static void use(const char* old, const char* with) {
  dro_engine_close(engine);
  engine = open_edited(old, with, 1);
}

static void the_engine_gives_the_default_ddim_steps(void) {
  dro_settings settings = usual_settings();
  const Run expected = finish(start(&settings), RUN);
  use("\"diffusion_rollout\":3",
      "\"diffusion_rollout\":3,\"ddim_steps\":3,\"ddim_steps_fixed\":true");
  dro_engine_info info = {.size = sizeof info};
  OK(dro_engine_get_info(engine, &info));
  CHECK(info.ddim_steps == DDIM_STEPS && info.ddim_steps_fixed == 1 && info.causal == 0);
  double tolerance;
  OK(dro_engine_get_calibration(engine, 0, NULL, &tolerance));
  CHECK(tolerance == TOLERANCE);
  settings.ddim_steps = 0;
  CHECK(same_run(finish(start(&settings), RUN), expected));
  settings.ddim_steps = 10;
  dro_rollout* rollout;
  REFUSED(dro_rollout_create(engine, &settings, &rollout), "made for 3 DDIM");
}

/* Its structs ended after `id` and `backend`, and what lies past them is not ours to touch. */
static void a_program_built_for_the_first_release_runs(void) {
  dro_settings settings = usual_settings();
  settings.size = 48;
  settings.short_windows = -1;
  CHECK(same_run(finish(start(&settings), RUN), finish(start(NULL), RUN)));
  dro_engine_info info = {.size = 40, .ddim_steps = -1};
  OK(dro_engine_get_info(engine, &info));
  CHECK(info.size == 40 && info.future == FUTURE && *info.backend && info.ddim_steps == -1);
}

static void the_horizon_is_saved_and_real_frames_reset_it(void) {
  use("\"calibrations\":[{", "\"causal\":true,\"calibrations\":[{\"short_windows\":true,");
  dro_settings exact = usual_settings();
  exact.short_windows = DRO_SHORT_OFF;
  int shortened = 0;
  for (int taken = 0; taken <= FUTURE + 1; ++taken) {
    dro_rollout *rollout = start(NULL), *restored = create(NULL), *other = create(&exact);
    next(rollout, taken);
    State state = save(rollout);
    shortened += state.horizon < FUTURE;
    REFUSED(dro_rollout_restore(other, &state, sizeof state), "short windows on");
    dro_rollout_destroy(other);
    OK(dro_rollout_restore(restored, &state, sizeof state));
    CHECK(same_state(save(restored), state));
    CHECK(same_run(finish(restored, FUTURE + 1), next(rollout, FUTURE + 1)));

    push(rollout, real(0), 1);
    CHECK(save(rollout).horizon == FUTURE);
    state.horizon = taken % 2 ? 0 : FUTURE + 1;
    seal_state(&state);
    REFUSED(dro_rollout_restore(rollout, &state, sizeof state), "damaged");
    dro_rollout_destroy(rollout);
  }
  CHECK(shortened > 0);
}

void run_tests(void) {
  a_program_built_for_the_first_release_runs();
  the_engine_gives_the_default_ddim_steps();
  the_horizon_is_saved_and_real_frames_reset_it();
}
