#include <fcntl.h>

#include <random>

#include "sandbox/model/command.h"
#include "sandbox/model/masker.h"
#include "sandbox/store/installation.h"
#include "tests/support/files.h"
#include "tests/support/matchers.h"

namespace thaw::test {
namespace {

std::optional<Language> detect_language(const std::string& name, const std::string& source) {
  return script_for({.source = source, .file_name = name}).language;
}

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

TEST(Script, AFileNameIsNeverAnOption) {
  EXPECT_THAT(script_for({"", Language::kBash, "-c"}).argv, ElementsAre("bash", "./-c"));
}

TEST(Script, TheFirstLinesOptionsAreKept) {
  EXPECT_THAT(script_for({"#!/bin/bash  -eu \r\nls -l", {}, "a"}).argv, ElementsAre("bash", "-eu", "a"));
  EXPECT_THAT(script_for({"#!/usr/bin/python3 -O", Language::kBash, "a"}).argv, ElementsAre("bash", "a"));
  EXPECT_EQ(script_for({"#!/usr/bin/python3 -O"}).workload, Workload::kCommand);
}

TEST(Script, LineEndsAreMendedOnlyWhereTheyWouldBreakIt) {
  const auto source = [](const std::string& text) { return script_for({text, {}, "job"}).source; };
  EXPECT_EQ(source("\xef\xbb\xbf#!/bin/sh\r\necho\r\nls"), "#!/bin/sh\necho\nls");
  EXPECT_EQ(source("#!/bin/sh\r\nls\r"), "#!/bin/sh\nls");
  EXPECT_EQ(cell_for({"ls\r", {}, "job.sh"}).source, "ls");
  EXPECT_EQ(source("#!/bin/sh\ra\r"), "#!/bin/sh\na\n");
  EXPECT_EQ(source("#!/bin/sh\na\r\nb\r\n"), "#!/bin/sh\na\nb\n");
  EXPECT_EQ(source("#!/bin/sh\ncat <<E\nGET /\r\nE\n"), "#!/bin/sh\ncat <<E\nGET /\r\nE\n");
  EXPECT_EQ(source("#!/usr/bin/perl\r\nprint 1\r\n"), "#!/usr/bin/perl\nprint 1\r\n");
  EXPECT_THAT(error_of([&] { source("\xff\xfep"); }), HasSubstr("UTF-16"));
}

TEST(Script, CodeThatFitsInNoArgumentBecomesAFile) {
  EXPECT_EQ(script_for({"1"}).file_name, "");
  EXPECT_THAT(script_for({std::string(200'000, '#')}).file_name, EndsWith(".py"));
  EXPECT_THAT(script_for({"# coding: latin-1\n'\xe9'"}).file_name, EndsWith(".py"));
}

TEST(Command, ItsOwnSettingsGoBeforeTheSandboxs) {
  const Command sandbox{.env = {{"A", "1"}, {"B", "1"}}, .secrets = {{"C", "1"}}, .timeout = 5s, .processes = 9};
  const auto command = with_defaults({.env = {{"B", "2"}, {"C", "2"}}, .user = "0:5", .processes = 3}, sandbox);
  const auto request = request_for(merge_defaults({.argv = {"x"}}, command), std::nullopt);
  EXPECT_THAT(request.env, ::testing::IsSupersetOf({"A=1", "B=2", "C=2", "HOME=/root"}));
  EXPECT_EQ(request.user, (exec::User{0, 5}));
  EXPECT_EQ(request.timeout_ms, 5000U);
  EXPECT_EQ(request.processes, 3U);
  EXPECT_THAT(error_of([] { check_defaults({.user = "-1"}); }), HasSubstr("`user`"));
  EXPECT_THAT(error_of([] { check_defaults({.tools = {{"a,b", {}}}}); }), HasSubstr("'a,b'"));
}

TEST(Masker, OverlappingSecretsShowNoPartOfEither) {
  EXPECT_EQ(mask("<abcde> abc ab", {{"A", "abc"}, {"B", "cde"}, {"C", ""}}), "<***> *** ab");
}

TEST(Masker, KnowsASecretOfSeveralLinesOnATerminal) { EXPECT_EQ(mask("a\r\nb", {{"A", "a\nb"}}), "***"); }

TEST(Masker, KnowsTheFormsThatASecretIsPrintedIn) {
  const Variables secrets{{"A", "k/é y\"\nsecond-long-line\r\n"}};
  for (const char* form :
       {"k/é y\"\nsecond-long-line", R"(k/é y"\nsecond-long-line)", R"(k/\u00e9 y\"\nsecond-long-line)",
        "k%2F%C3%A9+y%22%0Asecond-long-line", "k/%C3%A9%20y%22%0Asecond-long-line", "second-long-line"}) {
    EXPECT_EQ(mask(concat('<', form, '>'), secrets), "<***>") << form;
  }
}

TEST(Masker, HowAStreamIsSplitChangesNothing) {
  std::minstd_rand random{1};
  const auto word = [&](std::size_t size) {
    std::string text(size, 'a');
    for (auto& c : text) c = static_cast<char>('a' + random() % 2);
    return text;
  };
  for (int round = 0; round < 2000; ++round) {
    const Variables secrets{{"A", word(1 + random() % 6)}, {"B", word(3)}};
    Masker masker{secrets};
    std::string whole, shown;
    for (int i = 0; i < 8; ++i) {
      const auto piece = word(random() % 5);
      whole += piece;
      shown += masker.push(piece);
    }
    ASSERT_EQ(shown += masker.finish(), mask(whole, secrets)) << whole;
    for (const auto& [name, value] : secrets) ASSERT_THAT(shown, Not(HasSubstr(value)));
  }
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
  EXPECT_EQ(installation.kernel().digest, "sha256:" + std::string(64, 'a'));

  std::filesystem::last_write_time(stated, std::filesystem::last_write_time(kernel) - std::chrono::seconds{2});
  const auto first = installation.kernel().digest;
  prefix.add("share/thaw/vmlinux", "two");
  EXPECT_THAT(first, StartsWith("xxh3:"));
  EXPECT_NE(installation.kernel().digest, first);
}

}  // namespace
}  // namespace thaw::test
