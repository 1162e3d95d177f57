#pragma once

#include <span>
#include <string>

// Each takes the words after its name, and returns the exit code.
namespace thaw::cli {

int run(std::span<const std::string> words);
int doctor(std::span<const std::string> words);

}  // namespace thaw::cli
