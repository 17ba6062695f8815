#include "text.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstring>

namespace convprim::words {
namespace {

constexpr std::string_view kNoBreakSpace = "\xC2\xA0", kTimesSign = "\xC3\x97";

}  // namespace

std::string replace_all(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  for (size_t at = 0; (at = text.find(from)) != std::string_view::npos; text.remove_prefix(at + from.size()))
    result.append(text.substr(0, at)).append(to);
  return result.append(text);
}

std::string lower(std::string text) {
  for (char& letter : text)
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  return text;
}

std::string trim(std::string_view text) {
  const std::string spaced = replace_all(text, kNoBreakSpace, " ");
  const size_t first = spaced.find_first_not_of(" \t\r\n");
  return first == std::string::npos ? "" : spaced.substr(first, spaced.find_last_not_of(" \t\r\n") - first + 1);
}

std::string plain(const std::string& text) {
  std::string word = lower(trim(text));
  for (const std::string_view library : {"torch.", "numpy.", "np."})
    if (word.rfind(library, 0) == 0) word.erase(0, library.size());
  word.erase(std::remove_if(word.begin(), word.end(), [](char c) { return c == '_' || c == '-' || c == ' '; }),
             word.end());
  return word;
}

size_t choose(const std::string& text, const Names& names) {
  const std::string word = plain(text);
  std::string choices;
  for (size_t value = 0; value < names.size(); ++value) {
    for (const std::string& name : names[value])
      if (plain(name) == word) return value;
    choices += (value == 0 ? "" : value + 1 == names.size() ? " or " : ", ") + names[value][0];
  }
  throw std::runtime_error(quote(text) + " is not " + choices);
}

std::string quote(const std::string& text) {
  constexpr size_t kLongest = 60;
  size_t length = std::min(kLongest, text.size());
  while (length > 0 && (text[length] & 0xC0) == 0x80) --length;  // not inside a character of UTF-8
  std::string shown = text.substr(0, length);
  for (char& letter : shown)
    if (static_cast<unsigned char>(letter) < ' ') letter = ' ';
  return "'" + shown + (text.size() > kLongest ? "...'" : "'");
}

int64_t parse_integer(const std::string& text) {
  const std::string digits = trim(text);
  int64_t value = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  if (error == std::errc::result_out_of_range) throw std::runtime_error(quote(text) + " is too large");
  const char* last = digits.data() + digits.size();
  if (error == std::errc() && end == last) return value;
  // Programs save whole numbers as 3.0 or 1.28E+03, but 48.000 may have a separator of thousands.
  double real = 0;
  const auto read = std::from_chars(digits.data(), last, real);
  const bool grouped = std::strlen(end) == std::strlen(".000") && std::strpbrk(end, "eE") == nullptr;
  if (read.ec != std::errc() || read.ptr != last || grouped || real != std::floor(real) || std::abs(real) > 0x1p53)
    throw std::runtime_error(quote(text) + " is not a whole number in plain digits");
  return int64_t(real);
}

Sizes parse_sizes(const std::string& text) {
  std::string list = replace_all(lower(trim(text)), kTimesSign, "x");
  if (list.rfind("torch.size(", 0) == 0) list.erase(0, list.find('('));
  while (list.size() > 1 &&
         ((list.front() == '[' && list.back() == ']') || (list.front() == '(' && list.back() == ')')))
    list = trim(list.substr(1, list.size() - 2));
  if (!list.empty() && list.back() == ',') list.pop_back();
  const char* separators = list.find_first_of("x,*") == std::string::npos ? " " : "x,*";
  Sizes sizes;
  for (size_t start = 0; start <= list.size();) {
    const size_t end = std::min(list.find_first_of(separators, start), list.size());
    try {
      const std::string size = list.substr(start, end - start);
      if (start > 0 && list[start - 1] != 'x' && size.size() > 1 && size[0] == '0' && size[1] != '.')
        throw std::runtime_error(quote(size) + " looks like the end of one number");
      sizes.push_back(parse_integer(size));
    } catch (const std::runtime_error& error) {
      throw std::runtime_error(quote(text) + " is not a list of sizes such as 3x3: " + error.what());
    }
    start = end < list.size() && list[end] == ' ' ? list.find_first_not_of(' ', end) : end + 1;
  }
  return sizes;
}

std::string join_sizes(const Sizes& sizes) {
  std::string text;
  for (const int64_t size : sizes) text += (text.empty() ? "" : "x") + std::to_string(size);
  return text;
}

size_t parse_bytes(const std::string& text) {
  const std::string size = lower(trim(text));
  if (size == "unlimited") return SIZE_MAX;
  double value = 0;
  const auto [end, error] = std::from_chars(size.data(), size.data() + size.size(), value);
  std::string unit = trim(end);
  const size_t power = unit.empty() ? std::string_view::npos : std::string_view("kmgt").find(unit.front());
  if (power != std::string_view::npos) {
    value = std::ldexp(value, 10 * int(power + 1));
    unit.erase(0, unit.compare(1, 1, "i") == 0 ? 2 : 1);
  }
  if (error != std::errc() || !(unit.empty() || unit == "b") || !(value >= 0))
    throw std::runtime_error(quote(text) + " is not a size such as 0, 4096 or 64MB");
  return value >= 0x1p63 ? SIZE_MAX : size_t(value);
}

}  // namespace convprim::words
