// GPU memory for a call that has no workspace argument, or whose workspace the size query could not foresee.
#pragma once
#include "runtime/context.h"

namespace convprim {

struct ScratchBlock;

// The memory belongs to the launches that go to the handle's stream while this object lives. Nothing that can run at
// the same time has it, whether on another stream or in another call of any graph.
class StreamScratch {
 public:
  StreamScratch(Context& context, size_t bytes);
  ~StreamScratch();
  StreamScratch(const StreamScratch&) = delete;
  StreamScratch& operator=(const StreamScratch&) = delete;

  void* data() const;

 private:
  void* stream_;
  bool is_captured_ = false;
  ScratchBlock* block_ = nullptr;
};

}  // namespace convprim
