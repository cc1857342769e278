#include "worker/arguments.hpp"

#include <ATen/core/jit_type.h>

#include <algorithm>
#include <optional>

#include "common/error.hpp"
#include "common/text.hpp"

namespace shardprof {
namespace {

using Parameters = c10::ArrayRef<c10::Argument>;
using Values = std::vector<c10::IValue>;

Values items_of(const c10::IValue& value) {
  if (value.isTuple()) return value.toTupleRef().elements().vec();
  if (value.isList()) return value.toListRef().vec();
  if (!value.isGenericDict()) return {value};
  Values items;
  for (const auto& entry : value.toGenericDict()) items.push_back(entry.value());
  return items;
}

/// The value as that type, if it can be one. Each file has its own named tuple types, and tracing
/// turns lists and tuples into each other, so those are converted.
std::optional<c10::IValue> convert(const c10::IValue& value, const c10::TypePtr& type) {
  if (value.type()->isSubtypeOf(*type)) return value;
  if (const auto optional = type->cast<c10::OptionalType>()) {
    return convert(value, optional->getElementType());
  }
  if (!value.isTuple() && !value.isList()) return std::nullopt;
  const auto tuple = type->cast<c10::TupleType>();
  const auto list = type->cast<c10::ListType>();
  Values items = items_of(value);
  if (!list && (!tuple || tuple->elements().size() != items.size())) return std::nullopt;
  for (std::size_t i = 0; i < items.size(); ++i) {
    auto item = convert(items[i], list ? list->getElementType() : tuple->elements()[i]);
    if (!item) return std::nullopt;
    items[i] = std::move(*item);
  }
  if (tuple) return c10::ivalue::Tuple::createNamed(std::move(items), tuple);
  c10::impl::GenericList converted(list->getElementType());
  for (c10::IValue& item : items) converted.push_back(std::move(item));
  return converted;
}

std::optional<Values> by_position(Parameters parameters, const Values& given) {
  if (given.size() > parameters.size()) return std::nullopt;
  Values arguments;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    auto argument =
        i < given.size() ? convert(given[i], parameters[i].type()) : parameters[i].default_value();
    if (!argument) return std::nullopt;
    arguments.push_back(std::move(*argument));
  }
  return arguments;
}

std::optional<Values> by_name(Parameters parameters, const c10::IValue& value) {
  if (!value.isGenericDict()) return std::nullopt;
  const c10::impl::GenericDict given = value.toGenericDict();
  if (given.keyType()->kind() != c10::TypeKind::StringType) return std::nullopt;
  Values ordered;
  std::size_t used = 0;
  for (const c10::Argument& parameter : parameters) {
    if (given.contains(parameter.name())) {
      ordered.push_back(given.at(parameter.name()));
      ++used;
    } else if (parameter.default_value()) {
      ordered.push_back(*parameter.default_value());
    } else {
      return std::nullopt;
    }
  }
  return used == given.size() ? by_position(parameters, ordered) : std::nullopt;
}

}  // namespace

Values bind_arguments(const c10::FunctionSchema& method, const c10::IValue& value) {
  const Parameters parameters = Parameters(method.arguments()).slice(1);
  if (auto arguments = by_position(parameters, {value})) return std::move(*arguments);
  if (auto arguments = by_name(parameters, value)) return std::move(*arguments);
  const Values items = items_of(value);
  if (auto arguments = by_position(parameters, items)) return std::move(*arguments);

  const auto declared = [](const c10::Argument& parameter) {
    return parameter.name() + ": " + parameter.type()->annotation_str();
  };
  const auto type_of = [](const c10::IValue& item) { return item.type()->annotation_str(); };
  throw Error("forward takes (" + join(parameters, ", ", declared) + ") but is given (" +
              join(items, ", ", type_of) +
              "); give -s once per tensor, or wrap the layer in one that takes these");
}

}  // namespace shardprof
