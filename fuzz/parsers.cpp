// Reads any bytes as a layer list or a log, and their lines as the values of the command's options.
#include <sstream>

#include "request.h"
#include "verify.h"

namespace {

template <class Parse>
void try_to(const Parse& parse) {
  try {
    parse();
  } catch (const std::runtime_error& error) {
    fuzz::verify(std::string_view(error.what()).find('\n') == std::string_view::npos, "a mistake gets one line");
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string text(data, data + size);
  cli::Arguments arguments;
  try_to([&] { cli::parse_tasks(arguments, text, [] { return std::string(); }); });

  bench::ProblemText& a = arguments.problem;
  std::istringstream lines(text);
  for (std::string* value : {&a.input, &a.filter, &a.pad, &a.stride, &a.dilation, &a.groups, &a.workspace, &a.type,
                             &a.layout, &a.math, &a.pass, &arguments.algorithm})
    std::getline(lines, *value);
  try_to([&] { cli::describe(cli::Request(arguments).list.at(0)); });
  return 0;
}
