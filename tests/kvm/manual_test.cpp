#include "base/units.h"
#include "tests/kvm/support.h"

namespace thaw::test {
namespace {

std::vector<std::string> blocks_of(const std::string& page, std::string_view language) {
  const auto text = read_file(checked_out(page), kMiB), opening = concat("```", language, '\n');
  std::vector<std::string> blocks;
  for (auto at = text.find(opening); at != std::string::npos; at = text.find(opening, at)) {
    at += opening.size();
    blocks.push_back(text.substr(at, text.find("```", at) - at));
  }
  return blocks;
}

TEST(Manual, EachShellExampleRuns) {
  const TempFolder folder;
  folder.add("sales.csv", "item,price\ntea,3\n");
  folder.add("analysis.py", "open('plot.txt', 'w').write(open('sales.csv').read())");
  std::vector<std::string> pages{"README.md"};
  for (const auto& name : list_folder(checked_out("docs"))) pages.push_back("docs/" + name);
  int count = 0;
  for (const auto& page : pages) {
    for (const auto& block : blocks_of(page, "sh")) {
      const auto script = concat("PATH=", built("bin"), ":$PATH\n", block);
      const auto ran = run_program({"env", "-C", folder.path(), "THAW_HOME=" + suite_home(), "bash", "-ec", script});
      EXPECT_EQ(ran.code, 0) << page << '\n' << block << ran.err;
      ++count;
    }
  }
  EXPECT_GE(count, 6);
}

// Which another test runs.
TEST(Manual, TheCppExampleIsPartOfAProgram) {
  const auto squeezed = [](std::string text) {
    std::erase(text, ' ');
    return text;
  };
  const auto blocks = blocks_of("docs/embedding.md", "cpp");
  ASSERT_EQ(blocks.size(), 1U);
  EXPECT_THAT(squeezed(read_file(checked_out("examples/embed.cpp"), kMiB)), HasSubstr(squeezed(blocks.front())));
}

}  // namespace
}  // namespace thaw::test
