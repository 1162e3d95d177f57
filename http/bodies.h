#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

// Bodies within bodies, read as they come. All of these throw Error.
namespace thaw::http {

// Gives the next piece, and an empty one at the end.
using Source = std::function<std::string()>;

Source gunzipped(Source source);

// multipart/form-data.
class Multipart {
 public:
  struct Part {
    std::string name, file_name;
  };

  Multipart(std::string_view content_type, Source source);

  // Passes over what is left of the part before.
  std::optional<Part> next();
  std::string read_some();

 private:
  void fill();

  Source source_;
  std::string delimiter_;
  std::string input_ = "\r\n";  // So that the first delimiter looks like the others.
};

}  // namespace thaw::http
