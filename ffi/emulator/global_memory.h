// The buffers of one custom call. A kernel may touch nothing else, may not write an operand, and
// must write each byte of each result exactly once, so blocks cannot race through global memory.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "fault.h"

namespace emulator {

class GlobalMemory {
 public:
  struct Buffer {
    const uint8_t* data;
    size_t size;
    bool is_result;
    std::vector<bool> written;
    int64_t bytes_moved = 0;
  };

  void Add(const void* data, size_t size, bool is_result) {
    buffers_.push_back({static_cast<const uint8_t*>(data), size, is_result,
                        std::vector<bool>(is_result ? size : 0)});
  }

  void Read(const uint8_t* data, size_t bytes) {
    Buffer& buffer = Find(data, bytes);
    if (buffer.is_result) Fault("read of a result in global memory");
    buffer.bytes_moved += bytes;
  }

  void Write(const uint8_t* data, size_t bytes) {
    Buffer& buffer = Find(data, bytes);
    if (!buffer.is_result) Fault("write to an operand in global memory");
    const auto first = buffer.written.begin() + (data - buffer.data), last = first + bytes;
    if (std::find(first, last, true) != last) Fault("global memory is written twice");
    std::fill(first, last, true);
    buffer.bytes_moved += bytes;
  }

  void CheckResultsAreWritten() const {
    for (const Buffer& buffer : buffers_) {
      const int64_t missing = buffer.size - buffer.bytes_moved;
      if (buffer.is_result && missing) Fault(missing, " bytes of a result are never written");
    }
  }

  const std::vector<Buffer>& buffers() const { return buffers_; }

 private:
  Buffer& Find(const uint8_t* data, size_t bytes) {
    for (Buffer& buffer : buffers_) {
      if (data >= buffer.data && data + bytes <= buffer.data + buffer.size) return buffer;
    }
    Fault("global memory access of ", bytes, " bytes is out of bounds");
  }

  std::vector<Buffer> buffers_;
};

}  // namespace emulator
