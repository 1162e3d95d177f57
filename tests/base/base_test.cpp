#include <sys/fsuid.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "base/codec.h"
#include "base/draft.h"
#include "base/kvm_host.h"
#include "base/rpc.h"
#include "base/socket.h"
#include "base/units.h"
#include "tests/support/files.h"
#include "tests/support/matchers.h"

namespace thaw::test {
namespace {

using namespace std::string_literals;

struct Sample {
  std::uint16_t number = 0;
  std::vector<std::string> words;
  std::optional<std::uint8_t> maybe;
  bool operator==(const Sample&) const = default;
  void fields(auto& codec) { codec(number, words, maybe); }
};

TEST(Codec, HasAFixedEncoding) {
  const Sample sample{0x0102, {"ab", ""}, 7};
  const auto bytes =
      "\x02\x01"
      "\x02\0\0\0"
      "\x02\0\0\0ab"
      "\0\0\0\0"
      "\x01\x07"s;
  EXPECT_EQ(encode(sample), bytes);
  EXPECT_EQ(decode<Sample>(bytes), sample);
}

TEST(Codec, RefusesEveryTruncationAndAnyExcess) {
  const auto bytes = encode(Sample{1, {"one", "two"}, 3});
  for (std::size_t size = 0; size < bytes.size(); ++size)
    EXPECT_THROW(decode<Sample>(bytes.substr(0, size)), RequestError);
  EXPECT_THROW(decode<Sample>(bytes + 'x'), RequestError);
}

TEST(Codec, AHugeCountAllocatesNothing) {
  EXPECT_THROW(decode<std::vector<Sample>>("\xff\xff\xff\xff"), RequestError);
  EXPECT_THROW(decode<std::string>("\xff\xff\xff\xff"), RequestError);
}

TEST(Units, SizesAreBinaryInEverySpelling) {
  for (const char* text : {"256M", "256MB", "256MiB", "256m", "0.25g", "262144K"}) {
    EXPECT_EQ(parse_size("--memory", text), 256 * kMiB) << text;
  }
}

TEST(Units, ABadSizeNamesItsOption) {
  for (const char* text : {"256", "", "M", "12parsecs", "-1M", "1e3M", "1..2M", "99999999999999999999G", "1 M"}) {
    EXPECT_THAT(error_of([&] { parse_size("--memory", text); }), HasSubstr("--memory")) << text;
  }
}

TEST(Units, ABareTimeIsSeconds) {
  EXPECT_EQ(parse_duration("--timeout", "5"), 5s);
  EXPECT_EQ(parse_duration("--timeout", "0.5"), 500ms);
  EXPECT_EQ(parse_duration("--timeout", "500ms"), 500ms);
  EXPECT_EQ(parse_duration("--timeout", "2m"), 2min);
  for (const char* text : {"0", "-1", "soon", "5x", "nan", "99999999999999d"}) {
    EXPECT_THAT(error_of([&] { parse_duration("--timeout", text); }), HasSubstr("--timeout")) << text;
  }
}

TEST(Units, ACountIsAWholePositiveNumber) {
  EXPECT_EQ(parse_count("--cpus", "12"), 12U);
  for (const char* text : {"0", "-1", "1.5", "two", "4294967296", ""})
    EXPECT_THROW(parse_count("--cpus", text), RequestError);
}

TEST(Text, ForeignTextStaysOnOneLineAndOffTheTerminal) {
  EXPECT_EQ(quote("a\nb\x1b[2J\xc2\x9b é"), "'a\\nb\\x1b[2J\\u009b é'");
}

TEST(Text, Utf8IsCheckedStrictly) {
  for (const auto& text : {""s, "\0"s, "Đà Nẵng"s, "\xf4\x8f\xbf\xbf"s}) EXPECT_TRUE(is_utf8(text));
  for (const char* text : {"\x80", "\xe2\x82", "\xc0\xaf", "\xed\xa0\x80", "\xf4\x90\x80\x80", "\xff", "\xc3("}) {
    EXPECT_FALSE(is_utf8(text));
  }
}

TEST(Text, Base64MatchesRfc4648) {
  EXPECT_EQ(base64(""), "");
  EXPECT_EQ(base64("f"), "Zg==");
  EXPECT_EQ(base64("fo"), "Zm8=");
  EXPECT_EQ(base64("foobar"), "Zm9vYmFy");
}

TEST(Datagram, CarriesDescriptors) {
  const SocketPair pair{SOCK_SEQPACKET};
  const auto file = memory_file("inside");
  ASSERT_TRUE(send_datagram(pair.ours.get(), "note", std::array{file.get()}));
  const auto received = receive_datagram(pair.theirs.get()).value();
  EXPECT_EQ(received.data, "note");
  EXPECT_EQ(contents_of(received.fds.at(0).get()), "inside");
}

TEST(Datagram, LastWordsSurviveAPeerThatLeftMessagesUnread) {
  SocketPair pair{SOCK_SEQPACKET};
  send_datagram(pair.ours.get(), "never read");
  send_datagram(pair.theirs.get(), "last message");
  pair.theirs.reset();
  EXPECT_EQ(receive_datagram(pair.ours.get()).value().data, "last message");
  EXPECT_FALSE(receive_datagram(pair.ours.get()));
  EXPECT_FALSE(send_datagram(pair.ours.get(), "too late"));
}

TEST(KvmHost, WithoutTheFlagsTheDeviceIsNotOpened) {
  const HostCpu cpu{"cpu:type:x86,ven0000fam0006mod0085:feature:,0000,0084,00C1\n"};
  EXPECT_THAT(error_of([&] { open_kvm(cpu, "/dev/null"); }), HasSubstr("scripts/with-kvm"));
}

TEST(KvmHost, AMissingDeviceNamesTheModule) {
  EXPECT_THAT(error_of([] { open_kvm(HostCpu{"feature:,0085"}, "/nowhere/kvm"); }), HasSubstr("modprobe kvm_intel"));
  EXPECT_THAT(error_of([] { open_kvm(HostCpu{"feature:,00C2"}, "/nowhere/kvm"); }), HasSubstr("modprobe kvm_amd"));
}

TEST(KvmHost, NoPermissionNamesTheGroup) {
  const TempFolder folder;
  const auto device = folder.add("kvm", "");
  ::chmod(device.c_str(), 0);
  const auto before = ::setfsuid(65534);  // Root would pass any mode. For another user this does nothing.
  const auto error = error_of([&] { open_kvm(HostCpu{"feature:,00C2"}, device); });
  ::setfsuid(static_cast<uid_t>(before));
  EXPECT_THAT(error, HasSubstr("usermod -aG kvm"));
}

struct Growing {
  static constexpr std::uint8_t kType = 16;
  std::string first, second = "usual";

  void fields(auto& codec) {
    codec(first);
    codec.since(2, second);
  }
};

TEST(Codec, AnOldVersionLeavesNewFieldsAtTheirDefaults) {
  const Growing value{"a", "b"};
  EXPECT_EQ(encode_version(1, value), encode(value.first));
  EXPECT_EQ(decode<Growing>(encode(value.first), 1).second, "usual");
  EXPECT_EQ(decode<Growing>(encode(value), 2).second, "b");
  EXPECT_THROW(decode<Growing>(encode(value.first), 2), RequestError);
}

TEST(Rpc, CarriesAnySizeWithItsFilesButOnlyForATrustedPeer) {
  const SocketPair pair{SOCK_SEQPACKET};
  const Growing large{random_bytes(kMiB, 1)};
  for (int i = 0; i < 2; ++i) ASSERT_TRUE(rpc::send(pair.ours.get(), large, std::array{memory_file("part").get()}));
  const auto message = rpc::receive(pair.theirs.get(), rpc::Size::kAny).value();
  EXPECT_EQ(message.as<Growing>().first, large.first);
  EXPECT_EQ(contents_of(message.fd(0)), "part");
  EXPECT_THROW(message.fd(1), RequestError);
  EXPECT_THROW(rpc::receive(pair.theirs.get(), rpc::Size::kDatagram).value().as<Growing>(), RequestError);
  EXPECT_FALSE(rpc::receive(pair.theirs.get(), rpc::Size::kAny, Clock::now()));
}

TEST(Rpc, AFailureKeepsItsKindAndStaysText) {
  const auto passed_on = [](const std::exception& error) {
    return kind_thrown_by([&] { rpc::Message{{rpc::pack(rpc::Failed::of(error))}}.as_reply<rpc::Done>(); });
  };
  EXPECT_EQ(passed_on(RequestError{"a"}), ErrorKind::kRequest);
  EXPECT_EQ(passed_on(NotFoundError{"a"}), ErrorKind::kNotFound);
  EXPECT_EQ(passed_on(GuestError{"a"}), ErrorKind::kGuest);
  EXPECT_EQ(passed_on(HostError{"a"}), ErrorKind::kHost);
  EXPECT_EQ(passed_on(std::system_error{ENOSPC, std::generic_category(), "a"}), ErrorKind::kCapacity);
  EXPECT_EQ(error_of([] { rpc::Failed{ErrorKind{99}, "a\n"}.raise(); }), "a\\n");
}

TEST(Errors, AContextKeepsTheKindAndTheErrno) {
  try {
    with_context("first", [] { throw FileError{ENOENT, "second"}; });
    ADD_FAILURE();
  } catch (const FileError& error) {
    EXPECT_STREQ(error.what(), "first: second: No such file or directory");
    EXPECT_EQ(kind_of(error), ErrorKind::kNotFound);
  }
  EXPECT_THROW(with_context("first", [] { throw_system_error(EMFILE, "second"); }), CapacityError);
  EXPECT_THROW(with_context("first", [] { throw GuestError{"second"}; }), GuestError);
  EXPECT_EQ(with_flag_names("`cpu_time`, `mounts` and `other`"), "--cpu-time, --mount and `other`");
}

TEST(Draft, IsCollectedOnlyOnceItsOwnerHasGone) {
  const TempFolder folder;
  folder.add("abandoned/file", "1");
  const Draft under_way{folder / "draft-"};
  EXPECT_GT(collect_folder(folder.path(), [](const auto&) { return false; }), 0U);
  EXPECT_EQ(list_folder(folder.path()), std::vector{under_way.path().substr(folder.path().size() + 1)});
}

}  // namespace
}  // namespace thaw::test
