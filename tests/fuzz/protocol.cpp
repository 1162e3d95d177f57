#include "tests/fuzz/protocol.h"

#include "guest/protocol.h"
#include "tests/fuzz/targets.h"
#include "vmm/protocol.h"

namespace thaw::fuzz {
namespace {

// A third codec, which gives each field of any message a value.
class Filler {
 public:
  explicit Filler(Input& in) : in_{in} {}
  void operator()(auto&... values) { (fill(values), ...); }
  void since(std::uint32_t /*version*/, auto&... values) { (fill(values), ...); }

 private:
  template <HasFields T>
  void fill(T& value) {
    value.fields(*this);
  }

  template <PlainBytes T>
  void fill(T& value) {
    in_.text(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
  }

  void fill(bool& value) { value = in_.flag(); }
  void fill(std::string& text) { text = in_.text(12); }

  template <typename T>
  void fill(std::vector<T>& items) {
    items.resize(in_.below(4));
    for (auto& item : items) fill(item);
  }

  template <typename T>
  void fill(std::optional<T>& value) {
    if (in_.flag()) fill(value.emplace());
  }

  Input& in_;
};

template <typename Message>
unsigned round_trip(Input& in) {
  Message message;
  Filler{in}(message);
  const auto bytes = encode(message);
  require(encode(decode<Message>(bytes)) == bytes, "a message comes back as it is written");
  const auto damaged = in.flag() ? in.damage(bytes) : bytes.substr(0, in.below(bytes.size() + 1)) + in.text(32);
  try {
    Message decoded;
    if constexpr (
        requires { Message::kType; } &&
        !requires { requires std::same_as<decltype(Message::kType), const exec::Type>; }) {
      decoded = rpc::Message{{in.damage(encode(Message::kType)) + damaged}}.template as<Message>();
    } else {
      decoded = decode<Message>(damaged);
      require(encode(decoded).size() == damaged.size(), "every byte of a message is read");
    }
    require(encode(decode<Message>(encode(decoded))) == encode(decoded), "what is read can be written");
  } catch (const RequestError&) {
    return 0;
  }
  return 1;
}

template <typename... Messages>
unsigned round_trip_of_any(Input& in) {
  return in.pick<unsigned (*)(Input&)>({&round_trip<Messages>...})(in);
}

}  // namespace

unsigned messages(Input& in) {
  return round_trip_of_any<exec::Wake, exec::Preload, exec::Resize, exec::Exec, exec::PrepareSpare, exec::Entry,
                           exec::WriteFile, exec::ReadFile, exec::Walk, exec::OutputCredit, exec::Signal, exec::Hello,
                           exec::Started, exec::Exited, exec::Done, monitor::Started, monitor::Done, monitor::Failed,
                           monitor::Stopped, monitor::Connect>(in);
}

unsigned protocol(std::string_view bytes) {
  Input in{bytes};
  return in.pick({&messages, &session, &reports})(in);
}

}  // namespace thaw::fuzz
