#pragma once

#include <stop_token>
#include <string>
#include <vector>

#include "sandbox/run/request_json.h"

// What a job's request and result have beyond the usual ones.
namespace thaw::c {

struct JobRequest {
  Request request;
  std::vector<std::string> tools;
};

JobRequest parse_job(const char* json, JsonRequest base);

// The last event, for which the artifacts are read. `owner` has the command's user and working folder.
std::string result_event(Result result, Sandbox owner, const std::stop_token& stop);

}  // namespace thaw::c
