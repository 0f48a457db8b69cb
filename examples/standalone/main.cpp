// Runs a .pte with no Python. The sample backend registers itself, because it is linked in.
//
//   run_pte MODEL.pte [WEIGHTS.ptd] INPUT...
//
// Each input is a file that holds a tensor's raw elements, in the shape that was exported (the
// largest one, if it is dynamic). Each output is described, and written to output_N.bin.

#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

#include <filesystem>
#include <fstream>
#include <iostream>
#include <iterator>

using namespace executorch::extension;
using executorch::runtime::EValue;

namespace {

[[noreturn]] void quit(const std::string& reason) {
  std::cerr << "run_pte: " << reason << "\n";
  std::exit(1);
}

TensorPtr read_tensor(const std::string& path, const executorch::runtime::TensorInfo& info) {
  if (!std::filesystem::is_regular_file(path)) quit(path + " is not a file");
  std::ifstream file(path, std::ios::binary);
  std::vector<uint8_t> bytes(std::istreambuf_iterator<char>(file), {});
  if (bytes.size() != info.nbytes())
    quit(path + " must have " + std::to_string(info.nbytes()) + " bytes");
  return make_tensor_ptr({info.sizes().begin(), info.sizes().end()}, std::move(bytes),
                         {info.dim_order().begin(), info.dim_order().end()}, {},
                         info.scalar_type());
}

void write_tensor(const std::string& path, const executorch::aten::Tensor& tensor) {
  std::ofstream file(path, std::ios::binary);
  if (!file.write(tensor.const_data_ptr<char>(), tensor.nbytes()).flush())
    quit("cannot write " + path);
  std::cout << path << ": " << executorch::runtime::toString(tensor.scalar_type());
  for (const int size : tensor.sizes()) std::cout << " " << size;
  std::cout << "\n";
}

}  // namespace

int main(int count, char** words) {
  if (count < 2) quit("usage: run_pte MODEL.pte [WEIGHTS.ptd] INPUT...");
  std::vector<std::string> paths(words + 2, words + count), weights;
  if (!paths.empty() && std::filesystem::path(paths[0]).extension() == ".ptd") {
    weights.push_back(paths[0]);
    paths.erase(paths.begin());
  }

  // Without this, each method would have its own copy of the state that they are meant to share.
  const bool share_memory_arenas = true;
  Module module(words[1], weights, Module::LoadMode::File, nullptr, nullptr, nullptr,
                share_memory_arenas);
  // Loading a method resets the state that it shares, so all are loaded before any runs.
  const auto names = module.method_names();
  if (!names.ok()) quit("the program does not load");
  for (const std::string& name : *names) {
    if (module.load_method(name) != executorch::runtime::Error::Ok) quit(name + " does not load");
  }
  if (!names->count("forward")) quit("the program has no method called forward");
  const auto method = module.method_meta("forward");
  if (paths.size() != method->num_inputs()) {
    quit("the program takes " + std::to_string(method->num_inputs()) + " inputs");
  }

  std::vector<TensorPtr> tensors;
  std::vector<EValue> inputs;
  for (size_t i = 0; i < paths.size(); ++i) {
    const auto info = method->input_tensor_meta(i);
    if (!info.ok()) quit("input " + std::to_string(i) + " is not a tensor");
    inputs.emplace_back(*tensors.emplace_back(read_tensor(paths[i], *info)));
  }

  const auto outputs = module.forward(inputs);
  if (!outputs.ok()) quit("the program failed");
  for (size_t i = 0; i < outputs->size(); ++i) {
    const EValue& output = outputs->at(i);
    if (output.isTensor()) write_tensor("output_" + std::to_string(i) + ".bin", output.toTensor());
  }
}
