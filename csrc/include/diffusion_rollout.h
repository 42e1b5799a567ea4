/* diffusion-rollout's C interface: adaptive rollouts of a diffusion-model PDE surrogate.
 *
 *   dro_engine* engine;
 *   dro_rollout* rollout;
 *   dro_array past = {.data = context, .shape = {4, 1, 64, 64}};
 *   dro_array future = {.data = frames, .shape = {97, 1, 64, 64}};
 *   dro_frame_info info[97];
 *   if (dro_engine_open("dit.onnx", DRO_DEFAULT_DEVICE, 1, &engine) ||
 *       dro_rollout_create(engine, NULL, &rollout) ||
 *       dro_rollout_set_context(rollout, &past) ||
 *       dro_rollout_advance(rollout, DRO_ALL_FRAMES, &future, info, NULL))
 *     fprintf(stderr, "%s\n", dro_last_error());
 *
 * Threads: any number may share an engine. One at a time may use a rollout.
 * Every call has finished its work when it returns, and leaves the current CUDA device and the
 * floating-point state as they were.
 * Nothing here prints, exits or throws. A call that refuses its arguments changes nothing.
 */
#ifndef DIFFUSION_ROLLOUT_H
#define DIFFUSION_ROLLOUT_H

#include <stddef.h>
#include <stdint.h>

#define DRO_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef enum dro_status {
  DRO_OK = 0,
  DRO_INVALID_INPUT = 1, /* an argument, a frame or a saved state cannot be used */
  DRO_BAD_ENGINE = 2,    /* the file is damaged, or cannot run in this build or on this GPU */
  DRO_DEVICE_ERROR = 3,  /* the GPU or its driver is missing, or has failed */
  DRO_OUT_OF_MEMORY = 4,
  DRO_DIVERGED = 5, /* the next frame is not finite; push real frames to go on */
  DRO_INTERNAL_ERROR = 6
} dro_status;

/* The cause of this thread's last failure. It stays valid until this thread's next one. */
DRO_API const char* dro_last_error(void);
DRO_API const char* dro_version(void);

/* Engines hold the weights. Only dit.onnx on a GPU copies them for each rollout. */

typedef struct dro_engine dro_engine;

enum { DRO_CPU = -1, DRO_DEFAULT_DEVICE = -2 /* the CPU for dit.onnx, and otherwise GPU 0 */ };

/* `device` is a CUDA ordinal or one of the above. A rollout on the CPU uses up to `threads`
 * threads at a time, the caller's among them. On failure `*engine` is NULL. The first dit.onnx to
 * be opened sets ORT_DISABLE_TELEMETRY=1 in the environment, unless it is set already. */
DRO_API dro_status dro_engine_open(const char* path, int32_t device, int32_t threads,
                                   dro_engine** engine);
/* Its rollouts keep working. NULL is allowed. */
DRO_API void dro_engine_close(dro_engine* engine);

typedef struct dro_engine_info {
  size_t size; /* set this to sizeof(dro_engine_info) */
  int32_t channels, nx, ny;
  int32_t context, future;  /* C and F */
  int32_t device;           /* a CUDA ordinal, or DRO_CPU */
  const char* backend;      /* valid while the engine is open */
  int32_t ddim_steps;       /* the default S */
  int32_t ddim_steps_fixed; /* 1 if the model was made for that S alone, else 0 */
  int32_t causal;           /* 1 if windows can stop short, else 0 */
} dro_engine_info;

DRO_API dro_status dro_engine_get_info(const dro_engine* engine, dro_engine_info* info);
/* A channel's name (UTF-8, valid while the engine is open), and the mean and standard deviation of
 * its training data. Any of the three may be NULL. */
DRO_API dro_status dro_engine_get_channel(const dro_engine* engine, int32_t index,
                                          const char** name, double* mean, double* deviation);
/* The τ for this many DDIM steps (0 for the engine's), and the relative error up to which frames
 * are trusted. Both are NaN if the engine is not calibrated for it, and the tolerance is 0 if its
 * calibration trusts nothing. Either may be NULL. Where a fixed step beat that τ in calibration, a
 * rollout takes the step unless it is given the τ. */
DRO_API dro_status dro_engine_get_calibration(const dro_engine* engine, int32_t ddim_steps,
                                              double* tau, double* tolerance);

/* Arrays are the host's own, as they lie in memory. */

enum { DRO_FLOAT = 0, DRO_DOUBLE = 1 };
enum { DRO_HOST = 0, DRO_DEVICE = 1 /* on the engine's GPU */ };

/* Frames in physical units. Element (t, c, x, y) is at
 * data[t * strides[0] + c * strides[1] + x * strides[2] + y * strides[3]]. */
typedef struct dro_array {
  void* data;
  int32_t type, memory;
  int64_t shape[4];   /* time, channel, x, y */
  int64_t strides[4]; /* in elements; all 0 for dense C order */
  void* stream;       /* for DRO_DEVICE, the cudaStream_t whose work on the array comes first */
} dro_array;

/* Rollouts hold one trajectory each. */

typedef struct dro_rollout dro_rollout;

/* Whether a causal engine predicts fewer than F frames after small steps. */
enum { DRO_SHORT_AS_CALIBRATED = 0, DRO_SHORT_ON = 1, DRO_SHORT_OFF = 2 };

typedef struct dro_settings {
  size_t size;           /* sizeof(dro_settings) */
  int32_t samples;       /* K, or 0 for 2 */
  int32_t ddim_steps;    /* S, or 0 for the engine's */
  int32_t step;          /* a fixed step, or 0 to follow τ */
  double tau;            /* or 0 for the calibrated rule; with none, every step is F */
  uint64_t seed, id;     /* which together name the noise */
  int32_t short_windows; /* one of the above */
} dro_settings;

#define DRO_DEFAULT_SETTINGS {sizeof(dro_settings), 0, 0, 0, 0.0, 0, 0, 0}

/* Allocates all that the rollout will need. `settings` may be NULL. On failure `*rollout` is NULL.
 */
DRO_API dro_status dro_rollout_create(const dro_engine* engine, const dro_settings* settings,
                                      dro_rollout** rollout);
/* NULL is allowed. */
DRO_API void dro_rollout_destroy(dro_rollout* rollout);

/* Starts afresh from the last C of these real frames. */
DRO_API dro_status dro_rollout_set_context(dro_rollout* rollout, const dro_array* frames);
/* Appends real frames, such as a solver's, after the last frame that was pushed or handed over.
 * Trust starts anew from them, with a hindcast in the next advance. A new rollout can advance once
 * it has C frames. */
DRO_API dro_status dro_rollout_push(dro_rollout* rollout, const dro_array* frames);

typedef struct dro_frame_info {
  float uncertainty;    /* the norm of the samples' standard deviation, in normalised units */
  float gathered;       /* the uncertainty gathered since the last real frame */
  float error_estimate; /* relative L2 of the worst field; NaN without a trust fit */
  int32_t step;         /* the size of the step that accepted the frame */
  int32_t trusted;      /* 1 or 0 */
} dro_frame_info;

enum {
  DRO_ALL_FRAMES = 0,   /* fill the array */
  DRO_ONE_WINDOW = 1,   /* stop where the current window's accepted frames end */
  DRO_WHILE_TRUSTED = 2 /* stop before the first frame that is not trusted */
};

/* Hands over the next predicted frames, at most frames->shape[0] of them, as `until` says. How a
 * run is cut into calls changes nothing: frames that were accepted and not asked for come next.
 * `info` has room for shape[0] entries. `count` is told how many frames were written, also on
 * failure. Either may be NULL, but `count` only with DRO_ALL_FRAMES. */
DRO_API dro_status dro_rollout_advance(dro_rollout* rollout, int32_t until, const dro_array* frames,
                                       dro_frame_info* info, int64_t* count);

enum {
  DRO_WITHHELD_NONE = 0,
  DRO_WITHHELD_UNCERTAIN = 1,       /* the estimated error has reached the tolerance */
  DRO_WITHHELD_HINDCAST = 2,        /* the real frames do not evolve as the model expects */
  DRO_WITHHELD_OUT_OF_RANGE = 3,    /* the context lies far outside the training data */
  DRO_WITHHELD_UNCALIBRATED = 4,    /* the engine has no trust fit for these DDIM steps */
  DRO_WITHHELD_OLD_CALIBRATION = 5, /* an earlier release calibrated the engine */
  DRO_WITHHELD_OLD_RUN = 6          /* an earlier release saved the rollout */
};

/* Why trust has ended where the last advance stopped: one of the above, and the same in words that
 * stay valid for ever. Either may be NULL. */
DRO_API dro_status dro_rollout_get_withheld(const dro_rollout* rollout, int32_t* reason,
                                            const char** text);

/* The bytes of a saved state, which depend on the engine's shapes alone. 0 for NULL. */
DRO_API size_t dro_rollout_state_size(const dro_rollout* rollout);
/* Writes the state to host memory, for the host's own checkpoint. */
DRO_API dro_status dro_rollout_save(dro_rollout* rollout, void* state, size_t size);
/* Goes on from a saved state. The rollout must have the model and settings of the one saved. */
DRO_API dro_status dro_rollout_restore(dro_rollout* rollout, const void* state, size_t size);

#ifdef __cplusplus
}
#endif

#endif
