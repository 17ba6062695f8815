#include "dataset.h"

#include <zlib.h>

#include <algorithm>
#include <filesystem>
#include <memory>
#include <stdexcept>

namespace {

// A file in the IDX format: big-endian words for the type and the sizes, and then bytes.
class IdxFile {
 public:
  explicit IdxFile(const std::string& name)
      : path_(exists(name) ? name : name + ".gz"), file_(gzopen(path_.c_str(), "rb"), gzclose) {
    if (!file_ && exists(path_)) fail("cannot be opened");
    if (!file_) fail("is missing: install Debian's dataset-fashion-mnist, or name a folder with --data");
  }

  [[noreturn]] void fail(const std::string& fault) const { throw std::runtime_error(path_ + " " + fault); }

  uint32_t read_word() {
    uint32_t word = 0;
    for (const uint8_t byte : read(4)) word = word << 8 | byte;
    return word;
  }

  // Also reads past the end, where zlib checks the file's sum.
  std::vector<uint8_t> read_rest(size_t count) {
    std::vector<uint8_t> bytes = read(count);
    gzclearerr(file_.get());  // or zlib, once it has met the end of the file, would not notice a cut sum
    if (gzgetc(file_.get()) != -1) fail("is longer than its header says");
    check_stream(false);
    return bytes;
  }

 private:
  static bool exists(const std::string& path) {
    std::error_code ignored;
    return std::filesystem::exists(path, ignored);
  }

  void check_stream(bool ended_early) const {
    int error = Z_OK;
    gzerror(file_.get(), &error);
    if (error != Z_OK && error != Z_BUF_ERROR) fail("is damaged, or cannot be read");
    if (ended_early || error == Z_BUF_ERROR) fail("is truncated");
  }

  // In pieces, so that a wrong header cannot ask for more memory than the file fills.
  std::vector<uint8_t> read(size_t count) {
    constexpr size_t kPiece = 1 << 20;
    std::vector<uint8_t> bytes;
    while (bytes.size() < count) {
      const size_t done = bytes.size(), piece = std::min(kPiece, count - done);
      bytes.resize(done + piece);
      check_stream(gzread(file_.get(), &bytes[done], unsigned(piece)) != int(piece));
    }
    return bytes;
  }

  std::string path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
};

}  // namespace

Dataset read_dataset(const std::string& folder, const std::string& part, int most_images) {
  constexpr uint32_t kBytesIn3Axes = 0x803, kBytesIn1Axis = 0x801;
  Dataset dataset;

  IdxFile images(folder + "/" + part + "-images-idx3-ubyte");
  if (images.read_word() != kBytesIn3Axes) images.fail("is not an IDX file of images");
  const size_t count = images.read_word();
  const uint32_t height = images.read_word(), width = images.read_word();
  if (count == 0 || height != kSide || width != kSide) images.fail("holds no images of 28x28");
  dataset.pixels = images.read_rest(count * kPixels);

  IdxFile labels(folder + "/" + part + "-labels-idx1-ubyte");
  if (labels.read_word() != kBytesIn1Axis) labels.fail("is not an IDX file of labels");
  if (labels.read_word() != count)
    labels.fail("does not have a label for each of " + std::to_string(count) + " images");
  dataset.labels = labels.read_rest(count);
  if (*std::max_element(dataset.labels.begin(), dataset.labels.end()) >= kClasses) labels.fail("has a label above 9");
  dataset.labels.resize(std::min(count, size_t(most_images)));
  dataset.pixels.resize(dataset.labels.size() * kPixels);
  return dataset;
}
