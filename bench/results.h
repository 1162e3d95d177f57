#pragma once

#include <string>
#include <utility>
#include <vector>

namespace thaw::bench {

// Named numbers, in the order of their first mention.
using Figures = std::vector<std::pair<std::string, double>>;

struct Sample {
  double ms = 0;
  Figures figures, phases;
};

// One system in one variant of a scenario. Figures and phases are medians.
struct Row {
  std::string system, scenario, variant;
  std::size_t runs = 0;
  double p50_ms = 0, p99_ms = 0;
  Figures figures, phases;
};

struct Report {
  std::string clock;  // "hardware", "emulated" or "instruction".
  std::vector<std::pair<std::string, std::string>> host, versions;
  std::vector<Row> rows;
  std::vector<std::string> notes;
};

// By nearest rank, so it is always a value that was measured.
double percentile(std::vector<double> values, double fraction);

Row summarise(Row row, const std::vector<Sample>& samples);

std::string as_json(const Report& report);
std::string as_table(const Report& report);
std::string as_svg(const Report& report);

// For a reader: where the figures were measured, and a number to about three digits.
std::string describe_clock(const Report& report);
std::string rounded(double number);

}  // namespace thaw::bench
