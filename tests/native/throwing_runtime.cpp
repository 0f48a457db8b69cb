// A runtime that throws what it is told to, where it is told to. It adds `cores` and the length of
// the compile spec `target` to its input.

#include <pthread.h>

#include <cstdlib>

#include "etbackend/backend.h"
#include "etbackend/device.h"

using namespace etbackend;

namespace {

void misbehave(std::string_view fault, std::string_view place) {
  if (fault == std::string(place) + ":int") throw 42;
  if (fault == std::string(place) + ":fail") fail("It failed in ", place, ".");
  if (fault == std::string(place) + ":new") fail_incompatible("It is too new.");
  if (fault == std::string(place) + ":exit") pthread_exit(nullptr);
}

struct Adder : Delegate {
  void execute(et::BackendExecutionContext&, et::Span<et::EValue*> arguments) override {
    misbehave(fault, "execute");
    const auto &in = arguments[0]->toTensor(), &out = arguments[1]->toTensor();
    for (int i = 0; i < in.numel(); ++i) {
      out.mutable_data_ptr<float>()[i] = in.const_data_ptr<float>()[i] + amount;
    }
  }
  void before_destruction() override { misbehave(fault, "destroy"); }

  std::string fault;
  float amount;
};

et::BackendOption options[] = {make_option("cores", 1), make_option("fault", ""),
                               make_option("negative", false)};

const char* why_unavailable() {
  const char* reason = std::getenv("WHY_UNAVAILABLE");
  if (reason) misbehave(reason, "check");
  return reason;
}

std::unique_ptr<Delegate> load(std::string_view, const Weights&, const LoadContext& context) {
  auto adder = std::make_unique<Adder>();
  adder->fault = context.option<std::string_view>("fault").value();
  misbehave(adder->fault, "load");
  if (adder->fault == "load:null") return nullptr;
  adder->amount = context.option<int>("cores").value() + context.compile_spec("target")->size();
  if (context.option<bool>("negative").value()) adder->amount *= -1;
  require(!context.option<bool>("cores") && !context.compile_spec("absent"), "It invents things.");
  return adder;
}

}  // namespace

ETBACKEND_RUNTIME("Throwing", load, options, why_unavailable)
