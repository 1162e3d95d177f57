#include "thaw/image.h"

#include <unistd.h>

#include <algorithm>

#include "apps/options.h"
#include "apps/report.h"
#include "base/error.h"
#include "base/units.h"

namespace thaw::cli {
namespace {

constexpr std::string_view kUsage = R"(usage: thaw image import [OPTION...] SOURCE NAME
       thaw image ls [--json]
       thaw image rm NAME|DIGEST...

`import` stores an image for --image NAME, and prints its digest. SOURCE is one of:
  docker://REGISTRY/NAME[:TAG|@DIGEST]    an image in a registry, fetched by skopeo
  oci:FOLDER[:TAG]                        an OCI layout
  oci-archive:FILE[:TAG]                  the same in a tar file
  docker-archive:FILE[:TAG]               what `docker save` wrote
  FILE, FOLDER or -                       any of those three, or the files of a root
)";

void add_options(AddOption& add) {
  add("size-limit", takes("SIZE"), "import: the most that the layers may expand to; default: 16G");
  add("patience", takes("TIME"), "import: how long a registry may send nothing; default: 2m");
  add("insecure", "import: allow plain HTTP and any certificate, as on loopback");
  add("quiet,q", "import: show no progress");
  add("json", "import, ls: print a line of JSON for each image");
}

int import(const CommandLine& line, Words words) {
  using Clock = std::chrono::steady_clock;
  if (words.size() != 2) throw BadInput{"image import needs a source and a name; see thaw image --help"};
  ImportOptions options{.insecure = line.has("insecure")};
  if (const auto limit = line.value("size-limit")) options.size_limit = parse_size("--size-limit", *limit);
  options.patience = read_time(line, "patience").value_or(options.patience);
  // A log hears only of an import that takes a while.
  const auto silent_until = Clock::now() + std::chrono::seconds{::isatty(STDERR_FILENO) != 0 ? 0 : 2};
  if (!line.has("quiet")) {
    options.progress = [silent_until](std::string_view step) {
      if (Clock::now() >= silent_until) say(step);
    };
  }
  const auto image = Images{}.import(words[0], words[1], options);
  print_line(line.has("json") ? image.json() : image.digest);
  return 0;
}

int list(const CommandLine& line, Words words) {
  if (!words.empty()) throw BadInput{quote(words.front()), " is one word too many; see thaw image --help"};
  const auto images = Images{}.list();
  if (line.has("json")) {
    for (const auto& image : images) print_line(image.json());
    return 0;
  }
  std::size_t name_width = 0, digest_width = 0;
  for (const auto& image : images) {
    name_width = std::max(name_width, image.name.size());
    digest_width = std::max(digest_width, image.digest.size());
  }
  const auto cell = [](std::string text, std::size_t width) {
    if (text.empty()) text = "-";
    text.resize(std::max(text.size(), width) + 2, ' ');
    return text;
  };
  print_line(cell("NAME", name_width) + cell("DIGEST", digest_width) + "SIZE");
  for (const auto& image : images) {
    const auto last = image.problem.empty() ? format_size(round_up(image.size_bytes, kMiB)) : image.problem;
    print_line(printable(cell(image.name, name_width) + cell(image.digest, digest_width) + last));
  }
  return 0;
}

// One that fails does not hold up the others.
int remove(Words names) {
  if (names.empty()) throw BadInput{"image rm needs a name or a digest; see thaw image --help"};
  int code = 0;
  for (const auto& name : names) {
    try {
      Images{}.remove(name);
    } catch (const std::runtime_error& error) {
      say(error.what());
      code = kFailed;
    }
  }
  return code;
}

int image(const CommandLine& line) {
  const auto& action = line.subjects().front();
  const auto words = Words{line.subjects()}.subspan(1);
  if (action == "import") return import(line, words);
  if (action == "ls") return list(line, words);
  if (action == "rm") return remove(words);
  throw BadInput{"unknown command ", quote("image " + action), "; see thaw image --help"};
}

}  // namespace

constexpr Subcommand kImage{.name = "image",
                            .summary = "import, list and remove images",
                            .usage = kUsage,
                            .options = add_options,
                            .subjects = "import, ls or rm",
                            .least = 1,
                            .most = Subcommand::kMany,
                            .run = image};

}  // namespace thaw::cli
