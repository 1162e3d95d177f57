#include <gtest/gtest.h>

#include "devices/ioapic.h"
#include "devices/serial.h"

namespace thaw::test {
namespace {

class SerialTest : public ::testing::Test {
 protected:
  static constexpr std::uint16_t kData = 0, kEnable = 1, kCause = 2, kLineControl = 3, kLineStatus = 5;

  std::string printed_;
  unsigned interrupts_ = 0;
  Serial serial_{[this](char byte) { printed_ += byte; }, [this] { ++interrupts_; }, {}};
};

TEST_F(SerialTest, PrintsAndAsksForEachNextByte) {
  serial_.write(kEnable, 2);
  EXPECT_EQ(serial_.read(kCause), 2);
  EXPECT_EQ(serial_.read(kCause), 1);
  serial_.write(kData, 'h');
  serial_.write(kData, 'i');
  EXPECT_EQ(printed_, "hi");
  EXPECT_EQ(interrupts_, 3U);
}

TEST_F(SerialTest, TheDivisorIsNotOutput) {
  serial_.write(kLineControl, 0x80);
  serial_.write(kData, 12);
  EXPECT_EQ(serial_.read(kData), 12);
  EXPECT_EQ(printed_, "");
}

TEST_F(SerialTest, InputInterruptsAndIsBounded) {
  serial_.write(kEnable, 1);
  EXPECT_EQ(serial_.type("a" + std::string(2 * Serial::kMaxInput, 'b')), Serial::kMaxInput);
  EXPECT_EQ(interrupts_, 1U);
  EXPECT_EQ(serial_.read(kLineStatus) & 1, 1);
  EXPECT_EQ(serial_.read(kData), 'a');
}

TEST_F(SerialTest, InputOutlastsADriverThatEmptiesThePortAsItStarts) {
  constexpr std::uint16_t kModemControl = 4;
  serial_.type("a");
  EXPECT_EQ(serial_.read(kLineStatus) & 1, 0);
  serial_.read(kData);
  serial_.write(kModemControl, 3);
  EXPECT_EQ(serial_.read(kData), 'a');
}

TEST_F(SerialTest, AFloodKeepsOnlyItsEnd) {
  for (int i = 0; i < 1'000'000; ++i) serial_.write(kData, 'x');
  serial_.write(kData, '!');
  EXPECT_EQ(serial_.tail(), std::string(Serial::kTailSize - 1, 'x') + '!');
}

class IoApicTest : public ::testing::Test {
 protected:
  void set(std::uint32_t index, std::uint32_t value) {
    ioapic_.write(0, std::as_bytes(std::span{&index, 1}));
    ioapic_.write(0x10, std::as_bytes(std::span{&value, 1}));
  }

  std::vector<std::pair<std::uint32_t, std::uint32_t>> sent_;
  IoApic ioapic_{[this](IoApic::Message message) { sent_.emplace_back(message.address, message.data); }, {}};
};

TEST_F(IoApicTest, AnEdgeWaitsForItsUnmasking) {
  ioapic_.raise(5);
  set(0x1b, 3U << 24);
  EXPECT_TRUE(sent_.empty());
  set(0x1a, 0x31);
  set(0x1a, 0x31);
  EXPECT_EQ(sent_, (decltype(sent_){{0xfee0'3000, 0x31}}));
}

TEST_F(IoApicTest, RegistersThatDoNotExistChangeNothing) {
  for (std::uint32_t index = 0x10 + 2 * IoApicState::kPins; index < 0x100; ++index) set(index, 0x31);
  EXPECT_EQ(ioapic_.state().routes, IoApicState{}.routes);
}

}  // namespace
}  // namespace thaw::test
