// Puts a file in a sandbox, lets the code call the host, and streams a command's output.
#include <stdio.h>
#include <string.h>
#include <thaw/thaw.h>

static int price(void* user_data, const char* args, const char* kwargs, thaw_reply* reply) {
  (void)user_data;
  (void)kwargs;
  return thaw_reply_set(reply, strstr(args, "tea") == NULL ? "null" : "3");
}

static void show(void* file, int stream, const char* data, size_t size) {
  (void)stream;
  fwrite(data, 1, size, file);
}

int main(void) {
  thaw_sandbox* sandbox = thaw_sandbox_create("{\"timeout\": \"2m\", \"files\": {\"order\": \"tea\"}}");
  thaw_process* process = NULL;
  char* result = NULL;
  if (sandbox != NULL && thaw_sandbox_add_tool(sandbox, "price", price, NULL) == 0) {
    process = thaw_sandbox_start(sandbox, "{\"code\": \"print(2 * price(open('order').read()))\"}");
  }
  if (process != NULL) result = thaw_process_wait(process, show, stdout);

  const int failed = result == NULL;
  fprintf(failed ? stderr : stdout, "%s\n", failed ? thaw_error() : result);
  thaw_free(result);
  thaw_process_free(process);
  thaw_sandbox_free(sandbox);
  return failed;
}
