#include <fcntl.h>

#include <filesystem>

#include "sandbox/installation.h"
#include "tests/support/files.h"
#include "tests/support/matchers.h"
#include "thaw/code.h"

namespace thaw::test {
namespace {

TEST(Language, ComesFromTheExtensionThenTheFirstLine) {
  EXPECT_EQ(detect_language("a.sh", "#!/usr/bin/python3"), Language::kBash);
  EXPECT_EQ(detect_language("a.mjs", ""), Language::kJavaScript);
  EXPECT_EQ(detect_language("job", "#!/bin/sh -e\nls"), Language::kBash);
  EXPECT_EQ(detect_language("job", "#! /usr/bin/env -S A=b node --flag\r\n"), Language::kJavaScript);
  EXPECT_EQ(detect_language("job", "#!/opt/bin/python3.12"), Language::kPython);
  EXPECT_EQ(detect_language("notes.txt", "print(1)"), Language::kPython);
  EXPECT_EQ(detect_language("job", "#!/usr/bin/perl"), std::nullopt);
  EXPECT_EQ(detect_language("job", "#!"), std::nullopt);
}

TEST(Language, AFileNameIsNeverAnOption) {
  EXPECT_THAT(argv_for_file(Language::kPython, "-c", ""), ::testing::ElementsAre("python3", "-u", "./-c"));
}

TEST(Language, TheFirstLinesOptionsAreKept) {
  EXPECT_THAT(argv_for_file(Language::kBash, "a", "#!/bin/bash  -eu \r\nls -l"),
              ::testing::ElementsAre("bash", "-eu", "a"));
  EXPECT_THAT(argv_for_file(Language::kBash, "a", "#!/usr/bin/python3 -O"), ::testing::ElementsAre("bash", "a"));
}

TEST(Result, HasTheContractsFields) {
  Result result{{.status = Status::kExited, .exit_code = 1, .metrics = {1.23456, 2, 3, 4}}, {"é\n", true}, {"\xff"}};
  EXPECT_EQ(result.json(),
            R"({"status":"exited","exit_code":1,"signal":null,"stdout":"é\n","stderr":"�","stdout_truncated":true,)"
            R"("stderr_truncated":false,"stderr_base64":"/w==",)"
            R"("metrics":{"start_ms":1.235,"wall_ms":2.0,"cpu_ms":3.0,"max_memory_bytes":4}})");
}

TEST(Result, HasAShellsExitCodes) {
  EXPECT_EQ((Outcome{.status = Status::kExited, .exit_code = 7}.shell_code()), 7);
  EXPECT_EQ((Outcome{.status = Status::kSignaled, .signal = 11}.shell_code()), 139);
  EXPECT_EQ((Outcome{.status = Status::kOutOfMemory, .signal = 9}.shell_code()), 137);
  EXPECT_EQ((Outcome{.status = Status::kTimeout, .signal = 9}.shell_code()), 124);
  EXPECT_EQ(Outcome{}.shell_code(), 125);
}

TEST(Asset, ADigestOlderThanItsFileIsNotBelieved) {
  const TempFolder prefix;
  const auto kernel = prefix.add("share/thaw/vmlinux", "one");
  const auto stated = prefix.add("share/thaw/vmlinux.sha256", std::string(64, 'a') + '\n');
  const Installation installation{{.prefix = prefix.path(), .home = prefix.path()}};
  EXPECT_EQ(installation.kernel().digest(), "sha256:" + std::string(64, 'a'));

  std::filesystem::last_write_time(stated, std::filesystem::last_write_time(kernel) - std::chrono::seconds{2});
  const auto first = installation.kernel().digest();
  prefix.add("share/thaw/vmlinux", "two");
  EXPECT_THAT(first, ::testing::StartsWith("xxh3:"));
  EXPECT_NE(installation.kernel().digest(), first);
}

}  // namespace
}  // namespace thaw::test
