/* A plan that cannot run here is refused before TensorRT is asked to load it. */
#include "support.h"

int32_t getInferLibMajorVersion(void), getInferLibMinorVersion(void);
int32_t getInferLibPatchVersion(void), getInferLibBuildVersion(void);

static dro_status open_plan(const char* version, const char* old, const char* with) {
  Bytes json = metadata(PLAN);
  replace(&json, "0.0.0.0", version);
  replace(&json, old, with);
  seal(&json);
  dro_engine* opened;
  return open_bytes(wrap(PLAN, json, (Bytes){NULL, 0}), 1, &opened);
}

void run_tests(void) {
  char version[64];
  snprintf(version, sizeof version, "%d.%d.%d.%d", getInferLibMajorVersion(),
           getInferLibMinorVersion(), getInferLibPatchVersion(), getInferLibBuildVersion());
  FAILS(open_plan("10.1.2.3", "", ""), DRO_BAD_ENGINE, "needs TensorRT 10.1.2.3");
  FAILS(open_plan(version, "sm_90", "sm_80"), DRO_BAD_ENGINE, "built for sm_80");
  FAILS(open_plan("1.7", ":\"tensorrt\"", ":\"tensorrt_rtx\""), DRO_BAD_ENGINE, "TensorRT-RTX");
  FAILS(open_plan(version, "\"tensorrt\":", "\"other\":"), DRO_BAD_ENGINE, "what built it");
  device = DRO_CPU;
  FAILS(open_plan(version, "", ""), DRO_DEVICE_ERROR, "GPU only");
}
