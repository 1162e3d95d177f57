// Runs four requests side by side, each in a fresh sandbox that was restored ahead of its use.
#include <thaw/pool.h>
#include <thaw/request.h>

#include <future>
#include <iostream>
#include <vector>

int main() try {
  thaw::SandboxOptions options;
  options.memory_bytes = 128 << 20;
  thaw::Pool pool{options, {.size = 2}};

  std::vector<std::future<thaw::Result>> results;
  for (const char* input : {"1", "2", "3", "four"}) {
    thaw::Request request{.sandbox = options, .input = input};
    request.command.code = {.source = "print(int(input()) ** 2)"};
    results.push_back(std::async(std::launch::async, [&pool, request] { return thaw::run(request, {.pool = &pool}); }));
  }
  for (auto& pending : results) {
    const auto result = pending.get();
    std::cout << (result.error ? result.error->type + '\n' : result.out.data);
  }
} catch (const thaw::CapacityError& error) {
  std::cerr << "try again later: " << error.what() << '\n';
  return 75;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
