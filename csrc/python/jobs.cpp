#include "python/jobs.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <cmath>

namespace py = pybind11;

namespace dro {
namespace {

void check_signals() {
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

struct Arrays {
  int64_t count, frames;
  uint64_t seed;
  const uint64_t* ids;
  const uint32_t* members;
  Trajectories contexts, output;
  FrameReport* reports;
};

class ArrayJob final : public Job {
 public:
  ArrayJob(Batch& batch, const Arrays& arrays, const py::object& progress)
      : batch_(batch), arrays_(arrays), progress_(progress) {}

  std::optional<TrajectoryStart> next() override {
    if (next_ == arrays_.count) return std::nullopt;
    const int64_t i = next_++;
    return TrajectoryStart{arrays_.contexts.at(i, 0),
                           trajectory_key(arrays_.seed, arrays_.ids[i], arrays_.members[i]),
                           arrays_.members[i]};
  }

  void deliver(const std::vector<WindowResult>& deliveries) override {
    int64_t done = 0;
    for (const WindowResult& d : deliveries) {
      std::copy_n(d.reports, d.count, arrays_.reports + d.index * arrays_.frames + d.time);
      batch_.store(d.frames, arrays_.output.at(d.index, d.time), d.count);
      if (d.diverged) fill_rest_with_nan(d);
      done += d.diverged ? arrays_.frames - d.time : d.count;
    }
    py::gil_scoped_acquire lock;
    check_signals();
    if (!progress_.is_none()) progress_(done);
  }

 private:
  void fill_rest_with_nan(const WindowResult& d) {
    const Spec& spec = batch_.spec;
    if (d.time == 0 && !batch_.finite(d.frames - spec.context * spec.frame_size(), spec.context))
      fail(Fault::input, "the input is not finite: trajectory ", d.index,
           " holds NaN, infinity or a value too large for float32");
    if (!nan_frame_) {
      nan_frame_ = batch_.engine->device->allocate<float>(spec.frame_size());
      batch_.copies().fill(nan_frame_.get(), NAN, spec.frame_size());
    }
    for (int64_t time = d.time + d.count; time < arrays_.frames; ++time) {
      arrays_.reports[d.index * arrays_.frames + time] = {
          NAN, NAN, NAN, 0,
          int32_t(d.withheld == Withheld::none ? Withheld::uncertain : d.withheld)};
      batch_.store(nan_frame_.get(), arrays_.output.at(d.index, time), 1);
    }
  }

  Batch& batch_;
  const Arrays arrays_;
  const py::object& progress_;
  Buffer<float> nan_frame_;
  int64_t next_ = 0;
};

class StreamJob final : public Job {
 public:
  StreamJob(Batch& batch, uint64_t seed, const py::function& next, const py::function& deliver)
      : batch_(batch), seed_(seed), next_(next), deliver_(deliver) {}

  std::optional<TrajectoryStart> next() override {
    py::gil_scoped_acquire lock;
    const py::object given = next_();
    if (given.is_none()) return std::nullopt;
    const auto [context, first_frame, id, member, done, gathered, horizon, withheld] =
        given.cast<std::tuple<Array, int64_t, uint64_t, uint32_t, uint32_t, float, int, int>>();
    batch_.copies().wait();  // for the copy of the last one, which this lets go
    context_ = context;
    follow_producer(batch_, context);
    return TrajectoryStart{
        context.trajectories(*batch_.engine, 1, first_frame, batch_.spec.context).first,
        trajectory_key(seed_, id, member),
        member,
        done,
        gathered,
        horizon,
        Withheld(withheld)};
  }

  void deliver(const std::vector<WindowResult>& deliveries) override {
    const Spec& spec = batch_.spec;
    py::gil_scoped_acquire lock;
    py::list pieces;
    std::vector<float*> targets;
    for (const WindowResult& d : deliveries) {
      Dense<float> history(frames_shape(spec, {spec.context + d.count}));
      targets.push_back(history.mutable_data());
      pieces.append(py::make_tuple(d.index, d.time, history, Dense<FrameReport>(d.count, d.reports),
                                   d.last, d.diverged, d.gathered, d.horizon, int(d.withheld)));
    }
    {
      py::gil_scoped_release unlocked;
      for (size_t i = 0; i < deliveries.size(); ++i) {
        const WindowResult& d = deliveries[i];
        batch_.copies().copy(targets[i], d.frames - spec.context * spec.frame_size(),
                             (spec.context + d.count) * spec.frame_size() * sizeof(float));
      }
      batch_.copies().wait();
    }
    deliver_(pieces);
    check_signals();
  }

 private:
  Batch& batch_;
  const uint64_t seed_;
  const py::function &next_, &deliver_;
  std::optional<Array> context_;
};

int64_t run_unlocked(Batch& batch, const StepRule& rule, int64_t frames, Job& job) {
  py::gil_scoped_release unlocked;
  return roll_out(batch, rule, frames, job);
}

}  // namespace

py::tuple roll_out_arrays(Batch& batch, const Array& input, int64_t first_frame,
                          const Array& output, int64_t frames, const StepRule& rule, uint64_t seed,
                          const Dense<uint64_t>& ids, const Dense<uint32_t>& members,
                          const py::object& progress) {
  const int64_t count = ids.size();
  check_range("the number of members", members.size(), count, count);
  Dense<FrameReport> reports({count, frames});
  ArrayJob job(batch,
               {count, frames, seed, ids.data(), members.data(),
                input.trajectories(*batch.engine, count, first_frame, batch.spec.context),
                output.trajectories(*batch.engine, count, 0, frames), reports.mutable_data()},
               progress);
  follow_producer(batch, input);
  return py::make_tuple(reports, run_unlocked(batch, rule, frames, job));
}

int64_t roll_out_stream(Batch& batch, int64_t frames, const StepRule& rule, uint64_t seed,
                        const py::function& next, const py::function& deliver) {
  StreamJob job(batch, seed, next, deliver);
  return run_unlocked(batch, rule, frames, job);
}

}  // namespace dro
