#include <stdio.h>
#include <thaw/thaw.h>

static void show(void* file, int stream, const char* data, size_t size) {
  (void)stream;
  fwrite(data, 1, size, file);
}

int main(void) {
  thaw_sandbox* sandbox = thaw_sandbox_create("{\"memory\": \"128M\"}");
  thaw_process* process = sandbox == NULL ? NULL : thaw_sandbox_start(sandbox, "{\"code\": \"print('C:', 6 * 7)\"}");
  char* result = process == NULL ? NULL : thaw_process_wait(process, show, stdout);
  const int failed = result == NULL;
  if (failed) fprintf(stderr, "%s\n", thaw_error());
  thaw_free(result);
  thaw_process_free(process);
  thaw_sandbox_free(sandbox);
  return failed;
}
