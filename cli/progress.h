// A progress bar.
#pragma once
#include <unistd.h>

#include <cstdio>
#include <string>

namespace cli {

// On standard error, and only where that is a terminal.
class ProgressBar {
 public:
  void show(double share) const {
    constexpr int kWidth = 40;
    if (!visible_) return;
    std::fflush(stdout);
    std::fprintf(stderr, "\r[%-*s] %3d%%", kWidth, std::string(size_t(share * kWidth), '#').c_str(), int(100 * share));
  }
  void clear() const {
    if (visible_) std::fputs("\r\033[K", stderr);
  }

 private:
  bool visible_ = isatty(STDERR_FILENO) != 0;
};

}  // namespace cli
