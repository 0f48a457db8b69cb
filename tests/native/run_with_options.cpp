// run_with_options BACKEND MODEL.pte STEP... is an application that prints each error code, and
// the first element of the result for an input of four ones.
//
// A step is `set` or `load`, and then options such as `cores=2,mode=fast`, or `get` and one key.

#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>
#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/platform/runtime.h>

#include <iostream>
#include <sstream>
#include <thread>

using namespace executorch::runtime;

bool chip_answers() { return !std::getenv("WHY_UNAVAILABLE"); }

std::vector<BackendOption> parse(const char* text) {
  std::vector<BackendOption> options;
  std::istringstream items(text);
  for (std::string item; std::getline(items, item, ',');) {
    BackendOption& option = options.emplace_back();
    const std::string value = item.substr(item.find('=') + 1);
    item.copy(option.key, item.find('='));
    if (std::isdigit(value[0])) {
      option.value = std::stoi(value);
    } else {
      value.copy(option.value.emplace<2>().data(), value.size());
    }
  }
  return options;
}

std::string name(Error error) { return to_string(error) + std::strlen("Error::"); }

std::string run(const char* backend, const char* path, Span<BackendOption> options) {
  executorch::extension::Module module(path);
  LoadBackendOptionsMap map;
  Error error = map.set_options(backend, options);
  if (error == Error::Ok) error = module.load(map);
  if (error == Error::Ok) error = module.load_forward();
  if (error != Error::Ok) return name(error);
  const auto result = module.forward(executorch::extension::ones({4}));
  if (!result.ok()) return "run:" + name(result.error());
  return std::to_string(int(result->at(0).toTensor().const_data_ptr<float>()[0]));
}

int main(int count, char** words) {
  runtime_init();
  for (int i = 3; i + 1 < count; i += 2) {
    std::vector<BackendOption> options = parse(words[i + 1]);
    const Span<BackendOption> span(options.data(), options.size());
    std::string step = words[i], answer = "exited";
    if (step == "set") answer = name(set_option(words[1], span));
    if (step == "load") std::thread([&] { answer = run(words[1], words[2], span); }).join();
    if (step == "get") {
      const Error error = get_option(words[1], span);
      answer = error == Error::Ok ? std::to_string(std::get<int>(span[0].value)) : name(error);
    }
    std::cout << answer << "\n";
  }
}
