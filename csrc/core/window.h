// The element-wise work of one window. The CPU loops over these functions and CUDA threads call
// them, so both compute the same bits.
#pragma once

#include <stddef.h>

#include "core/noise.h"

namespace dro {

// One trajectory's place in a window. The host rewrites it before each one, so a captured graph
// holds neither noise nor settings.
struct Slot {
  const float* context;  // C frames, physical units
  float* history;        // receives the context and then the accepted frames, physical units
  double tau;
  Key key;
  uint32_t start;      // how many frames this trajectory has gone past its first context
  int32_t fixed_step;  // or 0 to follow τ
  uint32_t horizon;    // how many future frames it predicts
  // A hindcast forecasts the last context frame from the others. The frame that is then missing
  // before them is extrapolated by a polynomial of this order. It is -1 in any other window, and
  // `kRateHindcast` in one that forecasts from a single earlier frame.
  int32_t hindcast_order;
  uint16_t accepted_row;  // 0 for the first sample, or K for the central forecast
  bool wants_sizes;       // whether the report needs the size of each predicted field
  bool applies_floor;     // whether a channel's `floor` applies
};

// A model may read the rate of change off its context, and so follow frames that run too fast or
// too slowly. Given one frame again and again, it has only the rate that it has learnt.
constexpr int32_t kRateHindcast = 3;

// In physical units. A context with a value outside `low` to `high` is not trusted.
struct Channel {
  float mean, std, low, high;
  float floor;       // no predicted value lies under it
  float origin;      // from which the field's size is measured
  int32_t constant;  // 1 if the field is carried on, and not predicted
};

struct Window {
  const Slot* slots;
  const Channel* channels;
  float* context;  // (slot, `context_copies`, C, frame), normalised
  float* x;        // (slot, `rows`, `frames`, frame), normalised
  float* report;   // (slot, `report_size`)
  uint32_t samples, context_frames, future_frames, frame_size, cells;
  uint32_t rows;            // K samples, and then the central forecast if the engine has one
  uint32_t noise_values;    // how many of a row's first values get noise, or 0 for all
  uint32_t context_copies;  // 1 or `rows`
  uint32_t frames;          // no fewer than any slot's horizon
  float change_scale;       // if positive, x times this is the change from the last context frame
};

// The lanes of the reduction. Their number and the tree over them fix the order of summation.
constexpr uint32_t kLanes = 512;
// The threads in a block of every other kernel.
constexpr uint32_t kThreads = 256;

DRO_SHARED float* row_frame(const Window& w, uint32_t slot, uint32_t row, uint32_t lead) {
  return w.x + ((size_t(slot) * w.rows + row) * w.frames + lead) * w.frame_size;
}

// How many of the first values of a row's future frame start as noise. The rest start as zeros.
DRO_SHARED uint32_t noisy_values(const Window& w, const Slot& s, uint32_t row, uint32_t lead) {
  if (row >= w.samples || lead >= s.horizon) return 0;
  return !w.noise_values ? w.frame_size : lead == 0 ? w.noise_values : 0;
}

// What a hindcast reports of each field, in normalised units: sums of squares, one of products, and
// the means of the observed frame and of its change.
enum HindcastSum : uint32_t {
  kMiss,
  kChange,
  kMissAlongChange,
  kSpread,
  kSize,
  kEarlierChange,
  kMean,
  kMeanChange,
  kHindcastSums
};

// A field's entries in the report: a hindcast's sums, or else each future frame's squared size.
DRO_SHARED uint32_t field_entries(const Window& w) {
  return w.future_frames > kHindcastSums ? w.future_frames : uint32_t(kHindcastSums);
}

DRO_SHARED uint32_t first_field_entry(const Window& w) {
  return w.future_frames + w.context_frames;
}

// Each future frame's uncertainty, each context frame's number of strays, each field's entries, and
// then the step.
DRO_SHARED uint32_t report_size(const Window& w) {
  return first_field_entry(w) + w.frame_size / w.cells * field_entries(w) + 1;
}

DRO_SHARED float* slot_report(const Window& w, uint32_t slot) {
  return w.report + size_t(slot) * report_size(w);
}

DRO_SHARED bool is_hindcast(const Slot& s) { return s.hindcast_order >= 0; }

// How many of the context's last frames the network is not shown, and must forecast.
DRO_SHARED uint32_t hidden_frames(const Window& w, int32_t hindcast_order) {
  if (hindcast_order != kRateHindcast) return hindcast_order >= 0;
  return w.context_frames - 1 < w.future_frames ? w.context_frames - 1 : w.future_frames;
}

// The last frame that the network sees of a slot's context, or of a copy of that.
DRO_SHARED const float* last_context_frame(const Window& w, const Slot& s, const float* context) {
  return context + size_t(w.context_frames - 1 - hidden_frames(w, s.hindcast_order)) * w.frame_size;
}

// Element i of a sampled frame, in physical units. `last` is the last context frame.
DRO_SHARED float to_physical(const Window& w, float value, const Channel& c, const float* last,
                             size_t i) {
  return w.change_scale > 0 ? value * w.change_scale * c.std + last[i] : value * c.std + c.mean;
}

// That element as the host gets it. A NaN stays one.
DRO_SHARED float forecast_value(const Window& w, const Slot& s, float value, const Channel& c,
                                const float* last, size_t i) {
  const float free = to_physical(w, value, c, last, i),
              floor = s.applies_floor ? c.floor : -INFINITY;
  const float carried = last[i], bounded = free < floor ? floor : free;
  return c.constant ? carried : bounded;
}

// Element i of a context frame as the network sees it, in physical units.
DRO_SHARED float context_value(const Window& w, const Slot& s, uint32_t frame, size_t i,
                               const Channel& c) {
  const auto at = [&](size_t index) { return s.context[index * w.frame_size + i]; };
  if (!is_hindcast(s)) return at(frame);
  if (s.hindcast_order == kRateHindcast) return last_context_frame(w, s, s.context)[i];
  if (frame > 0) return at(frame - 1);
  if (s.hindcast_order == 0) return at(0);
  const float fall = at(0) - at(1),
              earlier = s.hindcast_order == 1 ? at(0) + fall : at(2) + 3 * fall;
  return earlier < c.floor ? c.floor : earlier;
}

DRO_SHARED float normalised_context(const Window& w, const Slot& s, uint32_t frame, size_t i,
                                    const Channel& c) {
  return (context_value(w, s, frame, i, c) - c.mean) / c.std;
}

DRO_SHARED float* context_frame(const Window& w, uint32_t slot, uint32_t copy, uint32_t frame) {
  return w.context +
         ((size_t(slot) * w.context_copies + copy) * w.context_frames + frame) * w.frame_size;
}

// Fills four elements of one frame of each row: with the normalised context, or noise, or zeros.
DRO_SHARED void begin_quad(const Window& w, uint32_t slot, uint32_t frame, uint32_t quad) {
  const Slot& s = w.slots[slot];
  const uint32_t first = 4 * quad, lead = frame - w.context_frames;
  const bool past = frame < w.context_frames;
  for (uint32_t row = 0; row < (past ? w.context_copies : w.rows); ++row) {
    float values[4] = {};
    float* to;
    if (past) {
      to = context_frame(w, slot, row, frame);
      for (uint32_t i = 0; i < 4; ++i) {
        if (first + i >= w.frame_size) break;
        values[i] = normalised_context(w, s, frame, first + i, w.channels[(first + i) / w.cells]);
      }
    } else {
      to = row_frame(w, slot, row, lead);
      if (first < noisy_values(w, s, row, lead))
        normal_quad(s.key, s.start, lead, row, quad, values);
    }
    for (uint32_t i = 0; i < 4; ++i) {
      if (first + i < w.frame_size) to[first + i] = values[i];
    }
  }
}

DRO_SHARED float ddim_update(float x, float v, float a, float b) { return a * x + b * v; }

// Element i's variance over the samples, times K - 1. Measuring from the first sample avoids
// cancellation when they nearly agree. It is not finite if any value is not.
DRO_SHARED double spread(const Window& w, uint32_t slot, uint32_t lead, size_t i,
                         const Channel& c) {
  const float* first = row_frame(w, slot, 0, lead);
  const float* last = last_context_frame(w, w.slots[slot], w.slots[slot].context);
  const size_t sample_stride = size_t(w.frames) * w.frame_size;
  double sum = 0, squares = 0;
  for (uint32_t sample = 1; sample < w.samples; ++sample) {
    const double difference = double(first[sample * sample_stride + i]) - first[i];
    sum += difference;
    squares += difference * difference;
  }
  const float overflow_check = 0 * to_physical(w, first[i], c, last, i);
  return (squares - sum * sum * (1.0 / w.samples)) * (1 - c.constant) + overflow_check;
}

// Whether element i of a context frame lies far outside the training data. Samples agree closely on
// such input, so their spread cannot tell.
DRO_SHARED bool is_out_of_range(const Window& w, uint32_t slot, uint32_t frame, size_t i,
                                const Channel& c) {
  const float value = w.slots[slot].context[size_t(frame) * w.frame_size + i];
  return (value < c.low) | (value > c.high);
}

// What element i adds to one of a hindcast's sums. Two samples count, whatever K is.
DRO_SHARED double hindcast_term(const Window& w, uint32_t slot, uint32_t which, size_t i,
                                const Channel& c) {
  const Slot& s = w.slots[slot];
  const float* last = last_context_frame(w, s, s.context);
  const uint32_t hidden = hidden_frames(w, s.hindcast_order), lead = hidden - 1;
  const double observed = last[size_t(hidden) * w.frame_size + i];
  const double first = forecast_value(w, s, row_frame(w, slot, 0, lead)[i], c, last, i);
  const double second = forecast_value(w, s, row_frame(w, slot, 1, lead)[i], c, last, i);
  const double accepted =
      forecast_value(w, s, row_frame(w, slot, s.accepted_row, lead)[i], c, last, i);
  const double miss = accepted - observed, change = observed - last[i], size = observed - c.origin;
  if (which == kMean) return (observed - c.mean) / c.std / w.cells;
  if (which == kMeanChange) return change / c.std / w.cells;
  const double earlier =
      w.context_frames > hidden + 1 ? double(last[i]) - (last - w.frame_size)[i] : change;
  const double a = which == kMiss || which == kMissAlongChange ? miss
                   : which == kChange                          ? change
                   : which == kSpread                          ? first - second
                   : which == kSize                            ? size
                                                               : earlier;
  const double b = which == kMissAlongChange ? change : which == kSpread ? a / 2 : a;
  return a * b / (double(c.std) * c.std);
}

// Whether a slot's window has anything to say in an entry of the report, other than the step.
DRO_SHARED bool entry_is_used(const Window& w, uint32_t slot, uint32_t entry) {
  if (entry < first_field_entry(w)) return true;
  const Slot& s = w.slots[slot];
  const uint32_t which = (entry - first_field_entry(w)) % field_entries(w);
  return is_hindcast(s) ? which < kHindcastSums : s.wants_sizes && which < s.horizon;
}

// Has `sum(first, end, term)` add up what those elements give to such an entry. It must add element
// i to lane i % kLanes, in ascending order.
template <class Sum>
DRO_SHARED void sum_entry(const Window& w, uint32_t slot, uint32_t entry, Sum sum) {
  const Slot s = w.slots[slot];
  if (entry >= first_field_entry(w)) {
    const uint32_t index = entry - first_field_entry(w), which = index % field_entries(w);
    const uint32_t first = index / field_entries(w) * w.cells, end = first + w.cells;
    if (is_hindcast(s)) {
      sum(first, end,
          [&](size_t i, const Channel& c) { return hindcast_term(w, slot, which, i, c); });
    } else {
      const float* frame = row_frame(w, slot, s.accepted_row, which);
      const float* last = last_context_frame(w, s, s.context);
      sum(first, end, [&](size_t i, const Channel& c) {
        const double size = (forecast_value(w, s, frame[i], c, last, i) - c.origin) / c.std;
        return size * size;
      });
    }
  } else if (entry >= w.future_frames) {
    sum(0, w.frame_size, [&](size_t i, const Channel& c) {
      return is_out_of_range(w, slot, entry - w.future_frames, i, c);
    });
  } else if (entry < s.horizon) {
    sum(0, w.frame_size, [&](size_t i, const Channel& c) { return spread(w, slot, entry, i, c); });
  }
}

// Writes that entry from the sum over the lanes. For a future frame this is Eq. 4.
DRO_SHARED void report_entry(const Window& w, uint32_t slot, uint32_t entry, double sum) {
  const double unit = w.change_scale > 0 ? w.change_scale : 1;
  slot_report(w, slot)[entry] =
      float(entry < w.future_frames ? unit * sqrt(sum / (w.samples - 1)) : sum);
}

// Eq. 5: the last predicted frame whose uncertainty is strictly under τ, or 1.
DRO_SHARED uint32_t choose_step(const Window& w, uint32_t slot) {
  const Slot& s = w.slots[slot];
  if (s.fixed_step) return s.fixed_step;
  uint32_t step = s.horizon;
  while (step > 1 && !(slot_report(w, slot)[step - 1] < s.tau)) --step;
  return step;
}

// Has `each` write the elements of one frame of the history, if it is the context's or accepted.
// The next window's context starts `step` frames into the history.
template <class Each>
DRO_SHARED void advance_frame(const Window& w, uint32_t slot, uint32_t frame, Each each) {
  const Slot s = w.slots[slot];
  const size_t start = size_t(frame) * w.frame_size;
  float* to = s.history + start;
  if (frame < w.context_frames) {
    each([&](size_t i, const Channel&) { to[i] = s.context[start + i]; });
  } else if (frame < w.context_frames + choose_step(w, slot)) {
    const float* from = row_frame(w, slot, s.accepted_row, frame - w.context_frames);
    const float* last = last_context_frame(w, s, s.context);
    each([&](size_t i, const Channel& c) { to[i] = forecast_value(w, s, from[i], c, last, i); });
  }
}

DRO_SHARED void report_step(const Window& w, uint32_t slot) {
  slot_report(w, slot)[report_size(w) - 1] = float(choose_step(w, slot));
}

}  // namespace dro
