#include <algorithm>
#include <sstream>

#include "base/text.h"
#include "bench/results.h"

namespace thaw::bench {
namespace {

constexpr int kWidth = 720, kLabelWidth = 110, kBarWidth = 480, kLine = 22;

std::string xml(std::string_view text) {
  std::string escaped;
  for (const char letter : printable(text)) {
    escaped += letter == '<' ? "&lt;" : letter == '>' ? "&gt;" : letter == '&' ? "&amp;" : std::string{letter};
  }
  return escaped;
}

}  // namespace

// One group of bars for each scenario without variants, on a scale of its own.
std::string as_svg(const Report& report) {
  std::ostringstream body;
  int y = kLine;
  const auto label = [&](double x, std::string_view text, std::string_view style = "") {
    body << "<text x='" << rounded(x) << "' y='" << y << '\'' << style << '>' << xml(text) << "</text>\n";
  };
  label(10, "Milliseconds at p50; shorter is better. Measured on: " + describe_clock(report));
  const bool all_have_variants = std::ranges::none_of(report.rows, &std::string::empty, &Row::variant);
  std::string heading;
  for (const auto& row : report.rows) {
    if (!row.variant.empty() && !all_have_variants) continue;
    if (const auto title = concat(row.scenario, ' ', row.variant); std::exchange(heading, title) != title) {
      y += kLine * 3 / 2;
      label(10, title, " font-weight='bold'");
    }
    double longest = 0;
    for (const auto& other : report.rows) {
      if (other.scenario == row.scenario) longest = std::max(longest, other.p50_ms);
    }
    const double length = kBarWidth * row.p50_ms / longest;
    y += kLine;
    label(20, row.system);
    body << "<rect x='" << kLabelWidth << "' y='" << y - 13 << "' width='" << rounded(length) << "' height='16' fill='"
         << (row.system == "thaw" ? "#1f77b4" : "#a0a7ad") << "'/>\n";
    label(kLabelWidth + length + 6, rounded(row.p50_ms));
  }
  return concat("<svg xmlns='http://www.w3.org/2000/svg' width='", kWidth, "' height='", y + kLine,
                "' font-family='sans-serif' font-size='13'>\n<rect width='100%' height='100%' fill='white'/>\n",
                body.str(), "</svg>\n");
}

}  // namespace thaw::bench
