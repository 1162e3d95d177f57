#pragma once

#include <gmock/gmock.h>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <string>

#include "tests/support/program.h"
#include "thaw/error.h"

namespace thaw::test {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::EndsWith;
using ::testing::FieldsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;
using ::testing::SizeIs;
using ::testing::StartsWith;

// The text of what `call` throws.
std::string error_of(const auto& call) {
  try {
    call();
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  return "(nothing was thrown)";
}

std::optional<ErrorKind> kind_thrown_by(const auto& call) {
  try {
    call();
  } catch (const std::runtime_error& error) {
    return kind_of(error);
  }
  return std::nullopt;
}

// How every program refuses: exit code 125, and one line on standard error alone.
inline void expect_refusal(const Ran& ran, const std::string& cause) {
  EXPECT_EQ(ran.code, 125);
  EXPECT_EQ(ran.out, "");
  EXPECT_THAT(ran.err, HasSubstr(cause));
  EXPECT_EQ(std::ranges::count(ran.err, '\n'), 1) << ran.err;
}

}  // namespace thaw::test
