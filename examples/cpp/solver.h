// Cahn-Hilliard phase separation on a periodic grid, as training/simulators/cahn_hilliard.py solves
// it: ∂c/∂t = M ∇²(f'(c) − κ ∇²c) with f = W c² (1 − c)², by pseudo-spectral, second-order
// exponential Runge-Kutta steps.
#pragma once

#include <cmath>
#include <cstdint>
#include <random>
#include <vector>

#include "fft.h"

constexpr double kMobility = 1, kKappa = 0.5, kBarrier = 2, kSpacing = 0.5;
constexpr double kFirstFrameTime = 5, kFrameTime = 1, kTimeStep = 0.025;
constexpr double kLeastMean = 0.4, kMostMean = 0.6;

inline std::vector<double> random_mixture(int cells, uint64_t seed) {
  std::mt19937_64 generator(seed);
  const double mean = std::uniform_real_distribution(kLeastMean, kMostMean)(generator);
  std::normal_distribution concentration(mean, 0.1);
  std::vector<double> c(cells);
  for (double& value : c) value = concentration(generator);
  return c;
}

class Solver {
 public:
  Solver(int nx, int ny, double time_step = kTimeStep)
      : time_step_(time_step), fft_(nx, ny), field_(nx * ny) {
    const int size = fft_.spectrum_size(), modes = nx / 2 + 1;
    for (auto* each : {&spectrum_, &before_, &after_, &decay_, &first_, &second_})
      each->resize(size);
    for (int i = 0; i < size; ++i) {
      const int row = i / (2 * modes);
      const double kx = 2 * kPi * (i % modes) / (nx * kSpacing);
      const double ky = 2 * kPi * std::min(row, ny - row) / (ny * kSpacing);
      const double k2 = kx * kx + ky * ky, z = -kMobility * kKappa * k2 * k2 * time_step;
      decay_[i] = std::exp(z);
      if (k2 == 0) continue;  // the mean is conserved
      first_[i] = -kMobility * k2 * time_step * std::expm1(z) / z;
      second_[i] = -kMobility * k2 * time_step * (std::expm1(z) - z) / (z * z);
    }
  }

  // Both fields are (x, y), and may be the same.
  void evolve(const double* from, double* to, double duration = kFrameTime) {
    const size_t size = spectrum_.size();
    fft_.forward(from, spectrum_.data());
    for (long left = std::lround(duration / time_step_); left > 0; --left) {
      potential(before_);
      for (size_t i = 0; i < size; ++i) {
        spectrum_[i] = decay_[i] * spectrum_[i] + first_[i] * before_[i];
      }
      potential(after_);
      for (size_t i = 0; i < size; ++i) spectrum_[i] += second_[i] * (after_[i] - before_[i]);
    }
    fft_.inverse(spectrum_.data(), to);
  }

 private:
  // The spectrum of f'(c).
  void potential(std::vector<double>& to) {
    fft_.inverse(spectrum_.data(), field_.data());
    for (double& c : field_) c = c * (1 - c) * (2 * kBarrier - 4 * kBarrier * c);
    fft_.forward(field_.data(), to.data());
  }

  double time_step_;
  RealFft fft_;
  std::vector<double> field_, spectrum_, before_, after_, decay_, first_, second_;
};
