#include "apps/serve/routes/guest_user.h"

#include <filesystem>

namespace thaw::serve {
namespace {

// The parameter comes first, since it is what a signature covers.
std::optional<std::string> named_user(const http::Head& head) {
  constexpr std::string_view kBasic = "Basic ";
  auto user = head.parameter("username").value_or("");
  const auto authorization = head.header("Authorization");
  if (user.empty() && authorization.starts_with(kBasic) && !head.parameter("signature")) {
    user = from_base64(authorization.substr(kBasic.size()));
    user.resize(std::min(user.rfind(':'), user.size()));
  }
  return user.empty() ? std::nullopt : std::optional{user};
}

}  // namespace

GuestUser::GuestUser(const Call& call) : machine_{*call.machine} {
  const auto& defaults = machine_.options().defaults;
  settings_.user = named_user(call.head());
  const auto user = settings_.user.value_or(defaults.user.value_or("user"));
  const bool is_root = user == "root" || user == "0";
  if (!is_root && user != "user" && user.find_first_of("0123456789") != 0 && user.find(':') == std::string::npos) {
    throw http::Error{400, "the user ", quote(user), " is unknown; give user, root or a number"};
  }
  home_ = is_root ? "/root" : "/home/user";
  workdir_ = defaults.workdir ? (std::filesystem::path{"/home/user"} / *defaults.workdir).string() : home_;
}

std::string GuestUser::path(std::string_view text) const {
  const bool is_home = text == "~" || text.starts_with("~/");
  const auto joined = is_home ? concat(home_, text.substr(1)) : (std::filesystem::path{workdir_} / text).string();
  auto normal = std::filesystem::path{joined}.lexically_normal().string();
  if (normal.size() > 1 && normal.ends_with('/')) normal.pop_back();
  return normal;
}

}  // namespace thaw::serve
