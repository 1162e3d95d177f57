#include <set>

#include "tests/kvm/support.h"

// One-shot code: its errors, its tools, and the warm interpreter. tests/drivers has the details of each language.
namespace thaw::test {
namespace {

using OneShot = SharedSandbox<roomy_options>;

constexpr const char* kIsWarm = "print('warm' '.py' in open('/proc/self/cmdline').read())";

std::string place_of(const Result& result) {
  const auto error = result.error.value_or(CodeError{});
  return concat(error.type, ' ', error.line.value_or(0), ':', error.column.value_or(0));
}

TEST_F(OneShot, ErrorsAreInTheUsersOwnLines) {
  const auto raised = sandbox().run(python("def half(n):\n    return n / 0\nhalf(1)\n"));
  EXPECT_EQ(place_of(raised), "ZeroDivisionError 2:12");
  EXPECT_EQ(raised.exit_code, 1);
  EXPECT_EQ(raised.error.value().traceback, raised.err.data);
  EXPECT_EQ(place_of(sandbox().run(python("a = 1\nb = = 2\n"))), "SyntaxError 2:5");
  EXPECT_EQ(place_of(sandbox().run({.code = Code{"const a = null;\r\na.b;", {}, "job.js"}})), "TypeError 2:3");
  EXPECT_FALSE(sandbox().run(python("raise SystemExit(3)")).error);
}

TEST_F(OneShot, SourceWorksAsPeopleSaveIt) {
  EXPECT_EQ(output_of({.code = Code{"\xef\xbb\xbfprint('é')\r\nprint(2)", {}, "a.py"}}), "é\n2\n");
  EXPECT_EQ(output_of({.code = Code{"# coding: latin-1\nprint('\xe9')", {}, "b.py"}}), "é\n");
  EXPECT_EQ(output_of({.code = Code{"\xef\xbb\xbf#!/bin/bash\r\nif true; then\r\n echo yes\r\nfi", {}, "c"}}), "yes\n");
  EXPECT_EQ(output_of(python(std::string(300'000, '#') + "\nprint('long')")), "long\n");
}

TEST_F(OneShot, WarmPythonBehavesAsAScript) {
  const auto* source =
      "import atexit, sys\natexit.register(print, 'last')\nprint(__name__, sys.argv, input())\nsys.exit(4)";
  const auto result = sandbox().run({.argv = {"-x"}, .code = Code{source, {}, "job.py"}}, "typed\n");
  EXPECT_EQ(result.out.data, "__main__ ['job.py', '-x'] typed\nlast\n");
  EXPECT_EQ(result.exit_code, 4);
}

TEST_F(OneShot, WarmCommandsThatStartTogetherEachRunOnce) {
  std::vector<Process> processes;
  while (processes.size() < 8) processes.push_back(sandbox().start(python("print(open('/tmp/runs', 'a').write('x'))")));
  for (auto& process : processes) EXPECT_EQ(process.collect().out.data, "1\n");
  EXPECT_EQ(sandbox().read_file("/tmp/runs"), "xxxxxxxx");
}

TEST_F(OneShot, TheWarmInterpreterIsOnlyAShortcut) {
  auto command = python(concat(kIsWarm, "; print(__debug__)"));
  EXPECT_EQ(output_of(command), "True\nTrue\n");
  command.env["PYTHONOPTIMIZE"] = "1";
  EXPECT_EQ(output_of(command), "False\nFalse\n");
  EXPECT_EQ(output_of({.code = Code{concat("import os; print(os.getuid()); ", kIsWarm)}, .user = "root"}),
            "0\nFalse\n");
}

TEST_F(OneShot, BashCodeIsAScriptInItsWorkingFolder) {
  const auto* code =
      R"sh(set -u; [[ ${BASH_SOURCE[0]} == "$0" ]] && ! (return 2>/dev/null) && cd "$(dirname "$0")" && pwd
echo "$1"; ls -A /tmp/own; read -r line; echo $line
absent)sh";
  const auto result =
      sandbox().run({.argv = {"one"}, .code = Code{code, Language::kBash}, .workdir = "/tmp/own"}, "typed\n");
  EXPECT_EQ(result.out.data, "/tmp/own\none\ntyped\n");
  EXPECT_EQ(result.err.data, "bash: line 3: absent: command not found\n");
}

TEST_F(OneShot, NoCommandLineShowsTheCode) {
  for (const auto& code :
       {Code{"pgrep -f rare-word || echo none", Language::kBash},
        Code{"import subprocess; subprocess.call(['pgrep', '-f', 'rare-word']) and print('none')"},
        Code{"require('child_process').spawnSync('pgrep', ['-f', 'rare-word']).status && console.log('none')",
             Language::kJavaScript}}) {
    EXPECT_EQ(output_of({.code = code, .env = {{"TZ", "UTC"}}}), "none\n");
  }
}

TEST_F(OneShot, CodeCallsTheHostsTools) {
  const std::map<std::string, Tool> tools{
      {"echo", [](const ToolCall& call) { return call.args; }},
      {"fail", [](const ToolCall&) -> std::string { throw std::runtime_error{"no"}; }}};
  const auto result = sandbox().run({.code = Code{"print(echo(1, 'é'))\nfail()"}, .tools = tools});
  EXPECT_EQ(result.out.data, "[1, 'é']\n");
  EXPECT_EQ(result.error.value().message, "no");
  EXPECT_EQ(output_of({.code = Code{"console.log(echo(2)[0])", Language::kJavaScript}, .tools = tools}), "2\n");
}

TEST_F(OneShot, ASecretIsMaskedInAllThatComesBack) {
  const auto* source = R"(
import os, sys, time
key = os.environ['KEY']
open(key, 'w').close()
sys.stdout.write(key[:3]); time.sleep(0.2); print(key[3:], len(key))
raise ValueError(key)
)";
  const auto result = sandbox().run({.code = Code{source}, .secrets = {{"KEY", "hunter2"}}, .list_artifacts = true});
  EXPECT_EQ(result.out.data, "*** 7\n");
  EXPECT_EQ(result.error.value().message, "***");
  EXPECT_THAT(result.json(), Not(HasSubstr("hunter2")));
}

TEST_F(OneShot, ASecretThatIsReplacedStaysMasked) {
  auto first = sandbox().with({.secrets = {{"KEY", "hunter2"}, {"OTHER", "swordfish"}}});
  output_in(first, shell("echo $KEY $OTHER >/tmp/kept"));
  auto last =
      first.with({.secrets = {{"KEY", "second"}}}).with({.env = {{"OTHER", "plain"}}, .secrets = {{"KEY", "3rd"}}});
  EXPECT_EQ(output_in(last, shell("cat /tmp/kept; echo second ${#KEY} $OTHER; env | grep -c hunter2 || :")),
            "*** ***\n*** 3 plain\n0\n");
}

// The shell itself says the last word: one that is waiting for a child survives an interrupt that the child missed.
TEST_F(OneShot, ATerminalIsARealOne) {
  auto process =
      sandbox().start({.argv = {"bash", "-c", "stty size; read -r; stty size; echo $(tty) >&2; exec sleep 100"},
                       .secrets = {{"KEY", "secret"}},
                       .has_input = true,
                       .terminal = TerminalSize{30, 100}});
  std::string seen;
  const auto await = [&](const char* text) {
    while (seen.find(text) == std::string::npos) seen += process.read().value().data;
  };
  await("30 100\r\n");
  process.resize({40, 120});
  process.write("xs");
  await("xs");  // Though a secret begins with its end.
  process.write("\r");
  await("40 120\r\n/dev/pts/");
  process.write("\x03");
  EXPECT_EQ(process.wait().shell_code(), 130);
}

TEST(Warm, DataPackagesAreThereAndEachCloneHasItsOwnNumbers) {
  const auto command = python(
      "import sys; print('pandas' in sys.modules and 'matplotlib.pyplot' in sys.modules)\n"
      "import random, numpy; print(random.random()); print(numpy.random.rand())");
  std::set<std::string> lines;
  for (int i = 0; i < 3; ++i) {
    Sandbox sandbox{roomy_options()};
    std::istringstream out{output_in(sandbox, command)};
    for (std::string line; std::getline(out, line);) lines.insert(line);
  }
  EXPECT_EQ(lines.size(), 7U);
  EXPECT_TRUE(lines.contains("True"));
}

}  // namespace
}  // namespace thaw::test
