#include <cstring>
#include <gmock/gmock.h>
#include <sys/mman.h>

#include "worker/measure/passes.hpp"

namespace shardprof {
namespace {

using namespace std::chrono_literals;

/// Like a GPU, it returns at once and does the work later: its clock moves only while it is waited
/// for. It plays the shard too.
class Asynchronous final : public Device, public Shard {
 public:
  std::chrono::seconds queued{};
  std::chrono::steady_clock::time_point now;
  std::vector<std::string> calls;

  c10::Device id() const override { return {c10::kCUDA, 0}; }
  c10::IValue copy_in(const c10::IValue& value) override { return enqueue("in", 1s, 10, value); }
  c10::IValue forward(c10::IValue value) override { return enqueue("forward", 20s, 500, value); }
  c10::IValue copy_out(const c10::IValue& value) override { return enqueue("out", 300s, 0, value); }
  void synchronize() override {
    calls.emplace_back("wait");
    now += std::exchange(queued, 0s);
  }
  AllocatorBytes memory() const override { return memory_; }
  void reset_peak() override { memory_.peak = memory_.allocated; }

  std::optional<msg::AcceleratorInfo> describe() override { return std::nullopt; }
  std::uint64_t weights_bytes() const override { return 0; }
  void move_to(c10::Device /*device*/) override {}
  bool has_side_effects() const override { return false; }

 private:
  c10::IValue enqueue(const std::string& what, std::chrono::seconds cost, std::uint64_t bytes,
                      const c10::IValue& value) {
    calls.push_back(what);
    queued += cost;
    memory_.peak = std::max(memory_.peak, memory_.allocated += bytes);
    return value.toStringRef() + " " + what;
  }

  AllocatorBytes memory_{.allocated = 1000, .peak = 9999};
};

TEST(TimedPass, ChargesEachStepWithItsOwnQueuedWorkAndNoOther) {
  Asynchronous device;
  device.queued = 4000s;  // left from moving the weights

  const PassResult result = timed_pass(device, device, "x", [&] { return device.now; });

  EXPECT_THAT(device.calls,
              testing::ElementsAre("wait", "in", "wait", "forward", "wait", "out", "wait"));
  EXPECT_EQ(result.output.toStringRef(), "x in forward out");
  EXPECT_EQ(result.time.total_s, 321);
  EXPECT_EQ(result.time.parts.value().copy_in_s, 1);
  EXPECT_EQ(result.time.parts.value().compute_s, 20);
  EXPECT_EQ(result.time.parts.value().copy_out_s, 300);
  EXPECT_EQ(result.memory.peak - result.bytes_before, 500);
}

/// Its first pass touches new memory, and takes twice as long.
class Growing final : public Shard {
 public:
  std::size_t pages = 2000;
  std::chrono::milliseconds time = 10ms;
  bool is_stateful = false;
  bool is_usual = false;
  std::size_t later_pages = 0;
  mutable int questions = 0;

  /// Returns the time that is reported.
  double measure() {
    const auto device = open_device("cpu");
    const auto input = [] { return c10::IValue(1); };
    return steady_pass(*this, *device, input, [&] { return now_; }).time.total_s;
  }

  c10::IValue forward(c10::IValue value) override {
    now_ += std::exchange(is_first_, false) ? 2 * time : time;
    for (; pages > 0; --pages) {
      void* page = ::mmap(nullptr, 1, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      std::memset(page, 1, 1);
      ::munmap(page, 1);
    }
    pages = later_pages;
    return value;
  }
  std::uint64_t weights_bytes() const override { return 0; }
  void move_to(c10::Device /*device*/) override {}
  bool has_side_effects() const override {
    ++questions;
    return is_stateful;
  }
  bool keeps_usual_allocator() const override { return is_usual; }

 private:
  bool is_first_ = true;
  std::chrono::steady_clock::time_point now_;
};

TEST(SteadyPass, LeavesOutAShortPassThatTookNewMemory) {
  EXPECT_DOUBLE_EQ(Growing().measure(), 0.01);
}

TEST(SteadyPass, KeepsAPassThatIsNotWorthRepeatingOrMustNotBe) {
  const auto measured = [](const auto& change) {
    Growing shard;
    change(shard);
    return shard.measure();
  };
  EXPECT_DOUBLE_EQ(measured([](Growing& shard) { shard.time = 1s; }), 2);
  EXPECT_DOUBLE_EQ(measured([](Growing& shard) { shard.is_stateful = true; }), 0.02);
  EXPECT_DOUBLE_EQ(measured([](Growing& shard) { shard.is_usual = true; }), 0.02);
  const auto few = [](Growing& shard) { std::tie(shard.pages, shard.time) = std::pair(100, 1ms); };
  EXPECT_DOUBLE_EQ(measured(few), 0.002);
  EXPECT_DOUBLE_EQ(measured([](Growing& shard) { shard.later_pages = 2000; }), 0.02);
}

TEST(SteadyPass, DoesNotSearchTheCodeAroundAPassWithoutFaults) {
  Growing shard;
  shard.pages = 0;
  shard.measure();
  EXPECT_EQ(shard.questions, 0);
}

}  // namespace
}  // namespace shardprof
