// The command line of the Cahn-Hilliard example.
#pragma once

#include <charconv>
#include <diffusion_rollout.hpp>
#include <stdexcept>
#include <string>

constexpr char kUsage[] = R"(usage: cahn_hilliard ENGINE [options]
  --frames N      how many to predict; default: 94
  --given N       how many the solver makes first; default: 7, or C if that is more
  --seed N        of the mixture and of the surrogate's noise; default: 0
  --ddim-steps S  default: the engine's
  --threads N     for the surrogate on a CPU; default: 1, as the solver has
  --gpu N         a CUDA ordinal; default: the CPU for dit.onnx, and otherwise GPU 0
  --output DIR    write the mixture and each run's frames there, as raw float64 (time, x, y))";

struct Options {
  std::string engine, output;
  int frames = 94, given = 7, seed = 0, ddim_steps = 0, threads = 1, device = DRO_DEFAULT_DEVICE;
};

inline Options parse_options(int argc, char** argv) {
  if (argc % 2 != 0 || argv[1][0] == '-') throw std::invalid_argument(kUsage);
  Options options;
  options.engine = argv[1];
  for (int i = 2; i < argc; i += 2) {
    const std::string flag = argv[i], text = argv[i + 1];
    const auto number = [&](int least, int most) {
      int value = -1;
      const char* end = text.data() + text.size();
      if (std::from_chars(text.data(), end, value).ptr != end || value < least || value > most) {
        throw std::invalid_argument(flag + " takes a whole number from " + std::to_string(least) +
                                    " to " + std::to_string(most) + ", not '" + text + "'");
      }
      return value;
    };
    // clang-format off
    if (flag == "--frames") options.frames = number(1, 100'000);
    else if (flag == "--given") options.given = number(1, 100'000);
    else if (flag == "--seed") options.seed = number(0, 1'000'000'000);
    else if (flag == "--ddim-steps") options.ddim_steps = number(1, 1000);
    else if (flag == "--threads") options.threads = number(1, 4096);
    else if (flag == "--gpu") options.device = number(0, 4096);
    else if (flag == "--output") options.output = text;
    else throw std::invalid_argument(kUsage);
    // clang-format on
  }
  return options;
}
