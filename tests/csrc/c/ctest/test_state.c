/* Saving and restoring. */
#include "support.h"

static void a_restored_rollout_goes_on_bit_for_bit(const dro_settings* settings) {
  dro_rollout* restored = create(settings); /* which each round leaves in another state */
  for (int taken = 0; taken <= FUTURE + 1; ++taken) {
    dro_rollout* rollout = start(settings);
    next(rollout, taken);
    const State state = save(rollout);
    OK(dro_rollout_restore(restored, &state, sizeof state));
    CHECK(same_state(save(restored), state));
    CHECK(same_run(next(restored, FUTURE + 1), next(rollout, FUTURE + 1)));
    CHECK(same_state(save(restored), save(rollout)));
    dro_rollout_destroy(rollout);
  }
  dro_rollout_destroy(restored);
}

static void a_push_may_follow_a_restore(const dro_settings* settings) {
  for (int taken = 0; taken < FUTURE; ++taken) {
    dro_rollout *rollout = start(settings), *restored = create(settings);
    next(rollout, 1);
    const State state = save(rollout);
    OK(dro_rollout_restore(restored, &state, sizeof state));
    next(rollout, taken);
    next(restored, taken);
    push(rollout, real(6), 1);
    push(restored, real(6), 1);
    CHECK(same_run(finish(restored, 2), finish(rollout, 2)));
  }
}

static void an_unfinished_context_is_kept(void) {
  for (int held = 0; held < CONTEXT; ++held) {
    dro_rollout *rollout = create(NULL), *restored = start(NULL);
    if (held) push(rollout, real(0), held);
    char unaligned[sizeof(State) + 1];
    OK(dro_rollout_save(rollout, unaligned + 1, sizeof(State)));
    dro_rollout_destroy(rollout);
    next(restored, 1);
    OK(dro_rollout_restore(restored, unaligned + 1, sizeof(State)));
    push(restored, real(held), CONTEXT - held);
    CHECK(same_run(finish(restored, 2), finish(start(NULL), 2)));
  }
}

static void refuse(dro_rollout* rollout, const State* state, const char* words) {
  const size_t size = dro_rollout_state_size(rollout);
  char *before = malloc(size), *after = malloc(size);
  OK(dro_rollout_save(rollout, before, size));
  REFUSED(dro_rollout_restore(rollout, state, sizeof *state), words);
  OK(dro_rollout_save(rollout, after, size));
  CHECK(memcmp(before, after, size) == 0);
  free(before);
  free(after);
  dro_rollout_destroy(rollout);
}

static void other_settings_are_refused(const State* state) {
  dro_settings changed[6];
  for (int i = 0; i < COUNT(changed); ++i) changed[i] = usual_settings();
  changed[0].seed += 1;
  changed[1].id += 1;
  changed[2].samples = 3;
  changed[3].ddim_steps += 1;
  changed[4].step = 2;
  changed[5].tau = 1;
  for (int i = 0; i < COUNT(changed); ++i) refuse(start(&changed[i]), state, "settings");
}

static void other_models_are_refused(const State* state) {
  const char* edits[][2] = {{"[3,5]", "[5,3]"}, {"[3,5]", "[3,6]"}, {"[0.25,2]", "[0.25,3]"}};
  dro_engine* usual = engine;
  for (int i = 0; i < COUNT(edits); ++i) {
    engine = open_edited(edits[i][0], edits[i][1], 1);
    refuse(create(NULL), state, "another model");
    dro_engine_close(engine);
  }
  engine = usual;
}

static void damage_is_refused(const State* good) {
  State state;
#define REFUSE(change, words) \
  (state = *good, change, seal_state(&state), refuse(start(NULL), &state, words))
  REFUSE(state.magic[0] = 'd', "not a saved rollout");
  REFUSE(state.format = 3, "format 3");
  REFUSE(state.withheld = 7, "damaged");
  REFUSE(state.info[0].trusted = -1, "damaged");
  REFUSE(state.probe[7] = 0.01f, "another model");
  REFUSE(state.held = -1, "damaged");
  REFUSE(state.held = CONTEXT + 1, "damaged");
  REFUSE((state.held = CONTEXT - 1, state.waiting = 1), "damaged");
  REFUSE(state.waiting = FUTURE + 1, "damaged");
  REFUSE(state.finite = -1, "damaged");
  REFUSE(state.finite = state.waiting + 1, "damaged");
}

void run_tests(void) {
  dro_settings full_steps = usual_settings();
  full_steps.step = FUTURE;
  a_restored_rollout_goes_on_bit_for_bit(NULL);
  a_restored_rollout_goes_on_bit_for_bit(&full_steps);
  a_push_may_follow_a_restore(&full_steps);
  an_unfinished_context_is_kept();

  dro_rollout* rollout = start(NULL);
  next(rollout, 1);
  const State state = save(rollout);
  dro_rollout_destroy(rollout);
  other_settings_are_refused(&state);
  other_models_are_refused(&state);
  damage_is_refused(&state);
}
