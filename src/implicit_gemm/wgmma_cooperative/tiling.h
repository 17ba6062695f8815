// One way in which the cooperative kernel can cut up a pass.
#pragma once
#include "gpu/split_k.h"
#include "implicit_gemm/wgmma_cooperative/kernel.h"
#include "implicit_gemm/wgmma_shared/matrix_pass.h"

namespace convprim::wgmma_cooperative {

struct Product : wgmma_shared::MatrixPass {
  Feed feed = Feed::kWindows;
  int image_boxes = 1;  // of planes
  bool discards;        // its partial results
  Refusal refusal;

  explicit Product(const Request& request);

  Form form() const { return is_gradient() ? Form::kGradient : feed == Feed::kPlanes ? Form::kPlanes : Form::kPixels; }
  // Whether the columns' operand has its steps along the lines of shared memory, and so comes in a single box.
  bool has_k_major_columns() const { return is_gradient() ? feed == Feed::kPlanes : pass == Pass::kForward; }
};

struct Cluster {
  int down, across, deep;  // its blocks along the rows, the columns and the sum

  int size() const { return down * across * deep; }
};

struct Tiling {
  int width, consumers;  // the first is an index into kWidths
  Cluster cluster;
  int results = 1;  // more than one are partial, and a second kernel adds them
  int row_step, row_tiles, row_clusters, column_clusters;
  int64_t blocks;
  bool resident;
  int slots, batches;  // the second, of a warp's results

  int columns() const { return kWidths[width]; }
  int splits() const { return results * cluster.deep; }
  int block_tiles() const { return ceil_div(row_tiles, row_clusters * cluster.down); }
  size_t partial_bytes(const Product& pass) const {
    return results > 1 ? partial_sums_bytes(pass.result(), results) : 0;
  }

  // Shared memory, in bytes.
  int row_bytes() const { return consumers * kBoxBytes; }
  int column_bytes(const Product& pass) const {
    return round_up(columns(), pass.has_k_major_columns() ? 1 : kBlock) * kRowBytes;
  }
  int ring_bytes(const Product& pass) const {
    return slots * row_bytes() + (resident ? pass.steps : slots) * column_bytes(pass);
  }
  int warp_bytes() const { return std::max(batches * kBatchBytes, (cluster.deep - 1) * sums_bytes(columns())); }
  int staging_bytes() const { return ceil_div(4 * consumers, cluster.deep) * warp_bytes(); }
  int shared_bytes(const Product& pass) const {
    return kHeadBytes +
           (block_tiles() == 1 ? std::max(ring_bytes(pass), staging_bytes()) : ring_bytes(pass) + staging_bytes());
  }
};

void run(const Product& pass, const Tiling& tiling, const Buffers& buffers, Context& context);

// In microseconds, with the kernel that adds partial results.
double estimate(const Product& pass, const Tiling& tiling, const Request& request);

}  // namespace convprim::wgmma_cooperative
