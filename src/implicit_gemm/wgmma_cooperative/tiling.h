// One way in which the cooperative kernel can cut up a pass.
#pragma once
#include "gpu/residency.h"
#include "gpu/split_k.h"
#include "implicit_gemm/wgmma_cooperative/kernel.h"
#include "implicit_gemm/wgmma_shared/matrix_pass.h"

namespace convprim::wgmma_cooperative {

// Of a ragged layer, its rows, columns and steps have room for the shifts, and its rows are those of one residue.
struct Product : wgmma_shared::MatrixPass {
  Feed feed = Feed::kWindows;
  int image_boxes = 1;        // of planes
  int residues = 1;           // of the pixels
  std::vector<Phase> phases;  // the longest first, whose steps are the pass's
  Tensor w;                   // as the kernel reads it in a data pass
  bool discards;              // its partial results
  Refusal refusal = nullptr;

  explicit Product(const Request& request);

  Form form() const {
    if (is_gradient()) return Form::kGradient;
    return feed == Feed::kPlanes                 ? Form::kPlanes
           : residues > 1 || convolution.strided ? Form::kScattered
                                                 : Form::kPixels;
  }
  // Otherwise its rows come in boxes of 64.
  bool has_pixel_rows() const { return !is_gradient() && feed != Feed::kPlanes; }
  // Whether the columns' operand has its steps along the lines of shared memory, and so comes in a single box.
  bool has_k_major_columns() const { return is_gradient() ? feed == Feed::kPlanes : pass == Pass::kForward; }
  bool shifts_filter() const { return residues > 1 && !is_gradient(); }
  bool stores_by_tma() const {
    return !convolution.strided && (residues == 1 || (!is_gradient() && result().dims[kC] % kOctet == 0));
  }
  // The blocks that differ in nothing but their tap or residue.
  int64_t matrices() const { return result_taps() * residues; }

 private:
  void take_planes(const Request& request);
  void take_residues(const Request& request);
  void list_phases();
};

struct Cluster {
  int down, across, deep;  // its blocks along the rows, the columns and the sum

  int size() const { return down * across * deep; }
};

struct Tiling {
  int width, consumers;  // the first is an index into kWidths
  Cluster cluster;
  int lanes;        // the card must have room for so many phases at once
  int results = 1;  // of each residue. More than one in all are partial, and a second kernel adds them.
  int row_step, row_tiles, row_clusters, column_clusters;
  int64_t blocks;  // of each phase and round
  int rounds = 1;  // each has its own blocks for a run of the tiles
  bool resident;
  int slots, batches;  // the second, of a warp's results

  int columns() const { return kWidths[width]; }
  int splits() const { return results * cluster.deep; }
  // In all the rounds together.
  int block_tiles() const { return ceil_div(row_tiles, row_clusters * cluster.down); }
  int round_tiles() const { return ceil_div(block_tiles(), rounds) * row_clusters * cluster.down; }
  // The last round may have tiles for only some of its blocks.
  int64_t all_blocks(const Product& pass) const {
    const int last_clusters = std::min(row_tiles % round_tiles() / cluster.down, row_clusters);
    return (row_tiles / round_tiles() * row_clusters + last_clusters) * (blocks / row_clusters) *
           pass.convolution.phases;
  }
  int partials(const Product& pass) const { return pass.is_gradient() ? results * pass.residues : 1; }
  size_t partial_bytes(const Product& pass) const {
    return partials(pass) > 1 ? partial_sums_bytes(pass.result(), partials(pass)) : 0;
  }
  int block_steps(const Product& pass) const { return block_tiles() * ceil_div(pass.steps, splits()); }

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

// The most shared memory of a block beside which one of the next kernel can set itself up.
inline int half_shared_bytes(const DeviceFacts& device) { return shared_share(device, 2); }

void run(const Product& pass, const Tiling& tiling, const Buffers& buffers, Context& context);

// In microseconds, with the kernel that adds partial results.
double estimate(const Product& pass, const Tiling& tiling, const Request& request);
// Of the kernel that shifts the filter.
double shifting_microseconds(const Product& pass, const DeviceFacts& device);

}  // namespace convprim::wgmma_cooperative
