#include "common/channel.hpp"

#include <gmock/gmock.h>
#include <sys/mman.h>

#include "common/error.hpp"

namespace shardprof {
namespace {

Segment segment_of(std::size_t size, std::byte value) {
  const std::vector<std::byte> bytes(size, value);
  return Segment::publish(size, {{0, bytes}});
}

TEST(Channel, CarriesAMessageLargerThanAnySocketBufferAndItsAttachment) {
  const auto [left, right] = Channel::connected_pair();
  const std::string path(5'000'000, 'x');
  ASSERT_TRUE(left.send(msg::Load{.files = {{7, path, {{"tied", 12}}}}, .device = "cpu"},
                        segment_of(3, std::byte{9}).fd()));

  Packet packet = right.receive().value();

  const msg::LayerFile& file = std::get<msg::Load>(packet.message).files.at(0);
  EXPECT_EQ(file.layer, 7);
  EXPECT_TRUE(file.path == path);
  EXPECT_EQ(file.shared_weights, (SharedWeights{{"tied", 12}}));
  EXPECT_EQ(Segment::adopt(std::move(packet.attachment)).map_read_only().bytes()[2], std::byte{9});
}

TEST(Channel, CarriesMessagesOfEverySizeAroundThatOfADatagram) {
  const auto [left, right] = Channel::connected_pair();
  const Segment segment = segment_of(3, std::byte{9});
  for (std::size_t size = 1900; size < 2200; ++size) {
    const std::string cause(size, 'x');
    const bool attaches = size % 2 == 0;
    ASSERT_TRUE(left.send(msg::Failed{cause}, attaches ? segment.fd() : -1));
    const Packet packet = right.receive().value();
    EXPECT_TRUE(std::get<msg::Failed>(packet.message).cause == cause) << size;
    EXPECT_EQ(static_cast<bool>(packet.attachment), attaches) << size;
  }
}

TEST(Channel, ReportsThatTheOtherSideHasGone) {
  const Channel lonely = Channel::connected_pair().first;
  EXPECT_FALSE(lonely.send(msg::Done{}));
  EXPECT_FALSE(lonely.receive().has_value());
}

TEST(Messages, EveryTruncationIsRefused) {
  const Bytes whole = msg::encode(msg::Passed{.time = {1.5}, .outputs = {{"torch.bool", {2}, 2}}});
  for (std::size_t size = 0; size < whole.size(); ++size) {
    EXPECT_THROW(msg::decode(std::as_bytes(std::span(whole).first(size))), Error) << size;
  }
}

TEST(Messages, AFloatInPlaceOfAnIntegerIsRefused) {
  Bytes bytes = msg::encode(msg::Forked{7});
  bytes.pop_back();
  bytes.insert(bytes.end(), {0xFA, 0x7F, 0x00, 0x00, 0x00});  // CBOR for 1.7e38
  EXPECT_THROW(msg::decode(std::as_bytes(std::span(bytes))), Error);
}

TEST(Segment, AWriteToACopyStaysInIt) {
  const Segment segment = segment_of(10, std::byte{1});
  const Mapping copy = segment.map_copy_on_write();
  copy.bytes()[0] = std::byte{2};
  EXPECT_EQ(segment.map_read_only().bytes()[0], std::byte{1});
  EXPECT_EQ(::write(segment.fd(), "x", 1), -1);
}

TEST(Segment, MemoryThatCanStillChangeIsRefused) {
  EXPECT_THROW(Segment::adopt(UniqueFd(::memfd_create("open", MFD_ALLOW_SEALING))), Error);
}

TEST(SampleShape, LeavesOutTheBatchOnlyWhereThereIsOne) {
  EXPECT_EQ(sample_shape({8, 197, 768}, 8, nullptr), (Shape{197, 768}));
  EXPECT_EQ(sample_shape({197, 64}, 8, nullptr), (Shape{197, 64}));
  const TensorSpec table{.dims = {{8}, {64}}};
  EXPECT_EQ(sample_shape({8, 64}, 8, &table), (Shape{8, 64}));
  const TensorSpec heads{.dims = {Dim::batch(12), {64}}};
  EXPECT_EQ(sample_shape({96, 64}, 8, &heads), (Shape{12, 64}));
  const TensorSpec pairs{.dims = {Dim::batch(), Dim::batch()}};
  EXPECT_EQ(sample_shape({8, 8}, 8, &pairs), (Shape{8}));
}

}  // namespace
}  // namespace shardprof
