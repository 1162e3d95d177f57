#pragma once

#include <string_view>

#include "thaw/process.h"

namespace thaw::cli {

void print(int fd, std::string_view data);
void print_line(std::string_view line);  // On standard output.
void print_output(const Output& output);

// Prints the JSON, or else says which limits ended or cut the command. Returns the exit code.
int report(const Result& result, bool as_json);

}  // namespace thaw::cli
