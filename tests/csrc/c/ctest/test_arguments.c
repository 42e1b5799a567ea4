/* Queries, and the refusal of every argument that cannot be used. */
#include "support.h"

static void queries(void) {
  dro_engine_info info = {.size = sizeof info};
  OK(dro_engine_get_info(engine, &info));
  CHECK(info.channels == CHANNELS && info.nx == NX && info.ny == NY);
  CHECK(info.context == CONTEXT && info.future == FUTURE && info.device == device);
  CHECK(strcmp(info.backend, kind == ONNX ? "ONNX Runtime fp32" : "Triton kernels") == 0);

  const char* name;
  double mean, deviation, tau, tolerance;
  OK(dro_engine_get_channel(engine, 1, &name, &mean, &deviation));
  CHECK(strcmp(name, "φ") == 0 && mean == -3 && deviation == 2);
  OK(dro_engine_get_channel(engine, 0, NULL, NULL, NULL));
  OK(dro_engine_get_calibration(engine, DDIM_STEPS, &tau, &tolerance));
  CHECK(tau == (kind == ONNX ? 3.25 : 5) && tolerance == TOLERANCE);
  OK(dro_engine_get_calibration(engine, DDIM_STEPS + 1, &tau, &tolerance));
  CHECK(isnan(tau) && isnan(tolerance));
  OK(dro_engine_get_calibration(engine, DDIM_STEPS, NULL, NULL));
}

static void bad_engine_calls(void) {
  dro_engine* opened = engine;
  REFUSED(dro_engine_open(NULL, device, 1, &opened), "'path'");
  CHECK(opened == NULL);
  REFUSED(dro_engine_open("absent", device, 1, NULL), "'engine'");
  REFUSED(dro_engine_open("absent", device, 0, &opened), "threads");
  REFUSED(dro_engine_open("absent", -3, 1, &opened), "device");
  FAILS(dro_engine_open("absent", device, 1, &opened), DRO_BAD_ENGINE, "absent");
  FAILS(dro_engine_open(".", device, 1, &opened), DRO_BAD_ENGINE, "directory");
  FAILS(open_bytes(text(""), 1, &opened), DRO_BAD_ENGINE, "damaged");
  dro_engine_close(NULL);

  const int32_t usual = device;
  device = 4096;
  Bytes file = wrap(kind, metadata(kind), (Bytes){NULL, 0});
  seal(&file);
  CHECK(open_bytes(file, 1, &opened) == DRO_DEVICE_ERROR);
  device = usual;

  dro_engine_info info = {.size = sizeof info};
  REFUSED(dro_engine_get_info(NULL, &info), "'engine'");
  REFUSED(dro_engine_get_info(engine, NULL), "'info'");
  info.size -= 1;
  REFUSED(dro_engine_get_info(engine, &info), "sizeof");
  REFUSED(dro_engine_get_channel(NULL, 0, NULL, NULL, NULL), "'engine'");
  REFUSED(dro_engine_get_channel(engine, -1, NULL, NULL, NULL), "channel");
  REFUSED(dro_engine_get_channel(engine, CHANNELS, NULL, NULL, NULL), "channel");
  REFUSED(dro_engine_get_calibration(NULL, 1, NULL, NULL), "'engine'");
  REFUSED(dro_engine_get_calibration(engine, -1, NULL, NULL), "ddim_steps");
}

static void bad_settings(void) {
  const size_t size = sizeof(dro_settings);
  const struct {
    dro_settings settings;
    const char* words;
  } cases[] = {
      {{.size = 0}, "sizeof"},
      {{.size = size + 8}, "sizeof"},
      {{.size = size, .samples = 1}, "samples"},
      {{.size = size, .samples = -2}, "samples"},
      {{.size = size, .samples = 9}, "samples"},
      {{.size = size, .ddim_steps = -1}, "ddim_steps"},
      {{.size = size, .ddim_steps = 1001}, "ddim_steps"},
      {{.size = size, .short_windows = 3}, "short_windows"},
      {{.size = size, .short_windows = DRO_SHORT_ON}, "causal"},
      {{.size = size, .step = -1}, "step"},
      {{.size = size, .step = FUTURE + 1}, "step"},
      {{.size = size, .tau = -1}, "tau"},
      {{.size = size, .tau = NAN}, "tau"},
      {{.size = size, .step = 1, .tau = 1}, "not both"},
  };
  dro_rollout* rollout;
  for (int i = 0; i < COUNT(cases); ++i) {
    rollout = (dro_rollout*)engine;
    REFUSED(dro_rollout_create(engine, &cases[i].settings, &rollout), cases[i].words);
    CHECK(rollout == NULL);
  }
  REFUSED(dro_rollout_create(NULL, NULL, &rollout), "'engine'");
  REFUSED(dro_rollout_create(engine, NULL, NULL), "'rollout'");
  dro_rollout_destroy(NULL);
}

static void refuse_array(dro_rollout* rollout, const dro_array* array, const char* words) {
  int64_t count = -1;
  REFUSED(dro_rollout_set_context(rollout, array), words);
  REFUSED(dro_rollout_push(rollout, array), words);
  REFUSED(dro_rollout_advance(rollout, DRO_ALL_FRAMES, array, NULL, &count), words);
  CHECK(count == 0);
}

static void bad_rollout_calls_change_nothing(void) {
  dro_rollout* rollout = start(NULL);
  next(rollout, 1);
  State before = save(rollout);
  double room[CONTEXT * FRAME] = {0};
  const dro_array good = dense((float*)room, CONTEXT);
  dro_array array;
#define REFUSE(change, words) (array = good, change, refuse_array(rollout, &array, words))
  REFUSE(array.data = NULL, "'data'");
  REFUSE(array.data = (char*)room + 1, "aligned");
  REFUSE((array.data = (char*)room + 4, array.type = DRO_DOUBLE), "aligned");
  REFUSE(array.type = -1, "type");
  REFUSE(array.type = 2, "type");
  REFUSE(array.memory = -1, "memory");
  REFUSE(array.memory = 2, "memory");
  REFUSE(array.memory = DRO_DEVICE, "GPU");
  REFUSE(array.shape[0] = 0, "number of frames");
  REFUSE(array.shape[0] = -1, "number of frames");
  REFUSE(array.shape[0] = INT64_MAX, "number of frames");
  for (int axis = 1; axis < 4; ++axis) REFUSE(++array.shape[axis], "(2, 3, 5)");
  REFUSE((array.shape[2] = NY, array.shape[3] = NX), "(2, 3, 5)");
  REFUSE(array.strides[3] = 1, "strides[2]");
  REFUSE(array.strides[3] = INT64_MAX, "strides[3]");
  REFUSE(array.strides[3] = INT64_MIN, "strides[3]");
  refuse_array(rollout, NULL, "'frames'");
  refuse_array(NULL, &good, "'rollout'");

  int64_t count;
  REFUSED(dro_rollout_advance(rollout, -1, &good, NULL, &count), "until");
  REFUSED(dro_rollout_advance(rollout, 3, &good, NULL, &count), "until");
  REFUSED(dro_rollout_advance(rollout, DRO_ONE_WINDOW, &good, NULL, NULL), "'count'");
  REFUSED(dro_rollout_advance(rollout, DRO_WHILE_TRUSTED, &good, NULL, NULL), "'count'");
  array = dense(real(0), CONTEXT - 1);
  REFUSED(dro_rollout_set_context(rollout, &array), "needs 2 frames");

  const double unusable[] = {NAN, -INFINITY, 1e39};
  array = good;
  array.type = DRO_DOUBLE;
  for (int i = 0; i < COUNT(unusable); ++i) {
    room[COUNT(room) - 1] = unusable[i];
    REFUSED(dro_rollout_set_context(rollout, &array), "not finite");
    REFUSED(dro_rollout_push(rollout, &array), "not finite");
  }

  CHECK(dro_rollout_state_size(NULL) == 0);
  REFUSED(dro_rollout_save(NULL, &before, sizeof before), "'rollout'");
  REFUSED(dro_rollout_save(rollout, NULL, sizeof before), "'state'");
  REFUSED(dro_rollout_save(rollout, &before, sizeof before - 1), "bytes");
  REFUSED(dro_rollout_save(rollout, &before, sizeof before + 1), "bytes");
  REFUSED(dro_rollout_restore(NULL, &before, sizeof before), "'rollout'");
  REFUSED(dro_rollout_restore(rollout, NULL, sizeof before), "'state'");
  CHECK(same_state(save(rollout), before));
  dro_rollout_destroy(rollout);
}

void run_tests(void) {
  queries();
  bad_engine_calls();
  bad_settings();
  bad_rollout_calls_change_nothing();
}
