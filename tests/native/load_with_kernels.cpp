// load_with_kernels RUNTIME.so MODEL.pte KERNEL... loads a program whose registry has only these.
//
// The wheel's kernels come all or none. Loading only looks a kernel up, so each has an empty body.

#include <dlfcn.h>
#include <executorch/extension/module/module.h>
#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/kernel/operator_registry.h>
#include <executorch/runtime/platform/runtime.h>

using namespace executorch::runtime;

int main(int count, char** words) {
  runtime_init();
  using Entry = BackendInterface* (*)(int (*)(const char*));
  const auto entry = Entry(dlsym(dlopen(words[1], RTLD_NOW), "etbackend_runtime"));
  if (register_backend({"SampleBackend", entry(std::puts)}) != Error::Ok) return 2;
  for (int i = 3; i < count; ++i) {
    if (registry_has_op_function(words[i])) continue;  // A primitive operator.
    const Kernel kernel(words[i], [](KernelRuntimeContext&, Span<EValue*>) {});
    if (register_kernel(kernel) != Error::Ok) return 2;
  }
  return executorch::extension::Module(words[2]).load_forward() == Error::Ok ? 0 : 1;
}
