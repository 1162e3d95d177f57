#include "sandbox/build/plan.h"
#include "tests/support/files.h"
#include "tests/support/matchers.h"

namespace thaw::test {
namespace {

using namespace std::string_literals;
using ::testing::IsSupersetOf;
using ::testing::Pair;

class Dockerfile : public ::testing::Test {
 protected:
  images::Plan plan_of(const std::string& text, const Variables& arguments = {}) const {
    const auto instructions = images::parse_dockerfile(text, "Dockerfile");
    images::base_of(instructions, arguments);
    return images::make_plan(instructions, arguments, {.env = {{"BASE", "b"}}}, {context_.path(), context_ / "home"});
  }

  std::vector<std::string> copied_by(const std::string& sources) const {
    std::vector<std::string> paths;
    const auto plan = plan_of("FROM a\nCOPY " + sources + " /to/");
    for (const auto& source : plan.steps.at(0).sources) {
      for (const auto& file : source.files) paths.push_back(source.name + file.path);
    }
    return paths;
  }

  TempFolder context_;
};

TEST_F(Dockerfile, IsReadAsPeopleSaveIt) {
  for (const std::string end : {"\n", "\r\n", "\r"}) {
    const auto plan = plan_of("\xef\xbb\xbf# syntax=x" + end + "from a AS one" + end + end + "  Run echo 1 \\ " + end +
                              "# between" + end + end + "  && echo '#2'");
    EXPECT_THAT(plan.steps.at(0).argv, ElementsAre("/bin/sh", "-c", "echo 1   && echo '#2'"));
    EXPECT_EQ(plan.steps.at(0).instruction.place, "Dockerfile:4");
  }
}

TEST_F(Dockerfile, RefusesWhatItDoesNotRunByNameAndLine) {
  for (const auto& [line, refusal] :
       std::vector<std::pair<std::string, std::string>>{{"CMD x", "CMD is not supported"},
                                                        {"VOLUME /x", "VOLUME is not supported"},
                                                        {"FROM b", "a second FROM"},
                                                        {"COPY --from=b x y", "COPY --from is not supported"},
                                                        {"RUN --mount=type=cache x", "RUN --mount is not supported"},
                                                        {"RUN <<END", "RUN with a here-document"},
                                                        {"RUN", "RUN needs an argument"},
                                                        {"ENV A", "ENV needs NAME=VALUE"},
                                                        {"ENV A=1 2", "'2' is not NAME=VALUE"},
                                                        {"COPY nothing /", "'nothing' is not in the context"},
                                                        {"COPY --chmod=u+x . /", "--chmod"},
                                                        {"RUN \xff", "this is not UTF-8"}}) {
    EXPECT_THAT(error_of([&] { plan_of("FROM a\n\n" + line + '\n'); }), StartsWith("Dockerfile:3: " + refusal));
  }
  EXPECT_THAT(error_of([&] { plan_of(""); }), HasSubstr("has no FROM"));
  EXPECT_THAT(error_of([&] { plan_of("RUN x\nFROM a"); }), StartsWith("Dockerfile:1: only ARG"));
  EXPECT_THAT(error_of([&] { plan_of("FROM --platform=linux/arm64 a"); }), HasSubstr("not linux/amd64"));
}

TEST_F(Dockerfile, ExpandsVariablesAsDockerDoes) {
  const auto plan = plan_of(R"(FROM a
    ENV A=1 B="two  words" C='$A' D=\$A E=$A
    ENV F=${A}x$BASE G=${NONE:-usual} H=${A:+set}${NONE:+unset} I=$B
    ENV OLD form with  blanks)");
  EXPECT_EQ(plan.settings.env, (Variables{{"A", "1"},
                                          {"B", "two  words"},
                                          {"BASE", "b"},
                                          {"C", "$A"},
                                          {"D", "$A"},
                                          {"E", ""},
                                          {"F", "1xb"},
                                          {"G", "usual"},
                                          {"H", "set"},
                                          {"I", "two  words"},
                                          {"OLD", "form with  blanks"}}));
}

TEST_F(Dockerfile, GivesArgumentsToStepsAndNotToTheImage) {
  const std::string text = "ARG TAG=1\nARG HIDDEN=h\nFROM a:$TAG\nARG TAG\nARG B=usual\nRUN [\"x\", \"$B\"]";
  EXPECT_EQ(images::base_of(images::parse_dockerfile(text, ""), {{"TAG", "2"}}), "a:2");
  const auto plan = plan_of(text, {{"B", "given"}, {"TYPO", ""}});
  EXPECT_THAT(plan.steps.at(0).settings.env, IsSupersetOf({Pair("TAG", "1"), Pair("B", "given")}));
  EXPECT_FALSE(plan.steps.at(0).settings.env.contains("HIDDEN"));
  EXPECT_THAT(plan.steps.at(0).argv, ElementsAre("x", "$B"));
  EXPECT_EQ(plan.settings.env, (Variables{{"BASE", "b"}}));
  EXPECT_THAT(plan.unused_arguments, ElementsAre("TYPO"));
}

TEST_F(Dockerfile, CarriesTheUserAndTheFolderOn) {
  context_.add("a b", "");
  const auto plan = plan_of("FROM a\nWORKDIR /x\nWORKDIR y/\nUSER me\nCOPY --chmod=640 [\"a b\", \"../z\"]");
  EXPECT_EQ(plan.settings.workdir, "/x/y");
  EXPECT_EQ(plan.settings.user, "me");
  EXPECT_EQ(plan.steps.at(2).target, "/x/z");
  EXPECT_EQ(plan.steps.at(2).mode, 0640U);
}

TEST_F(Dockerfile, CopiesWhatIsNamedLessWhatIsIgnored) {
  for (const char* name : {"a.txt", "b.txt", "s/c.pyc", "s/d.py", "s/logs/old", "s/logs/keep", "home/secret"})
    context_.add(name, "");
  context_.add(".dockerignore", "# note\r\n**/*.pyc\r\nb.txt\r\n/s/logs\r\n!s/logs/keep\r\n");
  EXPECT_THAT(copied_by("*.txt none* s"), ElementsAre("a.txt", "s", "s/d.py", "s/logs", "s/logs/keep"));
  EXPECT_THAT(copied_by("."), Not(::testing::Contains(HasSubstr("secret"))));
}

TEST_F(Dockerfile, ReachesNothingOutsideTheContext) {
  const TempFolder outside;
  outside.add("secret", "");
  fs::create_symlink(outside.path(), context_ / "out");
  for (const auto& source : {"out"s, "out/secret"s, "o*/*"s, ".." + outside.path().substr(4), outside / "secret"})
    EXPECT_THAT(error_of([&] { copied_by(source); }), HasSubstr("the context")) << source;
  EXPECT_THAT(copied_by("."), ElementsAre("", "/out"));
}

TEST_F(Dockerfile, AStepIsKnownByItsFilesAndNotByTheirTimes) {
  const auto digest = [&] { return plan_of("FROM a\nCOPY . /").steps.at(0).digest(); };
  const auto path = context_.add("file", "one");
  const auto first = digest();
  fs::last_write_time(path, fs::file_time_type{});
  EXPECT_EQ(digest(), first);
  context_.add("file", "two");
  EXPECT_NE(digest(), first);
}

}  // namespace
}  // namespace thaw::test
