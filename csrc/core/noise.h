// Counter-based Gaussian noise: Philox4x32-10 and the Box-Muller transform, for CPU and CUDA.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define DRO_SHARED __host__ __device__ inline
#define DRO_UNROLL _Pragma("unroll")
#else
#define DRO_SHARED __attribute__((always_inline)) inline
#define DRO_UNROLL _Pragma("GCC unroll 16")
#endif

namespace dro {

struct Key {
  uint32_t low, high;
};

struct Words {
  uint32_t at[4];
};

DRO_SHARED Words philox(Words counter, Key key) {
  DRO_UNROLL
  for (int round = 0; round < 10; ++round) {
    const uint64_t p = uint64_t(0xD2511F53) * counter.at[0];
    const uint64_t q = uint64_t(0xCD9E8D57) * counter.at[2];
    counter = {{uint32_t(q >> 32) ^ counter.at[1] ^ key.low, uint32_t(q),
                uint32_t(p >> 32) ^ counter.at[3] ^ key.high, uint32_t(p)}};
    key = {key.low + 0x9E3779B9, key.high + 0xBB67AE85};
  }
  return counter;
}

// The key to all the noise of one trajectory.
DRO_SHARED Key trajectory_key(uint64_t seed, uint64_t id, uint32_t member) {
  const Words words = philox({{uint32_t(id), uint32_t(id >> 32), member, 0}},
                             {uint32_t(seed), uint32_t(seed >> 32)});
  return {words.at[0], words.at[1]};
}

// The next two functions are good to about 1e-15. They use no library and no branch, so the CPU and
// the GPU get the same bits, and a CPU's loop over them vectorises.

// ln((word + 0.5) / 2^32), as e·ln 2 + 2·atanh((m - 1) / (m + 1)) for m between √½ and √2.
DRO_SHARED double log_of_uniform(uint32_t word) {
  constexpr uint64_t kRootHalf = 0x3FE6A09E667F3BCD, kFraction = (uint64_t(1) << 52) - 1;
  double m = word + 0.5;
  uint64_t bits;
  memcpy(&bits, &m, sizeof m);
  bits -= kRootHalf - (uint64_t(1) << 52);  // a half is below √½, so count from one lower
  const int exponent = int(bits >> 52) - 33;
  bits = (bits & kFraction) + kRootHalf;
  memcpy(&m, &bits, sizeof m);
  const double s = (m - 1) / (m + 1);
  double series = 0;
  DRO_UNROLL
  for (int n = 19; n > 0; n -= 2) series = series * (s * s) + 1.0 / n;
  return exponent * 0.6931471805599453 + 2 * s * series;
}

// Of word / 2^32 turns, by Taylor's series about the nearest quarter turn.
DRO_SHARED void cos_and_sin(uint32_t word, double& cosine, double& sine) {
  const uint32_t quarter = (word + (1u << 29)) >> 30;
  const double rest = int32_t(word - (quarter << 30)) * (6.283185307179586 * 0x1p-32);
  double c = 1, s = 1;
  DRO_UNROLL
  for (int n = 16; n > 0; n -= 2) {
    c = 1 - c * (rest * rest * (1.0 / (n * (n - 1))));
    s = 1 - s * (rest * rest * (1.0 / (n * (n + 1))));
  }
  s *= rest;
  const double odd = int(quarter & 1), sign = 1 - int(quarter & 2);
  cosine = sign * ((1 - odd) * c - odd * s);
  sine = sign * ((1 - odd) * s + odd * c);
}

// Elements 4·quad to 4·quad + 3 of one frame of one sample.
DRO_SHARED void normal_quad(Key key, uint32_t start, uint32_t lead, uint32_t sample, uint32_t quad,
                            float* out) {
  const Words words = philox({{quad, lead, sample, start}}, key);
  DRO_UNROLL
  for (int i = 0; i < 4; i += 2) {
    const double radius = sqrt(-2 * log_of_uniform(words.at[i]));
    double cosine, sine;
    cos_and_sin(words.at[i + 1], cosine, sine);
    out[i] = float(radius * cosine);
    out[i + 1] = float(radius * sine);
  }
}

}  // namespace dro
