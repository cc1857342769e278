#include <gmock/gmock.h>

#include "common/error.hpp"
#include "orchestrator/base/machine.hpp"
#include "tests/support/scratch_folder.hpp"

namespace shardprof {
namespace {

TEST(CpuList, IsReadAndWrittenAsTasksetHasIt) {
  EXPECT_EQ(parse_cpus("8, 0-2,2"), (Cpus{0, 1, 2, 8}));
  EXPECT_EQ(cpus_text({0, 1, 2, 8, 10, 11}), "0-2,8,10-11");
  for (const char* bad : {"", "a", "3-1", "-1", "1-", "1-2-3", "0,", "0-99999999", "1.5"}) {
    EXPECT_THROW(parse_cpus(bad), UsageError) << bad;
  }
}

TEST(DefaultThreads, AreOnePerAllowedPhysicalCore) {
  const ScratchFolder root;
  EXPECT_EQ(default_threads({0, 1, 5}, root.path()), 3);
  for (const std::string cpu : {"0", "5"}) {
    root.write("sys/devices/system/cpu/cpu" + cpu + "/topology/thread_siblings_list", "0,5\n");
  }
  EXPECT_EQ(default_threads({0, 1, 5}, root.path()), 2);
}

TEST(DefaultThreads, FollowTheTightestQuotaOfVersion2) {
  const ScratchFolder root;
  root.write("proc/self/cgroup", "0::/slice/job\n");
  root.write("sys/fs/cgroup/slice/job/cpu.max", "max 100000\n");
  EXPECT_EQ(default_threads({0, 1, 2, 3}, root.path()), 4);
  root.write("sys/fs/cgroup/slice/cpu.max", "250000 100000\n");
  EXPECT_EQ(default_threads({0, 1, 2, 3}, root.path()), 2);
}

TEST(DefaultThreads, FollowAQuotaOfVersion1DownToOne) {
  const ScratchFolder root;
  root.write("proc/self/cgroup", "5:cpu,cpuacct:/docker/abc\n");
  root.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  root.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(default_threads({0, 1}, root.path()), 2);
  root.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "50000\n");
  EXPECT_EQ(default_threads({0, 1}, root.path()), 1);
}

}  // namespace
}  // namespace shardprof
