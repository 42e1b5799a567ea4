/* The host's floating-point state neither changes nor matters. */
#include <fenv.h>
#include <float.h>

#include "support.h"

static Run uncalibrated_run(void) { /* whose error estimates are NaN */
  dro_engine_close(engine);
  engine = open_edited("", "", 2);
  const dro_settings settings = DRO_DEFAULT_SETTINGS;
  return finish(start(&settings), RUN / 2);
}

void run_tests(void) {
  const Run expected = uncalibrated_run();
  const dro_settings not_a_number = {.size = sizeof not_a_number, .tau = NAN};
  dro_rollout* rollout;

  fesetround(FE_UPWARD);
  feclearexcept(FE_ALL_EXCEPT);
  feenableexcept(FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW); /* as gfortran's -ffpe-trap does */
  const int traps = fegetexcept();
  CHECK(same_run(uncalibrated_run(), expected));
  REFUSED(dro_rollout_create(engine, &not_a_number, &rollout), "tau");
  CHECK(fegetround() == FE_UPWARD && fegetexcept() == traps && !fetestexcept(FE_ALL_EXCEPT));

  fesetround(FE_TONEAREST);
  volatile float smallest = FLT_MIN;
  CHECK(smallest / 2 > 0);
}
