#include <thaw/sandbox.h>

#include <iostream>

// The argument, if there is one, is an image whose digest is printed instead, which needs no KVM.
int main(int argc, char** argv) try {
  if (argc > 1) {
    std::cout << thaw::image_digest({.image = argv[1]}) << '\n';
    return 0;
  }
  thaw::Sandbox sandbox{{.memory_bytes = 128 << 20}};
  std::cout << "C++: " << sandbox.eval("print(6 * 7)").out.data;
} catch (const thaw::NotFoundError& error) {
  std::cerr << "not found: " << error.what() << '\n';
  return 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
