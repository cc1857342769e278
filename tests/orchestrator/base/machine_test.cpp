#include "orchestrator/base/machine.hpp"

#include <gmock/gmock.h>

#include "tests/support/scratch_folder.hpp"

namespace shardprof {
namespace {

class AvailableMemory : public testing::Test {
 protected:
  AvailableMemory() { root.write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n"); }
  ScratchFolder root;
};

TEST_F(AvailableMemory, IsTheKernelsFigureWithoutALimit) {
  root.write("proc/self/cgroup", "0::/job\n");
  root.write("sys/fs/cgroup/job/memory.max", "max\n");
  EXPECT_EQ(available_memory_bytes(root.path()), 8000 * 1024);
}

TEST_F(AvailableMemory, FollowsAnAncestorsLimitAndCountsItsPageCacheAsFree) {
  root.write("proc/self/cgroup", "0::/slice/job\n");
  root.write("sys/fs/cgroup/slice/job/memory.max", "max\n");
  root.write("sys/fs/cgroup/slice/memory.max", "5000\n");
  root.write("sys/fs/cgroup/slice/memory.current", "3000\n");
  root.write("sys/fs/cgroup/slice/memory.stat", "anon 2300\ninactive_file 500\nactive_file 200\n");
  EXPECT_EQ(available_memory_bytes(root.path()), 2700);
}

TEST_F(AvailableMemory, AContainerHasOnlyItsLimitInAll) {
  root.write("proc/meminfo", "MemTotal: 9000 kB\n");
  root.write("proc/self/cgroup", "0::/job\n");
  EXPECT_EQ(total_memory_bytes(root.path()), 9000 * 1024);
  root.write("sys/fs/cgroup/job/memory.max", "5000\n");
  root.write("sys/fs/cgroup/job/memory.current", "3000\n");
  EXPECT_EQ(total_memory_bytes(root.path()), 5000);
}

TEST_F(AvailableMemory, FollowsVersion1InAContainerThatSeesOnlyItsOwnGroup) {
  root.write("proc/self/cgroup", "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n");
  root.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "4000\n");
  root.write("sys/fs/cgroup/memory/memory.usage_in_bytes", "1500\n");
  root.write("sys/fs/cgroup/memory/memory.stat", "total_inactive_file 100\n");
  EXPECT_EQ(available_memory_bytes(root.path()), 2600);
}

}  // namespace
}  // namespace shardprof
