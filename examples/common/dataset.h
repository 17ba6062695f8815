// Fashion-MNIST, or any data in MNIST's files.
#pragma once
#include <cstdint>
#include <string>
#include <vector>

constexpr int kSide = 28, kPixels = kSide * kSide, kClasses = 10;

struct Dataset {
  std::vector<uint8_t> pixels;  // kPixels to an image
  std::vector<uint8_t> labels;

  int size() const { return int(labels.size()); }
};

// Reads PART-images-idx3-ubyte and PART-labels-idx1-ubyte, each plain or as .gz. An exception names the file at fault.
Dataset read_dataset(const std::string& folder, const std::string& part, int most_images);
