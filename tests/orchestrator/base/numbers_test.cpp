#include <gmock/gmock.h>

#include "common/error.hpp"
#include "orchestrator/base/units.hpp"

namespace shardprof {
namespace {

TEST(ParseShape, TakesEachSpelling) {
  for (const char* text :
       {"3,224,224", "3x224x224", "(3, 224, 224)", "[3,224,224]", " 3 X 224 × 224 "}) {
    EXPECT_EQ(sizes_at(parse_shape(text), {.batch = 8}), (Shape{8, 3, 224, 224})) << text;
  }
  EXPECT_EQ(sizes_at(parse_shape("(128,):int64"), {.batch = 2}), (Shape{2, 128}));
  EXPECT_EQ(parse_shape("128:int64").dtype, "torch.int64");
  EXPECT_EQ(parse_shape("4:torch.complex64").dtype, "torch.complex64");
  EXPECT_EQ(sizes_at(parse_shape("()"), {.batch = 5}), (Shape{5}));
}

TEST(ParseShape, RefusesWhatIsNoShape) {
  for (const char* text :
       {"", "3,,4", "0", "-1", "3.5", "a", "3:", "3:a:b", "(3", "3 4", "1,024"}) {
    EXPECT_THROW(parse_shape(text), UsageError) << text;
  }
}

TEST(ParseSize, TellsDecimalUnitsFromBinaryOnes) {
  EXPECT_EQ(parse_size("2GB"), 2'000'000'000U);
  EXPECT_EQ(parse_size("2 GiB"), 2'147'483'648U);
  EXPECT_EQ(parse_size("1.5mb"), 1'500'000U);
  EXPECT_EQ(parse_size("4096B"), 4096U);
  EXPECT_EQ(parse_size("8000000000"), 8'000'000'000U);
  EXPECT_EQ(parse_size("0"), 0U);
  EXPECT_EQ(parse_size("0 GiB"), 0U);
  for (const char* text :
       {"", "GB", "-1GB", "24", "0.5", "24576", "0XB", "1,5GB", "2 XB", "1e30GB", "nan"}) {
    EXPECT_THROW(parse_size(text), UsageError) << text;
  }
}

TEST(ParseTokens, CountsInPowersOf1024) {
  EXPECT_EQ(parse_tokens("8k"), 8192);
  EXPECT_EQ(parse_tokens("32 K"), 32768);
  EXPECT_EQ(parse_tokens("1.5k"), 1536);
  EXPECT_EQ(parse_tokens("1M"), 1 << 20);
  EXPECT_EQ(parse_tokens("8000"), 8000);
  EXPECT_EQ(parse_tokens("8.0"), 8);
  for (const char* text : {"", "k", "1.1k", "8kB", "8.000", "8,000", "8 000", "8.000k", "1e308M"}) {
    EXPECT_EQ(parse_tokens(text), std::nullopt) << text;
  }
}

TEST(ParseShape, ReadsWhatShapeTextWrites) {
  for (const char* text : {"3,224,224", "128:torch.int64", "()"}) {
    EXPECT_EQ(shape_text(parse_shape(text)), text);
  }
}

TEST(TensorSize, IsRefusedPastTheLimitWithoutOverflow) {
  EXPECT_NO_THROW(check_tensor_size(parse_shape("3,4096,4096"), {.batch = 64}));
  EXPECT_THROW(check_tensor_size(parse_shape("4294967296,4294967296"), {.batch = 1}), Error);
}

TEST(Format, KeepsThreeDigitsAcrossAChangeOfUnit) {
  EXPECT_EQ(format_bytes(2362368), "2.36 MB");
  EXPECT_EQ(format_bytes(999'600), "1.00 MB");
  EXPECT_EQ(format_bytes(32), "32 B");
  EXPECT_EQ(format_seconds(0.0143), "14.3 ms");
  EXPECT_EQ(format_seconds(0.09996), "100 ms");
  EXPECT_EQ(format_clock(7265), "2:01:05");
}

TEST(Numbers, ABandwidthTellsBitsFromBytes) {
  for (const char* text : {"1Gbps", "1 gbps", "1000Mbit/s", "1Gb/s", "125MB/s", "0.125 GBps"}) {
    EXPECT_EQ(parse_bandwidth(text), 125e6) << text;
  }
  for (const char* text :
       {"1000 Mbits/sec", "1 GBit/s", "1GbE", "125 MByte/s", "125 MB/sec", "1\u00A0Gb/s"}) {
    EXPECT_EQ(parse_bandwidth(text), 125e6) << text;
  }
  EXPECT_EQ(parse_bandwidth("8Mibit/s"), 1 << 20);
  EXPECT_EQ(parse_bandwidth("1 MBytes/sec"), 1 << 20);  // as iperf counts
  for (const char* text : {"", "1000", "1GB", "1GBPS", "10mb/s", "0Gbps", "-1Gbps", "1,5Gbps"}) {
    EXPECT_THROW(parse_bandwidth(text), UsageError) << text;
  }
}

TEST(Numbers, ADurationNeedsAUnit) {
  EXPECT_EQ(parse_duration("0.5ms"), 0.0005);
  EXPECT_EQ(parse_duration("50 µs"), 0.00005);
  EXPECT_EQ(parse_duration("0"), 0);
  EXPECT_EQ(parse_duration("5 msec"), 0.005);
  EXPECT_DOUBLE_EQ(parse_duration("2 minutes"), 120);
  for (const char* text : {"", "2", "-1ms", "1 day", "ms"}) {
    EXPECT_THROW(parse_duration(text), UsageError) << text;
  }
}

}  // namespace
}  // namespace shardprof
