#include "harness/case.h"

#include <algorithm>
#include <sstream>
#include <stdexcept>

namespace test {
namespace {

using Names = std::vector<std::string>;

// In the order of each enum's values.
Names names_of(convprimPass_t /*unused*/) { return {"forward", "data", "filter"}; }
Names names_of(convprimDataType_t /*unused*/) { return {"float", "double", "half", "bfloat16"}; }
Names names_of(convprimMath_t /*unused*/) { return {"default", "tf32", "strict"}; }
Names names_of(convprimPoolingMode_t /*unused*/) { return {"max", "average", "average_inside"}; }
Names names_of(Layout /*unused*/) { return {"nchw", "nhwc", "odd", "broadcast"}; }
Names names_of(convprimActivationMode_t /*unused*/) {
  return {"identity", "relu", "leaky",     "clipped",     "sigmoid",   "tanh", "elu",
          "silu",     "gelu", "gelu_tanh", "hardsigmoid", "hardswish", "mish"};
}

Names split(const std::string& text, char separator) {
  Names parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

// Each type of field has a `print` and a `parse`.
template <class T>
std::string print(const T& value) {
  if constexpr (std::is_enum_v<T>) {
    return names_of(value).at(size_t(value));
  } else {
    std::ostringstream stream;
    stream << value;
    return stream.str();
  }
}
template <class T>
void parse(const std::string& text, T& value) {
  if constexpr (std::is_enum_v<T>) {
    const Names names = names_of(value);
    const auto found = std::find(names.begin(), names.end(), text);
    if (found == names.end()) throw std::invalid_argument("a case has the unknown name " + text);
    value = T(found - names.begin());
  } else {
    std::istringstream stream(text);
    if (!(stream >> value) || !stream.eof()) throw std::invalid_argument("a case has the bad number " + text);
  }
}

std::string print(const Dims& dims) { return to_text(dims); }
void parse(const std::string& text, Dims& dims) {
  dims.clear();
  for (const std::string& part : split(text, 'x')) parse(part, dims.emplace_back());
}

std::string print(const Storage& storage) {
  return print(storage.layout) + (storage.gap != 0 ? ",gap" + print(storage.gap) : "") +
         (storage.shift != 0 ? ",shift" + print(storage.shift) : "");
}
void parse(const std::string& text, Storage& storage) {
  storage = {};
  for (const std::string& part : split(text, ',')) {
    if (part.rfind("gap", 0) == 0) {
      parse(part.substr(3), storage.gap);
    } else if (part.rfind("shift", 0) == 0) {
      parse(part.substr(5), storage.shift);
    } else {
      parse(part, storage.layout);
    }
  }
}

std::string print(const Pool& pool) { return print(pool.mode); }
void parse(const std::string& text, Pool& pool) { parse(text, pool.mode); }

template <class T>
std::string print(const std::optional<T>& value) {
  return value ? print(*value) : "";
}
template <class T>
void parse(const std::string& text, std::optional<T>& value) {
  if (!value) value.emplace();
  parse(text, *value);
}

struct Field {
  std::string key, value;
  std::function<void(const std::string&)> set;
};

// The pooling's own fields follow `pool`, and are there only if it is.
std::vector<Field> fields_of(Case& c) {
  std::vector<Field> fields;
  auto add = [&](const std::string& key, auto& field) {
    fields.push_back({key, print(field), [&field](const std::string& text) { parse(text, field); }});
  };
  auto add_window = [&](const std::string& prefix, Window& window) {
    add(prefix + "filter", window.filter);
    add(prefix + "stride", window.stride);
    add(prefix + "dilation", window.dilation);
    add(prefix + "pad", window.pad);
    add(prefix + "after", window.after);
  };
  add("pass", c.pass);
  add("type", c.type);
  add("math", c.math);
  add("n", c.n);
  add("c", c.c);
  add("k", c.k);
  add("groups", c.groups);
  add("size", c.size);
  add_window("", c);
  add("flip", c.flip);
  add("float_dw", c.float_dw);
  add("x", c.x);
  add("w", c.w);
  add("y", c.y);
  add("z", c.z);
  add("workspace_shift", c.workspace_shift);
  add("alpha", c.alpha);
  add("beta", c.beta);
  add("seed", c.seed);
  add("bias", c.bias);
  add("float_bias", c.float_bias);
  add("activation", c.activation.mode);
  add("parameter", c.activation.parameter);
  add("pool", c.pool);
  if (c.pool) {
    add_window("pool_", *c.pool);
    add("pool_ceil", c.pool->ceil_mode);
  }
  return fields;
}

void set_field(Case& c, const std::string& key, const std::string& value) {
  if (key.rfind("pool_", 0) == 0 && !c.pool) c.pool.emplace();
  for (const Field& field : fields_of(c))
    if (field.key == key) return field.set(value);
  if (key != "layout") throw std::invalid_argument("a case has the unknown word " + key);
  parse(value, c.x);
  c.w = c.y = c.x;
}

Dims joined(int64_t first, int64_t second, Dims rest) {
  rest.insert(rest.begin(), {first, second});
  return rest;
}

}  // namespace

Window Window::expanded(size_t rank) const {
  Window full = *this;
  if (after.empty()) full.after = pad;
  for (Dims* list : {&full.filter, &full.stride, &full.dilation, &full.pad, &full.after}) {
    if (list->size() == 1) list->resize(rank, int64_t(list->front()));
    if (list->size() != rank) throw std::invalid_argument("the list " + to_text(*list) + " has the wrong length");
  }
  return full;
}

Dims Window::output_size(const Dims& input_size, bool ceil_mode) const {
  const Window full = expanded(input_size.size());
  Dims size;
  for (size_t i = 0; i < input_size.size(); ++i) {
    const int64_t step = full.stride[i], reach = (full.filter[i] - 1) * full.dilation[i] + 1;
    const int64_t room = input_size[i] + full.pad[i] + full.after[i] - reach + (ceil_mode ? step - 1 : 0);
    size.push_back(room < 0 ? 0 : room / step + 1);
    if (ceil_mode && (size[i] - 1) * step >= input_size[i] + full.pad[i]) --size[i];
  }
  return size;
}

Dims Pool::output_dims(const Dims& input_dims) const {
  return joined(input_dims[0], input_dims[1], output_size({input_dims.begin() + 2, input_dims.end()}, ceil_mode));
}

Owned<convprimPoolingDescriptor_t> Pool::describe(size_t spatial_rank) const {
  const Window full = expanded(spatial_rank);
  Owned<convprimPoolingDescriptor_t> pool(convprimCreatePoolingDescriptor, convprimDestroyPoolingDescriptor);
  ok(convprimSetPoolingDescriptor(pool, mode, int(spatial_rank), full.filter.data(), full.pad.data(), full.after.data(),
                                  full.stride.data(), full.dilation.data(), ceil_mode ? 1 : 0));
  return pool;
}

Owned<convprimActivationDescriptor_t> Activation::describe() const {
  Owned<convprimActivationDescriptor_t> activation(convprimCreateActivationDescriptor,
                                                   convprimDestroyActivationDescriptor);
  ok(convprimSetActivationDescriptor(activation, mode, parameter));
  return activation;
}

Case::Case(const std::string& text) {
  std::istringstream words(text);
  for (std::string word; words >> word;) {
    const size_t equals = word.find('=');
    set_field(*this, word.substr(0, equals), equals == std::string::npos ? "1" : word.substr(equals + 1));
  }
}

std::string Case::text() const {
  Case copy = *this, plain;
  const std::vector<Field> fields = fields_of(copy), defaults = fields_of(plain);
  std::string line;
  for (size_t i = 0; i < fields.size(); ++i)
    if (fields[i].value != (i < defaults.size() ? defaults[i].value : ""))
      line += (line.empty() ? "" : " ") + fields[i].key + "=" + fields[i].value;
  return line;
}

Dims Case::x_dims() const { return joined(n, c, size); }
Dims Case::w_dims() const { return joined(k, c / groups, expanded(size.size()).filter); }
Dims Case::y_dims() const { return joined(n, k, output_size(size)); }

convprimDataType_t Case::w_type() const {
  return float_dw && pass == kBackwardFilter && bytes_of(type) == 2 ? kFloat : type;
}

double Case::multiply_adds() const { return double(product(y_dims())) * double(product(w_dims(), 1)); }

Owned<convprimConvolutionDescriptor_t> Case::describe() const {
  const Window full = expanded(size.size());
  Owned<convprimConvolutionDescriptor_t> conv(convprimCreateConvolutionDescriptor,
                                              convprimDestroyConvolutionDescriptor);
  ok(convprimSetConvolutionDescriptor(conv, int(size.size()), full.pad.data(), full.after.data(), full.stride.data(),
                                      full.dilation.data(), groups));
  ok(convprimSetConvolutionMath(conv, math));
  ok(convprimSetConvolutionMode(conv, flip ? CONVPRIM_MODE_CONVOLUTION : CONVPRIM_MODE_CROSS_CORRELATION));
  return conv;
}

}  // namespace test
