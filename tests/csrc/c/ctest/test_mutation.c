/* Seeded damage to every file that our own code parses gives a status, never a crash. */
#include "support.h"

enum { MUTANTS = 500 };
/* The stand-in driver takes this for the PTX of the core's own kernels. */
static const Bytes cubin = {".version 8.0 begin_window", 25};

static size_t below(size_t limit) {
  static uint64_t state = 1;
  state = state * 6364136223846793005u + 1442695040888963407u;
  return (state >> 33) % limit;
}

/* Changes one place among the first `reach` bytes. */
static void mutate(Bytes* bytes, size_t reach) {
  static const char* const tokens[] = {"0",
                                       "-1",
                                       "7",
                                       "0.5",
                                       "257",
                                       "65537",
                                       "4294967296",
                                       "1e39",
                                       "1e999",
                                       "1e-60",
                                       "[]",
                                       "{}",
                                       "\"x\"",
                                       "null",
                                       "true",
                                       "\\u",
                                       "\"\\ud800\"",
                                       "[[[[",
                                       "\377\377\377\377\17"};
  const size_t at = below(reach), left = bytes->size - at, span = 1 + below(left < 16 ? left : 16);
  const char* token = tokens[below(COUNT(tokens))];
  const size_t number = at + strcspn(bytes->data + at, "0123456789");
  switch (below(6)) {
    case 0:
      bytes->data[at] ^= (char)(1 << below(8));
      break;
    case 1:
      splice(bytes, at, span, "", 0);
      break;
    case 2:
      splice(bytes, at, 0, bytes->data + at, span);
      break;
    case 3:
      splice(bytes, at, 0, token, strlen(token));
      break;
    default:
      splice(bytes, number, strspn(bytes->data + number, "0123456789."), token, strlen(token));
  }
}

/* Whether the file got past our parser. A plan then stops for want of its TensorRT. */
static int parses(Kind container, Bytes file) {
  dro_engine* opened;
  const dro_status status = open_bytes(file, 1, &opened);
  if (status != DRO_OK) {
    CHECK((status == DRO_BAD_ENGINE || status == DRO_DEVICE_ERROR) && !opened);
    return container == PLAN &&
           (status == DRO_DEVICE_ERROR || strstr(dro_last_error(), "TensorRT"));
  }
  /* A changed launch is changed GPU code, which nothing can make safe to run. */
  dro_rollout* rollout;
  if (container == ONNX && dro_rollout_create(opened, NULL, &rollout) == DRO_OK) {
    float frame[FRAME];
    const dro_array context = dense(real(0), RUN), output = dense(frame, 1);
    CHECK(dro_rollout_set_context(rollout, &context) != DRO_INTERNAL_ERROR);
    CHECK(dro_rollout_advance(rollout, DRO_ALL_FRAMES, &output, NULL, NULL) != DRO_INTERNAL_ERROR);
    dro_rollout_destroy(rollout);
  }
  dro_engine_close(opened);
  return 1;
}

/* A plan's checksum covers its metadata alone. */
static Bytes sealed(Kind container, Bytes json) {
  if (container == PLAN) seal(&json);
  Bytes file = wrap(container, json, cubin);
  if (container != PLAN) seal(&file);
  return file;
}

static Bytes copy_of(const void* data, size_t size) {
  Bytes copy = {NULL, 0};
  splice(&copy, 0, 0, data, size);
  return copy;
}

static void the_checksum_catches_all_damage(Kind container) {
  const Bytes good = sealed(container, metadata(container));
  CHECK(parses(container, copy_of(good.data, good.size)));
  const char* entry = memmem(good.data, good.size, "checksum", 8);
  const size_t entry_size = strchr(entry, ',') - entry;
  for (size_t size = 0; size < good.size; ++size)
    CHECK(!parses(container, copy_of(good.data, size)));
  for (int i = 0; i < MUTANTS; ++i) {
    Bytes file = copy_of(good.data, good.size);
    mutate(&file, file.size);
    /* It cannot guard its own name, which is optional, nor what lies outside a plan's metadata. */
    const size_t skipped = container == PLAN ? 4 : 0;
    const int guarded = memmem(file.data, file.size, entry - 1, entry_size + 1) &&
                        !memmem(file.data, file.size, good.data + skipped, good.size - skipped);
    CHECK(!parses(container, file) || !guarded);
  }
  free(good.data);
}

static void resealed_metadata_reaches_the_parser(Kind container) {
  int parsed = 0;
  for (int i = 0; i < MUTANTS; ++i) {
    Bytes json = metadata(container);
    /* The stand-in GPU reads only the first of the targets in dit.kernels. */
    const char* unread = strstr(json.data, "\"sm_75");
    mutate(&json, unread ? (size_t)(unread - json.data) : json.size);
    parsed += parses(container, sealed(container, json));
  }
  CHECK(MUTANTS / 50 < parsed && parsed < MUTANTS);
}

static void a_container_with_no_checksum_reaches_the_parser(Kind container) {
  int parsed = 0;
  for (int i = 0; i < MUTANTS; ++i) {
    Bytes json = metadata(container);
    replace(&json, "\"checksum\":\"crc32:00000000\",", "");
    Bytes file = wrap(container, json, cubin);
    for (size_t changes = 1 + below(2); changes > 0; --changes) mutate(&file, file.size);
    parsed += parses(container, file);
  }
  CHECK(MUTANTS / 100 < parsed && parsed < MUTANTS);
}

static void deep_nesting_is_refused(void) {
  Bytes json = text("{\"diffusion_rollout\":");
  while (json.size < 1 << 20) splice(&json, json.size, 0, json.data, json.size);
  CHECK(!parses(PLAN, json));
}

static void saved_states(void) {
  dro_settings settings = usual_settings();
  settings.step = FUTURE;
  dro_rollout* rollout = start(&settings);
  next(rollout, 1);
  const State good = save(rollout);
  for (size_t i = 0; i < sizeof good; ++i) {
    Bytes state = copy_of(&good, i);
    CHECK(dro_rollout_restore(rollout, state.data, state.size) == DRO_INVALID_INPUT);
    splice(&state, 0, i, &good, sizeof good);
    state.data[i] ^= (char)(1 << below(8));
    CHECK(dro_rollout_restore(rollout, state.data, state.size) == DRO_INVALID_INPUT);
    free(state.data);
  }
  CHECK(same_state(save(rollout), good));

  /* Windows are slow on the stand-in driver. */
  const int mutants = device == DRO_CPU ? 4 * MUTANTS : MUTANTS / 10;
  int restored = 0;
  for (int i = 0; i < mutants; ++i) {
    State state = good;
    const int32_t values[] = {-1, 0, 1, 2, 3, 4, 5, INT32_MAX, INT32_MIN, 0x7F800000};
    const size_t first = below(2) ? offsetof(State, start) : 0;
    const size_t words = first ? 5 : sizeof state / 4;
    for (size_t changes = 1 + below(3); changes > 0; --changes) {
      const size_t at = first + 4 * below(words);
      memcpy((char*)&state + at, &values[below(COUNT(values))], 4);
    }
    seal_state(&state);
    if (dro_rollout_restore(rollout, &state, sizeof state) != DRO_OK) continue;
    ++restored;
    Run run;
    const dro_array output = dense((float*)run.frames, FUTURE + 1);
    CHECK(dro_rollout_advance(rollout, DRO_ALL_FRAMES, &output, run.info, NULL) !=
          DRO_INTERNAL_ERROR);
    push(rollout, real(0), 1);
    save(rollout);
  }
  CHECK(mutants / 10 < restored && restored < mutants);
  dro_rollout_destroy(rollout);
}

void run_tests(void) {
  const Kind containers[] = {kind, PLAN};
  for (int i = 0; i < COUNT(containers); ++i) {
    the_checksum_catches_all_damage(containers[i]);
    resealed_metadata_reaches_the_parser(containers[i]);
    a_container_with_no_checksum_reaches_the_parser(containers[i]);
  }
  deep_nesting_is_refused();
  saved_states();
}
