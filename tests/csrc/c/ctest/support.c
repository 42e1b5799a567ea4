#include "support.h"

#include <unistd.h>

int32_t device;
Kind kind;
dro_engine* engine;
static float real_frames[2 * RUN * FRAME];

/* LeakSanitizer asks for these. ONNX Runtime loses 32 bytes, once, as it identifies the CPU. */
const char* __lsan_default_suppressions(void) { return "leak:cpuinfo_x86_linux_init"; }
const char* __lsan_default_options(void) { return "print_suppressions=0"; }

void fail(const char* file, int line, const char* condition) {
  fprintf(stderr, "%s:%d: %s\nThe last error was: %s\n", file, line, condition, dro_last_error());
  _exit(1);
}

dro_status open_bytes(Bytes file, int32_t threads, dro_engine** opened) {
  char path[] = "engine-XXXXXX";
  const int descriptor = mkstemp(path);
  CHECK(write(descriptor, file.data, file.size) == (ssize_t)file.size);
  close(descriptor);
  free(file.data);
  const dro_status status = dro_engine_open(path, device, threads, opened);
  unlink(path);
  return status;
}

dro_engine* open_edited(const char* old, const char* with, int32_t threads) {
  Bytes json = metadata(kind), cubin = kind == KERNELS ? read_file(WINDOW_KERNELS) : text("");
  replace(&json, old, with);
  Bytes file = wrap(kind, json, cubin);
  free(cubin.data);
  seal(&file);
  dro_engine* opened;
  const dro_status status = open_bytes(file, threads, &opened);
  if (status == DRO_DEVICE_ERROR && !engine) {
    puts(dro_last_error());
    exit(77); /* ctest takes it for a skip where the GPU is a real one */
  }
  OK(status);
  return opened;
}

dro_settings usual_settings(void) {
  dro_settings settings = DRO_DEFAULT_SETTINGS;
  settings.ddim_steps = DDIM_STEPS;
  settings.seed = 1;
  return settings;
}

dro_rollout* create(const dro_settings* settings) {
  const dro_settings usual = usual_settings();
  dro_rollout* rollout;
  OK(dro_rollout_create(engine, settings ? settings : &usual, &rollout));
  return rollout;
}

dro_rollout* start(const dro_settings* settings) {
  dro_rollout* rollout = create(settings);
  const dro_array context = dense(real(0), CONTEXT);
  OK(dro_rollout_set_context(rollout, &context));
  return rollout;
}

dro_array dense(float* data, int64_t frames) {
  return (dro_array){.data = data, .shape = {frames, CHANNELS, NX, NY}};
}

float* real(int first) { return real_frames + first * FRAME; }

void push(dro_rollout* rollout, float* frames, int count) {
  const dro_array array = dense(frames, count);
  OK(dro_rollout_push(rollout, &array));
}

int advance(dro_rollout* rollout, int32_t until, Run* run, int first, int count) {
  const dro_array frames = dense((float*)run->frames + first * FRAME, count);
  int64_t written = -1;
  OK(dro_rollout_advance(rollout, until, &frames, run->info + first, &written));
  return (int)written;
}

Run next(dro_rollout* rollout, int count) {
  Run run = {0};
  if (count) CHECK(advance(rollout, DRO_ALL_FRAMES, &run, 0, count) == count);
  return run;
}

Run finish(dro_rollout* rollout, int count) {
  const Run run = next(rollout, count);
  dro_rollout_destroy(rollout);
  return run;
}

int same_run(Run one, Run other) { return memcmp(&one, &other, sizeof one) == 0; }

State save(dro_rollout* rollout) {
  State state;
  CHECK(dro_rollout_state_size(rollout) == sizeof state);
  OK(dro_rollout_save(rollout, &state, sizeof state));
  return state;
}

int same_state(State one, State other) { return memcmp(&one, &other, sizeof one) == 0; }

void seal_state(State* state) { state->checksum = checksum(state, offsetof(State, checksum)); }

int main(int count, char** arguments) {
  CHECK(count == 2);
  device = strcmp(arguments[1], "cpu") == 0 ? DRO_CPU : 0;
  kind = device == DRO_CPU ? ONNX : KERNELS;
  for (int i = 0; i < COUNT(real_frames); ++i) {
    real_frames[i] = (float)(i * 389 % 1009) / 1024 - (i / (NX * NY) % CHANNELS ? 3.5f : 0);
  }
  unsetenv("ORT_DISABLE_TELEMETRY");
  engine = open_edited("", "", 1);
  CHECK(kind != ONNX || getenv("ORT_DISABLE_TELEMETRY"));
  run_tests();
  dro_engine_close(engine);
  return 0;
}
