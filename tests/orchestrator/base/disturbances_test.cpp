#include "orchestrator/base/disturbances.hpp"

#include <gmock/gmock.h>

#include "tests/support/scratch_folder.hpp"

namespace shardprof {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

TEST(Activity, ComesFromTheChosenCpusAndOurOwnProcesses) {
  const ScratchFolder root;
  root.write("proc/stat",
             "cpu  9 9 9 9 9 9 9 9\ncpu0 9 9 9 9 9 9 9 9\ncpu1 100 0 50 300 25 0 0 25 70 0\n");
  root.write("proc/7/stat", "7 (a b) c) S 1 7 7 0 -1 0 9 9 9 9 100 200 300 400 20 0 1\n");
  root.write("proc/vmstat", "pswpin 5\npswpout 6\n");
  root.write("sys/devices/system/cpu/cpu1/thermal_throttle/core_throttle_count", "3\n");

  const Activity activity = read_activity({1}, {7}, root.path());

  EXPECT_DOUBLE_EQ(activity.idle_s, 3.25);
  EXPECT_DOUBLE_EQ(activity.counted_s, 5);
  EXPECT_DOUBLE_EQ(activity.own_s, 10);
  EXPECT_EQ(activity.swapped_pages, 11);
  EXPECT_EQ(activity.thermal_events, 3);
}

TEST(Activity, HasTheHeatOfArmAndAmdProcessorsButNotOfFansOrDisks) {
  const ScratchFolder root;
  root.write("proc/stat", "cpu0 9 9 9 9 9 9 9 9\n");
  root.write("proc/vmstat", "pswpin 5\n");
  const auto heat = [&] {
    const Activity activity = read_activity({0}, {}, root.path());
    return std::pair<int, bool>(activity.thermal_events, activity.is_hot);
  };
  const std::string cooling = "sys/class/thermal/cooling_device";
  root.write(cooling + "0/type", "pwm-fan\n");
  root.write(cooling + "0/cur_state", "3\n");
  root.write(cooling + "1/type", "cpufreq-cpu0\n");
  root.write(cooling + "1/stats/total_trans", "4\n");
  root.write("sys/class/hwmon/hwmon0/name", "nvme\n");
  root.write("sys/class/hwmon/hwmon0/temp1_input", "99000\n");
  root.write("sys/class/hwmon/hwmon1/name", "k10temp\n");
  root.write("sys/class/hwmon/hwmon1/temp1_input", "70000\n");
  EXPECT_EQ(heat(), std::pair(4, false));
  root.write(cooling + "1/cur_state", "2\n");
  EXPECT_EQ(heat(), std::pair(4, true));
  root.write(cooling + "1/cur_state", "0\n");
  root.write("sys/class/hwmon/hwmon1/temp1_input", "95125\n");
  EXPECT_EQ(heat(), std::pair(4, true));
  EXPECT_THAT(disturbances({}, {.is_hot = true}, 1, 1), ElementsAre(HasSubstr("hot")));
}

TEST(Disturbances, OtherWorkCountsOnlyWhereItLeavesTooFewCpus) {
  const Activity one_other{.clock_s = 10, .own_s = 10, .idle_s = 20, .counted_s = 40};
  EXPECT_THAT(disturbances({}, one_other, 4, 4), ElementsAre(HasSubstr("took 1.0 of its 4 CPUs")));
  EXPECT_THAT(disturbances({}, one_other, 4, 3), IsEmpty());
  EXPECT_THAT(disturbances({}, {.clock_s = 10, .own_s = 35, .idle_s = 4, .counted_s = 40}, 4, 4),
              IsEmpty());
}

TEST(Disturbances, AKernelThatCountsNothingIsNotBusy) {
  EXPECT_THAT(disturbances({}, {.clock_s = 10}, 4, 4), IsEmpty());
}

TEST(Disturbances, SwappingAndHeatAreNamedIfTheyHappenMeanwhile) {
  const Activity after{.swapped_pages = 10'000, .thermal_events = 1};
  EXPECT_THAT(disturbances({}, after, 1, 1), ElementsAre(HasSubstr("swapping"), HasSubstr("hot")));
  EXPECT_THAT(disturbances(after, after, 1, 1), IsEmpty());
}

TEST(ScalingGovernor, IsOneThatIsFreeToMoveAChosenCpu) {
  const ScratchFolder root;
  const std::string cpu = "sys/devices/system/cpu/cpu";
  root.write(cpu + "0/cpufreq/scaling_governor", "performance\n");
  root.write(cpu + "1/cpufreq/scaling_governor", "ondemand\n");
  root.write(cpu + "1/cpufreq/scaling_min_freq", "600000\n");
  root.write(cpu + "1/cpufreq/scaling_max_freq", "1500000\n");
  EXPECT_EQ(scaling_governor({0, 1}, root.path()), "ondemand");
  EXPECT_EQ(scaling_governor({0, 2}, root.path()), std::nullopt);
  root.write(cpu + "1/cpufreq/scaling_min_freq", "1500000\n");
  EXPECT_EQ(scaling_governor({0, 1}, root.path()), std::nullopt);
}

}  // namespace
}  // namespace shardprof
