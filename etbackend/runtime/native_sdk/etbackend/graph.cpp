// It makes the checks of etbackend/serialization/reader.py, and those that only C++ needs.

#include "etbackend/graph.h"

#include "etbackend/checksum.h"
#include "graph_generated.h"

namespace etbackend {
namespace {

template <class T>
size_t length(const flatbuffers::Vector<T>* vector) {
  return vector ? vector->size() : 0;
}

class Reader {
 public:
  Reader(Graph& graph, const format::Graph& root)
      : graph_(graph), root_(root), budget_(4 * graph.bytes.size()) {}

  void read() {
    require(root_.version() > 0, "it has no version");
    each(root_.values(), [&](auto* table) { read_value(*table); });
    defined_.resize(graph_.values.size());
    each(root_.inputs(), [&](uint32_t index) { graph_.inputs.push_back(read_input(index)); });
    each(root_.constants(), [&](uint32_t index) {
      graph_.constants.push_back(stored(index));
      require(!graph_.constants.back().key.empty(), "a constant has no stored value");
    });
    each(root_.state(), [&](auto* state) { graph_.state.push_back(stored(state->value())); });
    each(root_.nodes(), [&](auto* table) {
      if (!length(table->parts())) return read_node(*table, *table);
      each(table->parts(), [&](auto* part) {
        require(!length(part->parts()), "a pattern contains a pattern");
        read_node(*part, *table);
      });
    });
    each(root_.state(), [&](auto* state) {
      const Tensor& old = graph_.values[state->value()];
      Tensor* update = use(state->update());
      require(update->dtype == old.dtype && update->bound == old.bound && !update->dynamic &&
                  !update->is_scalar,
              "the state '", old.name, "' changes its type");
      graph_.updates.push_back(update);
    });
    each(root_.outputs(), [&](uint32_t index) { graph_.outputs.push_back(use(index)); });
  }

 private:
  // Tables can share their contents, so a small blob could describe an endless graph.
  void spend(size_t amount) {
    require(amount <= budget_, "it describes more than its size can hold");
    budget_ -= amount;
  }

  template <class T, class Visit>
  void each(const flatbuffers::Vector<T>* vector, Visit visit) {
    spend(length(vector));
    for (size_t index = 0; index < length(vector); ++index) visit(vector->Get(index));
  }

  std::string_view text(const flatbuffers::String* string) {
    if (!string) return "";
    spend(string->size() / 32);
    return {string->c_str(), string->size()};
  }

  void read_value(const format::Value& table) {
    Tensor& value = graph_.values.emplace_back();
    value.name = text(table.name());
    value.dtype = DType(table.dtype());
    value.is_scalar = table.is_scalar();
    require(item_size(value.dtype), "'", value.name, "' has an unknown dtype");
    // The verifier checks the alignment of a vector's length, but not that of its elements.
    require(!length(table.sizes()) || uintptr_t(table.sizes()->Data()) % 8 == 0,
            "a shape is misaligned");
    Dims sizes, order;
    each(table.sizes(), [&](int64_t size) { sizes.push_back(size); });
    value.set_bound(sizes);
    int dim = 0;
    each(table.symbols(), [&](auto* symbol) {
      value.dynamic |= uint32_t(symbol->size() > 0) << sizes.position(dim++);
    });
    each(table.dim_order(), [&](uint8_t place) { order.push_back(place); });
    require(!order.size() || std::is_permutation(order.begin(), order.end(), value.order.begin(),
                                                 value.order.end()),
            "'", value.name, "' has a bad layout");
    layouts_.push_back(order.size() ? order : value.order);
  }

  Tensor* read_input(uint32_t index) {
    Tensor* value = define(index, /*may_be_scalar=*/true);
    const DType dtype = value->dtype;
    const bool is_number = dtype == DType::Bool || dtype == DType::Int64 || dtype == DType::Float64;
    require(!value->is_scalar || (is_number && !value->rank()), "'", value->name, "' is no number");
    value->order = layouts_[index];
    return value;
  }

  Graph::Stored stored(uint32_t index) {
    Tensor* value = define(index);
    require(!value->dynamic, "'", value->name, "' has no fixed shape");
    return {value, text(root_.values()->Get(index)->data_key())};
  }

  Tensor* define(uint32_t index, bool may_be_scalar = false) {
    require(index < defined_.size(), "value ", index, " does not exist");
    Tensor& value = graph_.values[index];
    require(!defined_[index], "'", value.name, "' is defined twice");
    require(may_be_scalar || !value.is_scalar, "'", value.name, "' must be a tensor");
    defined_[index] = true;
    return &value;
  }

  Tensor* use(int64_t index, const Node* reader = nullptr) {
    require(uint64_t(index) < defined_.size() && defined_[index], "value ", index,
            " is read before it is defined");
    Tensor& value = graph_.values[index];
    value.readers += 1;
    value.last_reader = reader;
    return &value;
  }

  void read_node(const format::Node& table, const format::Node& named) {
    require(graph_.nodes.size() < kMaxNodes, "it has too many nodes");
    Node& node = graph_.nodes.emplace_back();
    node.op = text(table.op());
    node.label = text(named.module_());
    node.label.append(node.label.empty() ? "" : "/").append(text(named.name()));
    each(table.arguments(), [&](auto* argument) {
      node.arguments.push_back(read_argument(*argument, node, text(argument->name()), false));
    });
    each(table.outputs(), [&](uint32_t index) { node.outputs.push_back(define(index)); });
    require(!node.outputs.empty(), "'", node.label, "' has no result");
  }

  Argument read_argument(const format::Argument& table, const Node& node, std::string_view name,
                         bool in_list) {
    Argument argument;
    argument.name = name;
    argument.as_int = table.integer();
    argument.as_float = table.real();
    argument.as_text = text(table.text());
    argument.kind = kind(table.kind());
    if (argument.kind == Argument::kValue) argument.value = use(table.integer(), &node);
    if (argument.kind == Argument::kDType) {
      require(uint64_t(argument.as_int) <= INT8_MAX && item_size(DType(argument.as_int)),
              "an argument has an unknown dtype");
    }
    if (argument.kind == Argument::kList || table.kind() == format::Kind::Complex) {
      require(!in_list, "a list contains a list");
      each(table.items(),
           [&](auto* item) { argument.items.push_back(read_argument(*item, node, name, true)); });
    }
    return argument;
  }

  static Argument::Kind kind(format::Kind code) {
    switch (code) {
      case format::Kind::Null: return Argument::kNone;
      case format::Kind::Value: return Argument::kValue;
      case format::Kind::Bool: return Argument::kBool;
      case format::Kind::Int: return Argument::kInt;
      case format::Kind::Float: return Argument::kFloat;
      case format::Kind::String: return Argument::kString;
      case format::Kind::List: return Argument::kList;
      case format::Kind::DType: return Argument::kDType;
      case format::Kind::Complex:
      case format::Kind::MemoryFormat:
      case format::Kind::Layout:
      case format::Kind::Device: return Argument::kOther;
    }
    fail("an argument has an unknown kind");
  }

  Graph& graph_;
  const format::Graph& root_;
  size_t budget_;
  std::vector<bool> defined_;
  std::vector<Dims> layouts_;
};

[[noreturn]] void damaged(std::string_view reason) {
  fail("This blob is damaged: ", reason, ". Copy or export the program again.");
}

}  // namespace

Graph::Graph(std::string_view blob) {
  require(blob.size() < 8 || blob.substr(4, 4) == format::GraphIdentifier(),
          "This blob was not written by etbackend.serialization: its identifier is not '",
          format::GraphIdentifier(), "'. Load it with the backend that compiled it.");
  const size_t size = without_checksum(blob).value_or("").size();
  if (size < 8) damaged("its checksum does not match, so it is truncated or corrupt");
  if (size >= FLATBUFFERS_MAX_BUFFER_SIZE / 4) damaged("it is larger than the limit");
  bytes.assign(blob.begin(), blob.begin() + size);
  flatbuffers::Verifier verifier(bytes.data(), size, /*max_depth=*/8, /*max_tables=*/size);
  if (!format::VerifyGraphBuffer(verifier)) damaged("an offset in it is out of range");
  const format::Graph& root = *format::GetGraph(bytes.data());
  if (root.version() > kFormatVersion) {
    fail_incompatible("This blob has format version ", root.version(),
                      ", which is newer than this release reads (", kFormatVersion,
                      "). Upgrade etbackend.");
  }
  if (root.version() == 3) {  // Only a blob with integer nodes has this version.
    fail_incompatible("This blob has integer nodes, which the C++ loader does not take. ",
                      "Run it on its backend's Python runtime.");
  }
  try {
    Reader(*this, root).read();
  } catch (const Failure& failure) {
    damaged(failure.what());
  }
}

}  // namespace etbackend
