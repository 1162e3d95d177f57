#include <regex>
#include <sstream>

#include "base/units.h"
#include "tests/kvm/support.h"

namespace thaw::test {
namespace {

std::vector<std::string> pages() {
  std::vector<std::string> found{"README.md"};
  for (const auto& name : list_folder(checked_out("docs"))) {
    if (name.ends_with(".md")) found.push_back("docs/" + name);
  }
  return found;
}

std::vector<std::string> blocks_of(const std::string& page, std::string_view language) {
  const auto text = read_file(checked_out(page), kMiB), opening = concat("```", language, '\n');
  std::vector<std::string> blocks;
  for (auto at = text.find(opening); at != std::string::npos; at = text.find(opening, at)) {
    at += opening.size();
    blocks.push_back(text.substr(at, text.find("```", at) - at));
  }
  return blocks;
}

Ran run_script(const TempFolder& folder, const std::string& script) {
  return run_program({"env", "-C", folder.path(), "THAW_HOME=" + suite_home(), "bash", "-c",
                      concat("PATH=", built("bin"), ":$PATH\n", script)});
}

TEST(Manual, EachShellExampleRuns) {
  const TempFolder folder;
  folder.add("sales.csv", "item,price\ntea,3\n");
  folder.add("analysis.py", "open('plot.txt', 'w').write(open('sales.csv').read())");
  int count = 0;
  for (const auto& page : pages()) {
    for (const auto& block : blocks_of(page, "sh")) {
      const auto ran = run_script(folder, "set -e\n" + block);
      EXPECT_EQ(ran.code, 0) << page << '\n' << block << ran.err;
      ++count;
    }
  }
  EXPECT_GE(count, 3);
}

// The sessions of one page share a shell. Each command's output ends with a zero byte.
TEST(Manual, EachSessionPrintsWhatItShows) {
  std::size_t count = 0;
  for (const auto& page : pages()) {
    std::string script = "exec 2>&1\n";
    std::vector<std::pair<std::string, std::string>> steps;
    for (const auto& block : blocks_of(page, "shell-session")) {
      std::istringstream lines{block};
      for (std::string line; std::getline(lines, line);) {
        if (line.starts_with("$ ")) {
          script += line.substr(2) + "\nprintf '\\0'\n";
          steps.emplace_back(line, "");
        } else {
          steps.back().second += line + '\n';
        }
      }
    }
    if (steps.empty()) continue;
    std::istringstream outputs{run_script(TempFolder{}, script).out};
    for (const auto& [command, shown] : steps) {
      std::string printed;
      ASSERT_TRUE(std::getline(outputs, printed, '\0')) << page << ": " << command;
      // A template's first use says that it is being built.
      printed = std::regex_replace(printed, std::regex{"thaw: building a template.*\n"}, "");
      const auto literal = std::regex_replace(shown, std::regex{R"([\\^$.|?*+()[\]{}])"}, R"(\$&)");
      const std::regex pattern{std::regex_replace(literal, std::regex{R"((\\\.){3})"}, R"([\s\S]*)")};
      EXPECT_TRUE(std::regex_match(printed, pattern)) << page << ": " << command << "\nprinted: " << printed;
    }
    count += steps.size();
  }
  EXPECT_GE(count, 30U);
}

// Which other tests run.
TEST(Manual, EachCppExampleIsPartOfAProgram) {
  const auto squeezed = [](std::string text) {
    std::erase(text, ' ');
    return text;
  };
  const auto blocks = blocks_of("docs/embedding.md", "cpp");
  ASSERT_EQ(blocks.size(), 2U);
  EXPECT_THAT(squeezed(read_file(checked_out("examples/embed.cpp"), kMiB)), HasSubstr(squeezed(blocks.front())));
  EXPECT_THAT(squeezed(read_file(checked_out("examples/pool.cpp"), kMiB)), HasSubstr(squeezed(blocks.back())));
}

}  // namespace
}  // namespace thaw::test
