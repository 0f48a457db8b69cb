// A runtime from before there were options, with names of its own that the SDK has since used.

#include "etbackend/backend.h"

using namespace etbackend;

struct LoadContext {};
struct Interface {
  virtual ~Interface() = default;
};
static LoadContext make_option, BareRuntime, report_error;

struct Idle : Delegate, Interface {
  void execute(et::BackendExecutionContext&, et::Span<et::EValue*>) override {}
};

static std::unique_ptr<Delegate> load(std::string_view, const Weights&) {
  [[maybe_unused]] LoadContext own[] = {make_option, BareRuntime, report_error};
  return std::make_unique<Idle>();
}

ETBACKEND_RUNTIME("Released", load)
