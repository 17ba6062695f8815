// A test's options as text: "scale bias=image".
#pragma once
#include <algorithm>
#include <map>
#include <sstream>
#include <string>
#include <vector>

namespace test {

class Words {
 public:
  explicit Words(const std::string& text) {
    std::istringstream stream(text);
    for (std::string word; stream >> word;) {
      const size_t equals = word.find('=');
      values_[word.substr(0, equals)] = equals == std::string::npos ? "" : word.substr(equals + 1);
    }
  }
  bool has(const std::string& word) const { return values_.count(word) > 0; }
  std::string operator[](const std::string& word) const { return has(word) ? values_.at(word) : ""; }
  int choice(const std::string& word, const std::vector<std::string>& names) const {
    return int(std::find(names.begin(), names.end(), (*this)[word]) - names.begin());
  }

 private:
  std::map<std::string, std::string> values_;
};

}  // namespace test
