// Reads numbers and words as people type them. The command and the library's tuning files share this folder, so that
// both read a problem alike. A mistake throws std::runtime_error with a line that names it.
#pragma once
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace convprim::words {

using Sizes = std::vector<int64_t>;

std::string lower(std::string text);
std::string trim(std::string_view text);
std::string replace_all(std::string_view text, std::string_view from, std::string_view to);
// Without letter case, word separators, or the library that it was copied from.
std::string plain(const std::string& text);
std::string quote(const std::string& text);  // for a message: shortened, and on one line

// Calls `function`, and puts `place` before the message of what it throws.
template <class Function>
auto naming(const std::string& place, Function function) {
  try {
    return function();
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(place + ": " + error.what());
  }
}

int64_t parse_integer(const std::string& text);
// 32x3x224x224, 32,3,224,224, [32, 3, 224, 224] or (3,).
Sizes parse_sizes(const std::string& text);
std::string join_sizes(const Sizes& sizes);
// 0, 4096, 64MB, 1.5 GiB. A kilobyte is 1024 bytes.
size_t parse_bytes(const std::string& text);

// For each value of an enum, its own name and then the others that people use.
using Names = std::vector<std::vector<std::string>>;
size_t choose(const std::string& text, const Names& names);

}  // namespace convprim::words
