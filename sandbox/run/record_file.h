#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "sandbox/run/inputs.h"
#include "sandbox/run/output_digests.h"

namespace thaw {

// All that decides a run's result.
struct Recipe {
  SandboxOptions sandbox;
  std::string image;  // Its digest.
  Command command;    // With its defaults.
  std::vector<Input> inputs;
  std::string input_digest;          // Of standard input.
  std::map<std::string, bool> jail;  // No part of the request.
};

Provenance provenance_of(const Recipe& recipe);
std::string cache_key(const Recipe& recipe);  // The request's digest, with all else that can decide its result.
std::map<std::string, bool> jail_of(const Sandbox& sandbox);

struct Record {
  Recipe recipe;                     // Once it has been read back, its secrets have no values.
  std::optional<std::string> input;  // Standard input, unless it was too large.
  std::uint64_t input_size = 0;
  Result result;    // With its provenance, which has the limits.
  Digests digests;  // None in the records of the first releases.
};

// Throws RequestError if no record can be written there.
void check_record_path(const std::string& path);

// Whole or not at all, with the secrets masked.
void write_record(const std::string& path, const Record& record);

// Throws RequestError, naming the file.
Record read_record(const std::string& path);

// What a record would hold of this result once it has been read back.
Result as_recorded(Result result, const Variables& secrets);

}  // namespace thaw
