// The host's matrix product on one thread: C[row, lane] += sum over depth of A[row, depth] * B[depth, lane].
//
// Rows and depth are each a nest of loops with any strides, so A can be an image that is read in place as the data
// matrix Dm. Lanes are neighbours in B and in C.
#pragma once
#include "cpu/prefetch.h"
#include "cpu/vector.h"

namespace convprim::cpu {

struct Loop {
  int64_t count = 1;
  int64_t a = 0, b = 0, c = 0;  // the strides, in elements
};

// A nest of loops, from the outermost in.
struct Loops {
  static constexpr int kMost = 5;
  Loop loops[kMost];
  int size = 0;

  // Adds a loop inside the others. It joins the last of them if the strides allow.
  void push(const Loop& loop) {
    if (loop.count == 1) return;
    if (size > 0) {
      Loop& last = loops[size - 1];
      if (last.a == loop.a * loop.count && last.b == loop.b * loop.count && last.c == loop.c * loop.count) {
        last = {last.count * loop.count, loop.a, loop.b, loop.c};
        return;
      }
    }
    loops[size++] = loop;
  }
  int64_t count() const {
    int64_t product = 1;
    for (int i = 0; i < size; ++i) product *= loops[i].count;
    return product;
  }
};

// The micro-kernel keeps up to this many rows of C in registers, each of up to tile_vectors() vectors.
constexpr int kTileRows = 6;
constexpr int tile_vectors(InstructionSet set) { return set == InstructionSet::kAvx512 ? 4 : 2; }

// The most terms that are summed in a register before they are added to C. Longer chains of floats drift.
constexpr int64_t kLongestChain = 384;

struct Product {
  const char *a = nullptr, *b = nullptr;
  char* c = nullptr;
  Loops rows, depth, batch;  // the batch is a set of independent products
  // B is read and C is written in whole vectors: lanes past the last keep their values unless `overwrites`. But where A
  // has lanes, and they fill a vector, the last vector overlaps the one before, and nothing past the end is touched.
  int64_t lanes = 0;
  // B is cut into panels of this many vectors, at most tile_vectors(), that lie this many elements apart.
  int panel_vectors = 0;
  int64_t panel_stride = 0;
  bool a_has_lanes = false;   // A[row, depth, lane]: each lane is a product of its own
  bool overwrites = false;    // C = in place of C +=
  bool rows_overlap = false;  // rows of C share elements, so the order of their updates must not depend on their number
};

// `type` is float or double. The order of each sum depends on nothing but the number of its terms.
void multiply(InstructionSet set, DataType type, const Product& product, PrefetchQueue& queue);

}  // namespace convprim::cpu
