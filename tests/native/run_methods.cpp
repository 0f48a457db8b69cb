// Calls the methods of a program in two default Modules, as a phone would.
//
//   run_methods MODEL.pte STEP...
//
// A step such as "1 decode 7" gives Module 1's method its tokens, and prints the last logit. In the
// place of a method, "fork" makes that Module anew on the Program of the first.

#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

#include <iostream>
#include <iterator>
#include <sstream>

using namespace executorch::extension;

int main(int count, char** words) {
  std::unique_ptr<Module> modules[] = {std::make_unique<Module>(words[1]),
                                       std::make_unique<Module>(words[1])};
  for (int index = 2; index < count; ++index) {
    std::istringstream step(words[index]);
    int which;
    std::string method;
    step >> which >> method;
    if (method == "fork") {
      modules[which] = std::make_unique<Module>(modules[0]->program());
      continue;
    }
    std::vector<int64_t> tokens(std::istream_iterator<int64_t>(step), {});
    const auto input = from_blob(tokens.data(), {1, int(tokens.size())},
                                 executorch::aten::ScalarType::Long);
    const auto results = modules[which]->execute(method, input);
    if (!results.ok()) {
      std::cout << "nan\n";
      continue;
    }
    const auto& logits = results->at(0).toTensor();
    std::cout << logits.const_data_ptr<float>()[logits.numel() - 1] << "\n";
  }
}
