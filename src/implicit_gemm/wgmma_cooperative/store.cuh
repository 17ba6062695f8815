// The epilogue of a tile, piece by piece, into one of the stagings of staging.cuh.
#pragma once
#include "gpu/sm80/epilogue.cuh"
#include "gpu/sm80/mma.cuh"
#include "implicit_gemm/wgmma_cooperative/staging.cuh"

namespace convprim::wgmma_cooperative {

// The scale and the bias of an even sum of a piece, and those of the next. `terms` are from the thread's first column.
DEVICE float4 terms_of_pair(const float2* terms, int i) { return *reinterpret_cast<const float4*>(terms + i / 4 * 8); }

// A fragment for apply_epilogue.
template <bool kIsGradient>
struct Piece {
  float (&sums)[kPieceSums];
  const Parameters& parameters;
  const float2* terms;
  OwnRows rows;
  int column;

  template <class Visit>
  DEVICE void visit_terms(const Epilogue<float>& /*epilogue*/, Visit visit) {
#pragma unroll
    for (int i = 0; i < kPieceSums; i += 2) {
      const float4 pair = terms_of_pair(terms, i);
      visit(sums[i], pair.x, pair.y);
      visit(sums[i + 1], pair.z, pair.w);
    }
  }

  template <class T, class Widen, class Visit>
  DEVICE void visit_elements(const T* residual, Widen widen, Visit visit) {
    residual += int64_t(column) * parameters.column_stride;
#pragma unroll
    for (int i = 0; i < kPieceSums; ++i) {
      const int row = rows.offsets[i / 2 % 2], along = i / 4 * 8 + i % 2;
      const bool exists = row >= 0 && unsigned(column + along) < unsigned(parameters.columns);
      visit(sums[i], widen(exists ? residual[row + along * parameters.column_stride] : 0));
    }
  }
  template <class Visit>
  DEVICE void visit_residuals(const Epilogue<float>& epilogue, Visit visit) {
    if (kIsGradient && parameters.writes_floats)
      return visit_elements(
          static_cast<const float*>(epilogue.residual), [](float value) { return value; }, visit);
    auto widen = [&](uint16_t bits) {
      return parameters.type == DataType::kHalf ? float(bit_cast<Half>(bits)) : float(bit_cast<Bfloat16>(bits));
    };
    visit_elements(static_cast<const uint16_t*>(epilogue.residual), widen, visit);
  }

  DEVICE bool takes_over(const Activation<float>& activation) {
    return kIsGradient || activate_if_smooth<Half>(activation, sums);
  }
};

// Registers have no run-time index, so branches on the bits of `piece` lead to the moves for each. Those are volatile,
// which keeps the compiler from making selects of them.
template <int kFirst = 0, int kBit = 4, int kCount>
DEVICE void copy_piece(float (&sums)[kPieceSums], const float (&d)[kCount], int piece) {
  if constexpr (kBit == 0) {
#pragma unroll
    for (int i = 0; i < kPieceSums; ++i)
      asm volatile("mov.f32 %0, %1;" : "=f"(sums[i]) : "f"(d[kFirst * kPieceSums + i]));
  } else {
    if constexpr (kFirst + kBit < kCount / kPieceSums) {
      if ((piece & kBit) != 0) return copy_piece<kFirst + kBit, kBit / 2>(sums, d, piece);
    }
    copy_piece<kFirst, kBit / 2>(sums, d, piece);
  }
}

template <int kWidth, Form kForm>
class Store {
 public:
  using Sums = float[kWidth / 2];

  DEVICE Store(const Parameters& parameters, const Place<kForm>& place, const Head& head, int warp, uint32_t memory)
      : parameters_(parameters),
        staging_(parameters, place, warp, memory),
        terms_(head.terms + lane() % 4 * 2),
        first_column_(place.first_column),
        columns_(min(parameters.columns - place.first_column, kWidth)) {}

  DEVICE void store(const Sums& d, int first_row) {
    if (!staging_.begin_tile(first_row)) return;
    if (parameters_.finish == Finish::kAny) return store_in_a_loop(d);
    if constexpr (kIsGradient) {
      if (parameters_.writes_floats) return store_floats(d);
    }
    parameters_.type == DataType::kHalf ? store_unrolled<Half>(d) : store_unrolled<Bfloat16>(d);
  }

 private:
  static constexpr bool kIsGradient = kForm == Form::kGradient;
  static constexpr int kPieces = kWidth / kPieceColumns, kFloatPieces = kBatchPieces / 2;

  // finish(two sums, their terms) gives a word of the output.
  template <class FinishPair>
  DEVICE void store_words(const Sums& d, FinishPair finish) {
#pragma unroll
    for (int first = 0; first < kPieces; first += kBatchPieces) {
      if (first > 0 && first * kPieceColumns >= columns_) return;
      staging_.begin_batch();
#pragma unroll
      for (int piece = first; piece < min(kPieces, first + kBatchPieces); ++piece) {
        Words words;
#pragma unroll
        for (int i = 0; i < kPieceSums; i += 2)
          words.lanes[i / 2] = finish(d + piece * kPieceSums + i, terms_of_pair(terms_ + piece * kPieceColumns, i));
        staging_.put(piece - first, words);
      }
      end_batch(first, kBatchPieces, false);
    }
  }

  template <class T>
  DEVICE void store_unrolled(const Sums& d) {
    if (kIsGradient || parameters_.finish == Finish::kNothing)
      return store_words(d, [](const float* sums, float4 /*terms*/) { return pack_pair<T>(sums[0], sums[1]); });
    const Activation<float>& activation = parameters_.epilogue.activation;
    const uint32_t floor = activation.mode == ActivationMode::kIdentity ? kLowestPair<T> : 0;
    const T ceiling(activation.mode == ActivationMode::kClippedRelu ? activation.parameter : INFINITY);
    store_words(d, [&](const float* sums, float4 terms) {
      const uint32_t word = pack_pair<T>(terms.x * sums[0] + terms.y, terms.z * sums[1] + terms.w);
      return bit_cast<uint32_t>(bit_cast<gpu::Pack<T, 2>>(larger_pair<T>(word, floor)).capped(ceiling));
    });
  }

  DEVICE void store_floats(const Sums& d) {
#pragma unroll
    for (int first = 0; first < kPieces; first += kFloatPieces) {
      if (first > 0 && first * kPieceColumns >= columns_) return;
      staging_.begin_batch();
#pragma unroll
      for (int piece = first; piece < min(kPieces, first + kFloatPieces); ++piece)
        staging_.put(piece - first, d + piece * kPieceSums);
      end_batch(first, kFloatPieces, true);
    }
  }

  DEVICE void store_in_a_loop(const Sums& d) {
    const bool of_floats = kIsGradient && parameters_.writes_floats;
    const int batch_pieces = of_floats ? kFloatPieces : kBatchPieces;
    const OwnRows rows = staging_.own_rows();
#pragma unroll 1
    for (int first = 0; first * kPieceColumns < columns_; first += batch_pieces) {
      staging_.begin_batch();
#pragma unroll 1
      for (int piece = first; piece < first + batch_pieces && piece * kPieceColumns < columns_; ++piece) {
        const int column = piece * kPieceColumns;
        float sums[kPieceSums];
        copy_piece(sums, d, piece);
        apply_epilogue(parameters_.epilogue, Piece<kIsGradient>{sums, parameters_, terms_ + column, rows,
                                                                first_column_ + column + lane() % 4 * 2});
        if (!of_floats) {
          staging_.put(piece - first, parameters_.type == DataType::kHalf
                                          ? bit_cast<Words>(gpu::Pack<Half, kPieceSums>::rounded(sums))
                                          : bit_cast<Words>(gpu::Pack<Bfloat16, kPieceSums>::rounded(sums)));
        } else if constexpr (kIsGradient) {
          staging_.put(piece - first, sums);
        }
      }
      end_batch(first, batch_pieces, of_floats);
    }
  }

  DEVICE void end_batch(int first_piece, int pieces, bool of_floats) {
    const int column = first_piece * kPieceColumns;
    staging_.end_batch(first_column_ + column, min(columns_ - column, pieces * kPieceColumns), of_floats);
  }

  const Parameters& parameters_;
  std::conditional_t<kForm == Form::kPlanes, PlaneStaging, RowStaging<kWidth, kForm>> staging_;
  const float2* terms_;
  int first_column_, columns_;
};

}  // namespace convprim::wgmma_cooperative
