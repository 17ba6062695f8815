// The two ends of a stream: the warps that copy, and the warp that waits for them.
#pragma once
#include "gpu/sm80/mma.cuh"
#include "gpu/sm90/tma.cuh"
#include "implicit_gemm/wgmma_shared/stream.h"

namespace convprim::wgmma_shared {

struct StreamBox {
  const Stream* stream;
  int n, pixel, channel;

  DEVICE StreamBox(const Streams& streams, int ticket) {
    const int firsts = streams.firsts_before(ticket);
    const bool second = streams.firsts_before(ticket + 1) == firsts;
    stream = &streams.inputs[second];
    n = second ? ticket - firsts : firsts;
    channel = stream->channel_blocks.peel(n) * kBlock;
    pixel = stream->image_boxes.peel(n) * kBlock;
  }

  DEVICE void load(uint32_t buffer, uint32_t barrier) const {
    barrier_expect_bytes(barrier, kBoxBytes);
    tma_load_once(buffer, stream->map, barrier, {pixel, 0, channel / 8, 0, n});
  }

  DEVICE void prefetch() const { tma_prefetch(stream->map, {pixel, 0, channel / 8, 0, n}); }

  // The map puts channel 8 i + 2 m + j in row 16 m + 2 i + j, so one transposing load gives a lane 8 channels in order.
  DEVICE void store(uint32_t buffer) const {
    const int lane = int(threadIdx.x % 32), first = channel + lane % 4 * 8, channels = stream->channels;
    const int pixels = stream->pixels - pixel;
    uint16_t* to = stream->to + (int64_t(n) * stream->pixels + pixel + lane / 4) * channels + first;
    const uint32_t row = buffer + (lane / 8 * 16 + lane % 8) * kRowBytes + lane % 8 * 16;
#pragma unroll 1
    for (int column = 0; column < min(kBlock, pixels); column += 16) {
      uint32_t words[4][4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        load_matrices<true>(words[i], (row ^ (2 * column + i / 2 * 16)) + i % 2 * 8 * kRowBytes);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (column + i / 2 * 8 < pixels && first + i % 2 * 32 < channels)
          *reinterpret_cast<uint4*>(to + i % 2 * 32) = {words[i][0], words[i][1], words[i][2], words[i][3]};
        if (i % 2 == 1) to += 8 * channels;
      }
    }
  }
};

// A warp copies boxes through its own buffer until none is left. To announce them it must wait for their stores, which
// takes longer than a load. So it claims several at a time, and announces them while the next one loads.
DEVICE void copy_streams(const Streams& streams, uint32_t buffer, uint32_t barrier) {
  constexpr int kClaim = 2;    // with more, boxes leave L2 before they are read
  constexpr int kAhead = 256;  // tickets from a load to the prefetch beside it: about the latency of memory
  const bool leader = threadIdx.x % 32 == 0;
  auto claim = [&] { return leader ? atomicAdd(streams.ticket, kClaim) : 0; };
  int next = claim(), finished = -1;
#pragma unroll 1
  for (int phase = 0;; phase ^= 1) {
    __syncwarp();
    const int ticket = __shfl_sync(~0U, next, 0);
    const StreamBox box(streams, ticket);
    if (ticket < streams.boxes && elect_one()) box.load(buffer, barrier);
    if (ticket + kAhead < streams.boxes) {
      const StreamBox later(streams, ticket + kAhead);
      if (elect_one()) later.prefetch();
    }
    if (leader && finished >= 0 && (ticket % kClaim == 0 || ticket >= streams.boxes)) {
      const int* const counter = streams.ticket + kCounterHead + unsigned(finished) / kGroupTickets;
      asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(counter), "n"(kClaim) : "memory");
    }
    if (ticket >= streams.boxes) return;
    next = (ticket + 1) % kClaim == 0 ? claim() : ticket + 1;
    barrier_wait(barrier, phase);
    box.store(buffer);
    finished = ticket;
  }
}

// No box that the outputs up to `last` read has a later ticket.
DEVICE int last_ticket(const Stream& stream, const Pixel& last) {
  const int position = stream.axis == 0 ? last.at[0] : stream.axis == 1 ? last.at[1] : last.at[2];
  const int pixels = max(1, min(position * stream.stride + stream.end, stream.size)) * stream.inner;
  const int boxes = (last.n * stream.image_boxes.value + ceil_div(pixels, kBlock)) * stream.channel_blocks.value;
  return int(min(boxes, stream.boxes) * stream.box_tickets >> 32);
}

// A warp waits until the boxes up to a ticket are copied. `ready` counts the groups known to be there.
DEVICE void wait_for_streams(const Streams& streams, int ticket, int& ready) {
  const int group = int(unsigned(min(ticket, streams.boxes - 1)) / kGroupTickets);
  if (ready > group) return;
#pragma unroll 1
  do {
    const int own = ready + int(threadIdx.x % 32);
    int count;
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];"
                 : "=r"(count)
                 : "l"(streams.ticket + kCounterHead + own)
                 : "memory");
    ready += __clz(int(__brev(__ballot_sync(~0U, count < min(kGroupTickets, streams.boxes - own * kGroupTickets)))));
  } while (ready <= group);
  __syncwarp();
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

}  // namespace convprim::wgmma_shared
