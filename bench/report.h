// Prints a line per measurement as it comes, writes the same to a CSV file, and sums up.
#pragma once
#include "comparison.h"

namespace bench {

struct Line {
  std::string family, name, configuration, pass;
  Measurement measurement;
  PeerTime peer;
  double floor = NAN;
  bool chosen = true;          // the candidate with the lowest estimate
  std::optional<Layer> layer;  // of a plain convolution

  double speedup() const { return peer.microseconds / measurement.microseconds; }
};

class Report {
 public:
  Report(const Options& options, bool prints_lines);

  static void print_heading();
  void add(const Line& line);
  void print_summary() const;
  int failures() const { return int(failed_.size()); }

 private:
  struct Result {
    Line chosen;
    double fastest;  // of all the row's candidates
  };

  void print_means() const;
  void print_selection() const;

  CsvWriter csv_;
  bool all_kernels_, prints_lines_;
  std::vector<Result> results_;
  std::vector<Line> failed_;
  bool row_counts_ = false;  // the current row's chosen candidate is the last of the results
};

}  // namespace bench
