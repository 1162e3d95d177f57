#include <future>

#include "apps/mcp/files.h"
#include "apps/mcp/sandboxes.h"
#include "tests/support/matchers.h"

namespace thaw::test {
namespace {

using namespace mcp;

std::string excerpt_of(std::string_view text, std::size_t limit, std::size_t piece) {
  Excerpt excerpt{limit};
  for (std::size_t at = 0; at < text.size(); at += piece) excerpt.add(text.substr(at, piece));
  return excerpt.text();
}

std::string edited(std::string text, const Edit& edit) {
  apply_edit(text, edit);
  return text;
}

TEST(McpExcerpt, KeepsBothEndsHoweverTheyArrive) {
  for (const std::size_t piece : {1U, 3U, 100U}) {
    EXPECT_EQ(excerpt_of("abcdef", 6, piece), "abcdef");
    EXPECT_EQ(excerpt_of("abcdefg", 6, piece), "abc\n[1 bytes left out]\nefg");
    EXPECT_EQ(excerpt_of("abcdefghijklmnopqrstuvwxyz", 4, piece), "ab\n[22 bytes left out]\nyz");
    EXPECT_EQ(excerpt_of("€€€€€€", 10, piece), "€\n[12 bytes left out]\n€");
    EXPECT_EQ(excerpt_of("abc", 0, piece), "\n[3 bytes left out]\n");
  }
}

TEST(McpImage, IsKnownByItsBytes) {
  EXPECT_EQ(as_image("\xff\xd8\xff\xe0").value_or(Image{}).mime, "image/jpeg");
  EXPECT_EQ(as_image("RIFF1234WEBP").value_or(Image{}).mime, "image/webp");
  for (const char* other : {"", "RIFF", "RIFF1234WAVE", "<svg/>"}) EXPECT_FALSE(as_image(other)) << other;
}

TEST(McpImage, IsLeftOutWhenTooLargeAloneOrWithTheOthers) {
  constexpr std::size_t kLargest = 3 << 20;
  Answer answer;
  for (const auto size : {kLargest + 1, kLargest, kLargest, kLargest}) {
    answer.add_image("GIF89a" + std::string(size - 6, 'x'), kLargest);
  }
  EXPECT_EQ(answer.images.size(), 2U);
  EXPECT_EQ(answer.text,
            "[a picture over 3M was left out]\n[a picture was left out, since the others fill the answer]");
}

TEST(McpPage, SaysWhereToGoOn) {
  EXPECT_EQ(page_of("", {}, 9), "[empty]");
  EXPECT_EQ(page_of("a\nb\nc", {}, 9), "a\nb\nc");
  EXPECT_EQ(page_of("a\nb\nc\n", {.first = 3}, 9), "c\n");
  EXPECT_EQ(page_of("a\nb\nc\n", {.first = 2, .count = 1}, 9), "b\n[there are 3 lines; go on with offset 3]");
  EXPECT_EQ(page_of("a\nb\nc\n", {}, 5), "a\nb\n[there are 3 lines; go on with offset 3]");
  EXPECT_EQ(page_of("a€€", {}, 5), "a€\n[line 1 has 7 bytes, and is cut short]");
  EXPECT_EQ(error_of([] { page_of("a\n", {.first = 2}, 9); }), "there is no line 2; the last is 1");
}

TEST(McpEdit, ChangesOnlyWhatIsUnambiguous) {
  EXPECT_EQ(edited("a b c", {"b", "bb"}), "a bb c");
  EXPECT_EQ(edited("a a", {"a", "aa", true}), "aa aa");
  EXPECT_EQ(edited("a\r\nb\r\n", {"a\nb", "1\n2\r\n3"}), "1\r\n2\r\n3\r\n");
  EXPECT_EQ(edited("a\r\nb\n", {"b\n", "c\n"}), "a\r\nc\n");
  EXPECT_THAT(error_of([] { edited("a a", {"a", "b"}); }), HasSubstr("more than once"));
  EXPECT_THAT(error_of([] { edited("aaa", {"aa", "b"}); }), HasSubstr("more than once"));
  EXPECT_THAT(error_of([] { edited("a", {"b", ""}); }), HasSubstr("not in the file"));
  EXPECT_THAT(error_of([] { edited("a", {"", "b"}); }), HasSubstr("empty"));
}

TEST(McpLanes, KeepTheirOrderAndPassEachOther) {
  std::string order;
  std::promise<void> passed;
  {
    Lanes lanes;
    lanes.add("a", "1", [&](const auto&) {
      passed.get_future().wait();
      order += '1';
    });
    lanes.add("a", "2", [&](const auto&) { order += '2'; });
    lanes.add("a", "3", [&](const auto&) { order += '3'; });
    lanes.cancel("2");
    lanes.add("b", "4", [&](const auto&) {
      order += '4';
      passed.set_value();
    });
  }
  EXPECT_EQ(order, "413");
}

TEST(McpLanes, RefuseAFloodAndStopWhatRuns) {
  Lanes lanes;
  const auto await_stop = [](const std::stop_token& stop) {
    EXPECT_TRUE(eventually([&] { return stop.stop_requested(); }));
  };
  for (int i = 0; i < 64; ++i) lanes.add("a", "1", await_stop);
  EXPECT_THAT(error_of([&] { lanes.add("b", "2", await_stop); }), HasSubstr("64 calls"));
  lanes.cancel("1");
}

}  // namespace
}  // namespace thaw::test
