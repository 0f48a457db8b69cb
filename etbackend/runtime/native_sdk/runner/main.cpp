// Runs a .pte with no Python. A backend registers itself, because it is linked in.
//
//   run_pte MODEL.pte [WEIGHTS.ptd] INPUT...
//
// Each input is a file that holds a tensor's raw elements, in the shape that was exported (the
// largest one, if it is dynamic). Each output is described, and written to output_N.bin.
//
// Where the .pte says what integers stand for, an input may also be given in float32, and an
// output is also written in float32, to output_N.float.bin.

#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <iterator>
#include <optional>

using namespace executorch::extension;
using executorch::aten::ScalarType;
using executorch::aten::Tensor;
using executorch::runtime::EValue;
using executorch::runtime::TensorInfo;
using executorch::runtime::toString;

namespace {

[[noreturn]] void quit(const std::string& reason) {
  std::cerr << "run_pte: " << reason << "\n";
  std::exit(1);
}

// What the integers of an input or an output stand for: real = (integer - zero_point) * scale.
struct Edge {
  double scale, zero_point, min, max;
};

// `name` is such as "input0". The numbers are constant methods, as ExecuTorch's own pass has them.
std::optional<Edge> edge_of(Module& module, const std::string& name) {
  const auto names = module.method_names();
  for (const std::string& start : {"forward_" + name, name}) {
    if (!names->count(start + "_scale")) continue;
    auto number = [&](const char* key) -> double {
      const auto value = module.get(start + key);
      if (!value.ok() || !(value->isInt() || value->isDouble())) quit(start + key + " is missing");
      return value->isInt() ? value->toInt() : value->toDouble();
    };
    return Edge{number("_scale"), number("_zp"), number("_quant_min"), number("_quant_max")};
  }
  return {};
}

// Calls `visit` with a pointer to the elements of a tensor of integers.
template <class Visit>
void with_integers(const Tensor& tensor, Visit visit) {
  switch (tensor.scalar_type()) {
    case ScalarType::Byte: return visit(tensor.mutable_data_ptr<uint8_t>());
    case ScalarType::Char: return visit(tensor.mutable_data_ptr<int8_t>());
    case ScalarType::Short: return visit(tensor.mutable_data_ptr<int16_t>());
    case ScalarType::UInt16: return visit(tensor.mutable_data_ptr<uint16_t>());
    case ScalarType::Int: return visit(tensor.mutable_data_ptr<int32_t>());
    default: quit(std::string("cannot convert ") + toString(tensor.scalar_type()));
  }
}

void quantize(const std::vector<char>& floats, const Edge& edge, const Tensor& tensor) {
  with_integers(tensor, [&](auto* integers) {
    for (ssize_t i = 0; i < tensor.numel(); ++i) {
      float real;
      std::memcpy(&real, &floats[i * sizeof real], sizeof real);
      if (std::isnan(real)) quit("an input has a NaN, which no integer stands for");
      const double nearest = std::nearbyint(real / edge.scale) + edge.zero_point;
      integers[i] = std::clamp(nearest, edge.min, edge.max);
    }
  });
}

std::vector<float> dequantize(const Tensor& tensor, const Edge& edge) {
  std::vector<float> reals(tensor.numel());
  with_integers(tensor, [&](const auto* integers) {
    for (size_t i = 0; i < reals.size(); ++i) {
      reals[i] = (integers[i] - edge.zero_point) * edge.scale;
    }
  });
  return reals;
}

TensorPtr read_tensor(const std::string& path, const TensorInfo& info, std::optional<Edge> edge) {
  if (!std::filesystem::is_regular_file(path)) quit(path + " is not a file");
  std::ifstream file(path, std::ios::binary);
  const std::vector<char> bytes(std::istreambuf_iterator<char>(file), {});
  TensorPtr tensor = make_tensor_ptr(
      {info.sizes().begin(), info.sizes().end()}, std::vector<uint8_t>(info.nbytes()),
      {info.dim_order().begin(), info.dim_order().end()}, {}, info.scalar_type());
  const size_t as_floats = tensor->numel() * sizeof(float);
  if (bytes.size() == info.nbytes()) {
    std::copy(bytes.begin(), bytes.end(), tensor->mutable_data_ptr<char>());
  } else if (edge && bytes.size() == as_floats) {
    quantize(bytes, *edge, *tensor);
  } else {
    quit(path + " must have " + std::to_string(info.nbytes()) + " bytes" +
         (edge ? ", or " + std::to_string(as_floats) + " in float32" : ""));
  }
  return tensor;
}

void write_file(const std::string& path, const void* data, size_t size) {
  std::ofstream file(path, std::ios::binary);
  if (!file.write(static_cast<const char*>(data), size).flush()) quit("cannot write " + path);
}

void write_tensor(const std::string& stem, const Tensor& tensor, std::optional<Edge> edge) {
  write_file(stem + ".bin", tensor.const_data_ptr(), tensor.nbytes());
  std::cout << stem << ".bin: " << toString(tensor.scalar_type());
  for (const int size : tensor.sizes()) std::cout << " " << size;
  std::cout << "\n";
  if (!edge || !tensor.numel()) return;
  const std::vector<float> reals = dequantize(tensor, *edge);
  write_file(stem + ".float.bin", reals.data(), reals.size() * sizeof(float));
  const auto largest = std::max_element(reals.begin(), reals.end());
  std::cout << stem << ".float.bin: the largest is " << *largest << ", at "
            << largest - reals.begin() << "\n";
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
    const auto edge = edge_of(module, "input" + std::to_string(i));
    inputs.emplace_back(*tensors.emplace_back(read_tensor(paths[i], *info, edge)));
  }
  std::vector<std::optional<Edge>> edges;
  for (size_t i = 0; i < method->num_outputs(); ++i) {
    edges.push_back(edge_of(module, "output" + std::to_string(i)));
  }

  const auto outputs = module.forward(inputs);
  if (!outputs.ok()) quit("the program failed");
  for (size_t i = 0; i < outputs->size(); ++i) {
    const EValue& output = outputs->at(i);
    if (output.isTensor()) write_tensor("output_" + std::to_string(i), output.toTensor(), edges[i]);
  }
}
