// The long tail of operators, run by the kernels in ExecuTorch's registry.

#pragma once

#include "etbackend/plan.h"

namespace etbackend {

// Adds a step that calls ExecuTorch's kernel for `node`. Fails now if there is none, or if an
// argument has the wrong type, which would abort the process inside the kernel.
void fall_back(Plan& plan, const Node& node);

struct Signature {
  std::string kernel;          // Its name in the registry.
  std::string_view arguments;  // One letter each. signatures.cpp has the key.
  int results;                 // Zero for a list of any length.
};

// For tables of operators: "abs" stands for "aten.abs.default", and "eq.Scalar" for
// "aten.eq.Scalar".
std::string full_operator_name(std::string name);

// Null if ExecuTorch has no kernel for the operator.
const Signature* find_signature(std::string_view op);

}  // namespace etbackend
