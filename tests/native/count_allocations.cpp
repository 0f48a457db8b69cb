// count_allocations RUNTIME.so MODEL.pte... prints how often loading and then running allocates.

#include <dlfcn.h>
#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>
#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/platform/runtime.h>

#include <atomic>
#include <iostream>

using namespace executorch;

std::atomic<long> allocations;

extern "C" {
void* __libc_malloc(size_t);
void* __libc_calloc(size_t, size_t);
void* __libc_memalign(size_t, size_t);
void* malloc(size_t size) { return ++allocations, __libc_malloc(size); }
void* calloc(size_t count, size_t size) { return ++allocations, __libc_calloc(count, size); }
void* aligned_alloc(size_t unit, size_t size) { return ++allocations, __libc_memalign(unit, size); }
}

int main(int count, char** words) {
  runtime::runtime_init();
  using Entry = runtime::BackendInterface* (*)(int (*)(const char*));
  const auto entry = Entry(dlsym(dlopen(words[1], RTLD_NOW), "etbackend_runtime"));
  if (runtime::register_backend({"SampleBackend", entry(std::puts)}) != runtime::Error::Ok)
    return 1;
  for (int i = 2; i < count; ++i) {
    allocations = 0;
    extension::Module module(words[i]);
    runtime::Method& method = **module.method("forward");
    std::cout << allocations << " ";
    std::vector<extension::TensorPtr> inputs;
    for (size_t input = 0; input < method.inputs_size(); ++input) {
      const auto info = method.method_meta().input_tensor_meta(input);
      const bool is_index = runtime::isIntegralType(info->scalar_type(), /*includeBool=*/false);
      inputs.push_back(extension::make_tensor_ptr(
          {info->sizes().begin(), info->sizes().end()},
          std::vector<uint8_t>(info->nbytes(), is_index ? 0 : 1),
          {info->dim_order().begin(), info->dim_order().end()}, {}, info->scalar_type()));
      if (method.set_input(*inputs.back(), input) != runtime::Error::Ok) return 1;
    }
    allocations = 0;
    if (method.execute() != runtime::Error::Ok) return 1;
    std::cout << allocations << "\n";
  }
}
