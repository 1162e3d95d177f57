#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "base/error.h"

// The one binary encoding, for stored state and for every protocol.
//
// A type lists its fields once, in `void fields(auto& codec)`. Numbers, and the kernel's own structures, are their
// little-endian bytes. A string, a vector or a map has a 32-bit count in front, and an optional has a bool.
//
// A type grows by `codec.since(N, fields...)`. Those are left out of data whose version is below N, and then keep their
// defaults. A file's version is in its envelope, and that of a message to the init is the init's revision.
namespace thaw {

class Encoder;

constexpr std::uint32_t kNewestVersion = UINT32_MAX;

template <typename T>
concept HasFields = requires(T value, Encoder& codec) { value.fields(codec); };

// For a public type, which says nothing of its encoding: `void fields(auto& codec, T& value)`.
template <typename T>
concept HasOuterFields = requires(T value, Encoder& codec) { fields(codec, value); };

template <typename T>
concept PlainBytes = std::is_trivially_copyable_v<T> && !HasFields<T> && !std::is_pointer_v<T>;

class Encoder {
 public:
  explicit Encoder(std::string& out, std::uint32_t version = kNewestVersion) : out_{out}, version_{version} {}
  void operator()(const auto&... values) { (put(values), ...); }
  void since(std::uint32_t version, const auto&... values) {
    if (version_ >= version) (put(values), ...);
  }

 private:
  // `fields` serves both directions, so it cannot be const.
  template <HasFields T>
  void put(const T& value) {
    const_cast<T&>(value).fields(*this);
  }

  template <HasOuterFields T>
  void put(const T& value) {
    fields(*this, const_cast<T&>(value));
  }

  template <PlainBytes T>
  void put(const T& value) {
    out_.append(reinterpret_cast<const char*>(&value), sizeof value);
  }

  void put(const std::string& text) {
    put(static_cast<std::uint32_t>(text.size()));
    out_ += text;
  }

  template <typename T>
  void put(const std::vector<T>& items) {
    put(static_cast<std::uint32_t>(items.size()));
    for (const auto& item : items) put(item);
  }

  template <typename T>
  void put(const std::optional<T>& value) {
    put(value.has_value());
    if (value) put(*value);
  }

  template <typename Key, typename Value>
  void put(const std::map<Key, Value>& entries) {
    put(static_cast<std::uint32_t>(entries.size()));
    for (const auto& [key, value] : entries) (*this)(key, value);
  }

  std::string& out_;
  std::uint32_t version_;
};

// Throws RequestError. What it allocates is in proportion to the bytes that it has been given.
class Decoder {
 public:
  explicit Decoder(std::string_view in, std::uint32_t version = kNewestVersion) : in_{in}, version_{version} {}
  void operator()(auto&... values) { (get(values), ...); }
  void since(std::uint32_t version, auto&... values) {
    if (version_ >= version) (get(values), ...);
  }
  std::string_view rest() const { return in_; }

 private:
  std::string_view take(std::size_t size) {
    if (size > in_.size()) throw RequestError{"the data ends early"};
    const auto taken = in_.substr(0, size);
    in_.remove_prefix(size);
    return taken;
  }

  template <typename T>
  T next() {
    T value{};
    get(value);
    return value;
  }

  template <HasFields T>
  void get(T& value) {
    value.fields(*this);
  }

  template <HasOuterFields T>
  void get(T& value) {
    fields(*this, value);
  }

  template <PlainBytes T>
  void get(T& value) {
    take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
  }

  void get(bool& value) { value = next<std::uint8_t>() != 0; }
  void get(std::string& text) { text = take(next<std::uint32_t>()); }

  template <typename T>
  void get(std::vector<T>& items) {
    const auto count = next<std::uint32_t>();
    items.clear();
    items.reserve(std::min<std::size_t>(count, in_.size() / sizeof(T)));
    for (std::uint32_t i = 0; i < count; ++i) get(items.emplace_back());
  }

  template <typename T>
  void get(std::optional<T>& value) {
    value.reset();
    if (next<bool>()) get(value.emplace());
  }

  template <typename Key, typename Value>
  void get(std::map<Key, Value>& entries) {
    entries.clear();
    for (auto count = next<std::uint32_t>(); count > 0; --count) get(entries[next<Key>()]);
  }

  std::string_view in_;
  std::uint32_t version_;
};

std::string encode_version(std::uint32_t version, const auto&... values) {
  std::string out;
  Encoder{out, version}(values...);
  return out;
}

std::string encode(const auto&... values) { return encode_version(kNewestVersion, values...); }

template <typename T>
T decode(std::string_view data, std::uint32_t version = kNewestVersion) {
  T value{};
  Decoder decoder{data, version};
  decoder(value);
  if (!decoder.rest().empty()) throw RequestError{"the data goes on past its end"};
  return value;
}

}  // namespace thaw
