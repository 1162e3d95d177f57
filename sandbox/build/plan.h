#pragma once

#include "sandbox/build/context.h"
#include "sandbox/build/dockerfile.h"
#include "thaw/image.h"

// From instructions to the steps that change files. Each function throws RequestError, with the instruction's place.
namespace thaw::images {

struct Step {
  Instruction instruction;  // A RUN, a COPY or a WORKDIR.
  ImageSettings settings;   // As they stand after it. A RUN's variables have the arguments too.
  std::vector<std::string> argv;

  // A COPY's.
  std::vector<Source> sources;
  std::string target;  // Absolute. With a slash at its end, it is a folder.
  std::string owner;
  std::optional<std::uint32_t> mode;

  // Of all that decides what it does, beside the files that it starts from. It reads a COPY's sources.
  std::string digest() const;
};

struct Plan {
  std::vector<Step> steps;
  ImageSettings settings;
  std::vector<std::string> unused_arguments;
};

// What FROM names.
std::string base_of(const std::vector<Instruction>& instructions, const Variables& arguments);

Plan make_plan(const std::vector<Instruction>& instructions, const Variables& arguments, ImageSettings base,
               const Context& context);

}  // namespace thaw::images
