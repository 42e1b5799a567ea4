// Takes the engine and the frames that test_examples.py describes, and prints the version.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <diffusion_rollout.hpp>
#include <fstream>

namespace dr = diffusion_rollout;

extern "C" {
extern int spy_live;
extern int32_t spy_device, spy_threads, spy_memory;
extern void *spy_data, *spy_stream;
}

#define CHECK(...)                                                 \
  if (!(__VA_ARGS__)) {                                            \
    std::fprintf(stderr, "line %d: %s\n", __LINE__, #__VA_ARGS__); \
    std::exit(1);                                                  \
  }

static_assert(!std::is_copy_constructible_v<dr::Engine> && !std::is_copy_assignable_v<dr::Rollout>);

constexpr int kChannels = 2, kNx = 12, kNy = 20, kContext = 2, kFuture = 3, kFrames = 7;
constexpr int kSize = kChannels * kNx * kNy;
constexpr dr::Axes kShape = {kFrames, kChannels, kNx, kNy};

const char* path;
std::vector<float> context, expected;

// Up to the rounding in which builds of ONNX Runtime differ.
template <class T>
bool close(const std::vector<T>& a, const std::vector<T>& b) {
  return std::equal(a.begin(), a.end(), b.begin(), [](T x, T y) { return std::abs(x - y) < 2e-5; });
}

template <class Call>
bool fails(dro_status status, const std::string& words, Call call) {
  try {
    call();
  } catch (const dr::Error& error) {
    return error.status == status && std::string(error.what()).find(words) != std::string::npos;
  }
  return false;
}

dr::Settings settings() {
  dr::Settings chosen;
  chosen.samples = 3;
  chosen.seed = 5'000'000'000;
  chosen.id = 4;
  return chosen;
}

dr::Rollout started(const dr::Engine& engine) {
  dr::Rollout rollout(engine, settings());
  const float* read_only = context.data();
  rollout.set_context(dr::Frames(read_only, engine.shape(kContext)));
  return rollout;
}

void queries(const dr::Engine& engine) {
  const dro_engine_info info = engine.info();
  CHECK(engine.shape(kFrames) == kShape);
  CHECK(info.context == kContext && info.future == kFuture && info.device == DRO_CPU);
  const dr::Channel channel = engine.channel(1);
  CHECK(channel.name == "field_1" && channel.mean == -2.5 && channel.deviation == 2.25);
  CHECK(engine.calibration()->tau == 1000 && engine.calibration(10)->tolerance == 0.5);
  CHECK(!engine.calibration(4));
}

void limits(const dr::Engine& engine) {
  std::vector<float> values(expected.size());
  const dr::Frames frames(values.data(), kShape);
  dr::FrameInfo info[kFrames];
  dr::Rollout rollout = started(engine);
  CHECK(rollout.advance(frames, dr::Until::while_trusted, info) == kFuture);
  CHECK(rollout.advance(frames.slice(3, 4), dr::Until::while_trusted) == 0);
  CHECK(rollout.withheld().reason == DRO_WITHHELD_UNCERTAIN);
  CHECK(rollout.advance(frames.slice(3, 4), dr::Until::one_window, info + 3) == kFuture);
  CHECK(rollout.advance(frames.slice(6, 1)) == 1);
  CHECK(info[2].trusted && !info[3].trusted && info[3].step == kFuture);
  CHECK(close(values, expected));
}

// Doubles (time, y, x, channel) with ghost cells, pushed one frame at a time.
void strided(const dr::Engine& engine) {
  constexpr double kGhost = 99;
  constexpr int kRow = (kNx + 2) * kChannels, kFrame = (kNy + 2) * kRow;
  std::vector<double> u((kContext + kFrames) * kFrame, kGhost);
  const auto place = [](int i) {
    const int t = i / kSize, c = i / (kNx * kNy) % kChannels, x = i / kNy % kNx, y = i % kNy;
    return t * kFrame + (y + 1) * kRow + (x + 1) * kChannels + c;
  };
  for (int i = 0; i < kContext * kSize; ++i) u[place(i)] = context[i];
  std::vector<double> wanted = u;
  for (int i = 0; i < kFrames * kSize; ++i) wanted[place(kContext * kSize + i)] = expected[i];

  const dr::Frames frames(&u[place(0)], engine.shape(kContext + kFrames),
                          {kFrame, 1, kChannels, kRow});
  dr::Rollout rollout(engine, settings());
  for (int t = 0; t < kContext; ++t) rollout.push(frames.slice(t, 1));
  CHECK(spy_data == &u[place((kContext - 1) * kSize)] && spy_memory == DRO_HOST);
  rollout.advance(frames.slice(kContext, kFrames));
  CHECK(close(u, wanted));

  CHECK(fails(DRO_INVALID_INPUT, "GPU", [&] { rollout.push(frames.on_device(&u)); }));
  CHECK(spy_memory == DRO_DEVICE && spy_stream == &u);
}

void restarts(const dr::Engine& engine) {
  std::vector<float> values(expected.size());
  const dr::Frames frames(values.data(), kShape);
  dr::Rollout first = started(engine), second(engine, settings());
  first.advance(frames.slice(0, 2));
  const std::vector<std::byte> state = first.save();
  CHECK(state.size() == second.state_size());
  CHECK(fails(DRO_INVALID_INPUT, "truncated", [&] { second.restore(state.data(), 200); }));
  second.restore(state);
  second.advance(frames.slice(2, 5));
  CHECK(close(values, expected));
}

void errors(const dr::Engine& engine) {
  std::vector<float> huge(expected.size(), 1e37f);
  const dr::Frames frames(huge.data(), kShape);
  dr::Rollout rollout(engine);
  dr::Settings too_far;
  too_far.step = kFuture + 1;
  CHECK(fails(DRO_BAD_ENGINE, "missing.onnx", [] { dr::Engine("missing.onnx"); }));
  CHECK(fails(DRO_INVALID_INPUT, "channel", [&] { engine.channel(kChannels); }));
  CHECK(fails(DRO_INVALID_INPUT, "step", [&] { dr::Rollout(engine, too_far); }));
  CHECK(fails(DRO_INVALID_INPUT, "context", [&] { rollout.advance(frames); }));
  CHECK(fails(DRO_INVALID_INPUT, "slice", [&] { (void)frames.slice(1, kFrames); }));
  CHECK(fails(DRO_INVALID_INPUT, "slice", [&] { (void)frames.slice(-1, 1); }));
  CHECK(fails(DRO_INVALID_INPUT, "(2, 20, 12)",
              [&] { rollout.push(dr::Frames(huge.data(), {1, kChannels, kNy, kNx})); }));
  rollout.set_context(frames);
  CHECK(fails(DRO_DIVERGED, "not finite", [&] { rollout.advance(frames); }));
}

void lifetimes() {
  dr::Rollout first = started(dr::Engine(path, DRO_CPU, 2));
  CHECK(spy_live == 1 && spy_device == DRO_CPU && spy_threads == 2);
  dr::Rollout second = started(dr::Engine(path));
  second = std::move(first);
  CHECK(spy_live == 1);
  std::vector<float> values(expected.size());
  CHECK(
      fails(DRO_INVALID_INPUT, "null", [&] { first.advance(dr::Frames(values.data(), kShape)); }));
  second.advance(dr::Frames(values.data(), kShape));
  CHECK(close(values, expected));
}

int main(int, char** argv) {
  path = argv[1];
  context.resize(kContext * kSize);
  expected.resize(kFrames * kSize);
  std::ifstream file(argv[2], std::ios::binary);
  for (auto* each : {&context, &expected}) {
    CHECK(file.read(reinterpret_cast<char*>(each->data()), each->size() * sizeof(float)));
  }
  for (auto test : {queries, limits, strided, restarts, errors}) test(dr::Engine(path));
  lifetimes();
  CHECK(spy_live == 0);
  std::puts(dr::version());
}
