// Keeps state between cells, lets the code call the host, and tries a change in a copy.
#include <thaw/sandbox.h>

#include <iostream>

int main() try {
  thaw::SandboxOptions options;
  options.defaults.tools["price"] = [](const thaw::ToolCall& call) {
    return call.args.find("tea") == std::string::npos ? "null" : "3";
  };
  thaw::Sandbox sandbox{options};
  sandbox.eval("total = 2 * price('tea')");

  auto copies = sandbox.fork();
  std::cout << "copy: " << copies.front().eval("total += 1; print(total)").out.data;
  std::cout << "original: " << sandbox.eval("print(total)").out.data;

  if (const auto error = sandbox.eval("total / 0").error) std::cout << "error: " << error->type << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
