// Runs one Cahn-Hilliard quench three ways: with the solver, with the surrogate, and with a hybrid
// in which the solver hands over to the surrogate for as long as that is trusted.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <diffusion_rollout.hpp>
#include <fstream>
#include <numeric>

#include "options.h"
#include "solver.h"

namespace dr = diffusion_rollout;

namespace {

// Room for all frames of one run, of which the first `done` are known.
struct History {
  dr::Axes shape;
  std::vector<double> values = std::vector<double>(shape[0] * cells());
  int64_t done = 0;

  int64_t cells() const { return shape[2] * shape[3]; }
  int64_t left() const { return shape[0] - done; }
  double* frame(int64_t t) { return values.data() + t * cells(); }
  double mean(int64_t t) { return std::accumulate(frame(t), frame(t + 1), 0.0) / cells(); }
  dr::Frames<double> all() { return {values.data(), shape}; }
  dr::Frames<double> last(int64_t count) { return all().slice(done - count, count); }
  dr::Frames<double> rest() { return all().slice(done, left()); }
};

void solve(Solver& solver, History& run, int64_t frames) {
  for (; frames > 0; --frames, ++run.done) {
    solver.evolve(run.frame(run.done - 1), run.frame(run.done));
  }
}

// Returns how many frames the surrogate added. One that diverges just stops there.
int64_t predict(dr::Rollout& rollout, History& run, dr::Until until) {
  int64_t added;
  try {
    added = rollout.advance(run.rest(), until);
  } catch (const dr::Error& error) {
    if (error.status != DRO_DIVERGED) throw;
    added = error.written;
  }
  run.done += added;
  return added;
}

// Returns who made each frame: 'D' for the diffusion model, and 's' for the solver.
std::string hybrid(Solver& solver, dr::Rollout& rollout, History& run, int context) {
  std::string makers;
  const double mean = run.mean(0);
  rollout.set_context(run.last(context));
  for (int64_t turn = 0; run.left() > 0;) {
    const int64_t trusted = predict(rollout, run, dr::Until::while_trusted);
    makers.append(trusted, 'D');
    if (run.left() == 0) break;

    // The solver resumes from the last trusted frame. It conserves mass and the surrogate need
    // not, so it would keep any error in the mean for good.
    const double shift = mean - run.mean(run.done - 1);
    std::for_each(run.frame(run.done - 1), run.frame(run.done), [&](double& c) { c += shift; });

    // It makes a whole context, since trust starts anew from pushed frames and so no predicted one
    // should be left in it. A window with no trusted frame is wasted: the next try waits longer.
    turn = std::min(std::max<int64_t>(context, trusted > 0 ? 0 : 2 * turn), run.left());
    solve(solver, run, turn);
    makers.append(turn, 's');
    rollout.push(run.last(turn));
  }
  return makers;
}

// Over the frames from `first` on.
double relative_l2(const History& run, const History& reference, int64_t first) {
  double difference = 0, norm = 0;
  for (size_t i = first * run.cells(); i < run.values.size(); ++i) {
    difference += std::pow(run.values[i] - reference.values[i], 2);
    norm += std::pow(reference.values[i], 2);
  }
  return std::sqrt(difference / norm);
}

// An engine does not name its PDE, so this catches only those that cannot be ours.
void check_fit(const dr::Engine& engine) {
  const dro_engine_info info = engine.info();
  const double mean = engine.channel(0).mean;
  std::string reason;
  if (info.channels != 1) {
    reason = "it has " + std::to_string(info.channels) + " channels, and the solver has one";
  } else if (!RealFft::fits(info.nx) || !RealFft::fits(info.ny)) {
    reason = "the sides of its grid are not powers of two, which the solver's FFT needs";
  } else if (mean < kLeastMean || mean > kMostMean) {
    reason = "its training data have the mean " + std::to_string(mean) + ", and mixtures about 0.5";
  } else {
    return;
  }
  throw std::invalid_argument("the engine does not fit this solver: " + reason +
                              ".\nExport one that does: diffusion-rollout export cahn-hilliard "
                              "--output dit.onnx");
}

void write(const Options& options, const std::string& name, const std::vector<double>& values) {
  if (options.output.empty()) return;
  const std::string path = options.output + "/" + name + ".f64";
  std::ofstream file(path, std::ios::binary);
  file.write(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(double));
  if (!file.flush()) throw std::runtime_error("cannot write " + path);
}

void compare(const Options& options) {
  const dr::Engine engine(options.engine, options.device, options.threads);
  check_fit(engine);
  const dro_engine_info info = engine.info();
  dr::Settings settings;
  settings.seed = options.seed;
  settings.ddim_steps = options.ddim_steps;
  dr::Rollout rollout(engine, settings);
  Solver solver(info.nx, info.ny), fine_solver(info.nx, info.ny, kTimeStep / 4);

  const int given = std::max(options.given, info.context);
  History start{engine.shape(given + options.frames)};
  const std::vector<double> mixture = random_mixture(start.cells(), options.seed);
  write(options, "mixture", mixture);
  solver.evolve(mixture.data(), start.frame(start.done++), kFirstFrameTime);
  solve(solver, start, given - 1);
  History reference = start;
  solve(fine_solver, reference, options.frames);
  write(options, "reference", reference.values);

  std::printf("%d frames of %d x %d after %d given.\n", options.frames, info.nx, info.ny, given);
  std::printf("Solver: CPU threads 1. Surrogate: %s %d, %s.\n",
              info.device == DRO_CPU ? "CPU threads" : "GPU",
              info.device == DRO_CPU ? options.threads : info.device, info.backend);
  std::printf("Errors are against the solver at a quarter of its time step.\n\n");
  std::printf("%-10s %12s %10s\n", "", "relative L2", "seconds");
  const auto measure = [&](const char* name, auto method) {
    History run = start;
    const auto began = std::chrono::steady_clock::now();
    method(run);
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - began;
    if (run.left() > 0) {
      std::printf("%-10s diverged after %d frames\n", name, int(run.done - given));
    } else {
      std::printf("%-10s %12.3g %10.3f\n", name, relative_l2(run, reference, given), time.count());
    }
    std::fflush(stdout);
    write(options, name, run.values);
  };

  measure("solver", [&](History& run) { solve(solver, run, run.left()); });
  measure("surrogate", [&](History& run) {
    rollout.set_context(run.last(info.context));
    predict(rollout, run, dr::Until::all_frames);
  });
  const auto calibration = engine.calibration(options.ddim_steps);
  if (!calibration) {
    std::printf(
        "\nNo hybrid: the engine is not calibrated for %d DDIM steps, so it trusts no frame.\n"
        "Run diffusion-rollout calibrate on its checkpoint, and export it again.\n",
        options.ddim_steps ? options.ddim_steps : engine.info().ddim_steps);
    return;
  }
  if (calibration->tolerance == 0) {
    std::printf("\nNo hybrid, since no frame is trusted: %s.\n", rollout.withheld().text);
    return;
  }
  std::string makers;
  measure("hybrid", [&](History& run) { makers = hybrid(solver, rollout, run, info.context); });
  std::printf("\nThe hybrid's frames, by the diffusion model (D) or the solver (s):\n%s\n",
              makers.c_str());
  std::printf(
      "Each stretch of D is trusted to a relative L2 of %g from its own start.\n"
      "The solver carries that error on, so the total can be larger.\n",
      calibration->tolerance);
}

}  // namespace

int main(int argc, char** argv) {
  try {
    compare(parse_options(argc, argv));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
