/* The ways in which a host may lay out its frames. */
#ifndef LAYOUTS_H
#define LAYOUTS_H

#include "support.h"

enum { FRAMES = 5, ROOM = 400, UNTOUCHED = 777 };

typedef struct {
  int64_t first, strides[4];
} Layout;

static const Layout layouts[] = {
    {0, {FRAME, NX * NY, NY, 1}},
    {8, {70, 35, 7, 1}},                      /* a ring of ghost cells */
    {0, {FRAME, 1, NY * CHANNELS, CHANNELS}}, /* interleaved channels */
    {0, {FRAME, NX * NY, 1, NX}},             /* Fortran's u(x, y, channel, time) */
    {0,
     {1, FRAMES, FRAMES * CHANNELS, FRAMES * CHANNELS * NX}}, /* and its u(time, channel, x, y) */
    {FRAMES * FRAME - 1, {-FRAME, -NX * NY, -NY, -1}},
};

typedef union {
  float floats[2 * ROOM];
  double doubles[ROOM];
} Room;

/* FRAMES dense frames, or none, laid out among values that must stay as they are. */
static Room lay_out(const Layout* layout, int32_t type, const float* frames) {
  Room room;
  for (int i = 0; i < COUNT(room.floats); ++i) room.floats[i] = UNTOUCHED;
  for (int i = 0; frames && i < FRAMES * FRAME; ++i) {
    const int index[] = {i / FRAME, i / (NX * NY) % CHANNELS, i / NY % NX, i % NY};
    int64_t at = layout->first;
    for (int axis = 0; axis < 4; ++axis) at += index[axis] * layout->strides[axis];
    if (type == DRO_DOUBLE) {
      room.doubles[at] = frames[i];
    } else {
      room.floats[at] = frames[i];
    }
  }
  return room;
}

static dro_array describe(const Layout* layout, int32_t type, void* room) {
  dro_array array = dense(NULL, FRAMES);
  array.data = (char*)room + layout->first * (type == DRO_DOUBLE ? 8 : 4);
  array.type = type;
  memcpy(array.strides, layout->strides, sizeof array.strides);
  return array;
}

/* Calls `test` with each layout and type, and with what dense floats give for the same input. */
static void for_each_layout(void (*test)(dro_rollout*, const Layout*, int32_t, const Room*)) {
  dro_rollout* rollout = create(NULL);
  const dro_array context = dense(real(0), FRAMES);
  OK(dro_rollout_set_context(rollout, &context));
  const Run run = finish(rollout, FRAMES);
  for (int i = 0; i < COUNT(layouts); ++i) {
    for (int32_t type = DRO_FLOAT; type <= DRO_DOUBLE; ++type) {
      const Room expected = lay_out(&layouts[i], type, (const float*)run.frames);
      rollout = create(NULL);
      test(rollout, &layouts[i], type, &expected);
      dro_rollout_destroy(rollout);
    }
  }
}

#endif
