// One vector core running one block: its unified buffer (UB), and the checks on every access.
#pragma once

#include <array>
#include <cstring>
#include <vector>

#include "core_interface.h"
#include "fault.h"
#include "global_memory.h"
#include "ordering.h"

namespace emulator {

class Core final : public CoreInterface {
 public:
  static constexpr size_t kCapacity = 248 * 1024;

  Core(GlobalMemory& global, size_t ub_bytes)
      : global_(global), ub_(ub_bytes, kPoison), last_access_(ub_bytes), load_before_(ub_bytes) {}

  void CopyIn(const Transfer& transfer) override {
    ForEachRun(transfer, kCopyIn, [&](uint8_t* global, uint8_t* ub, size_t padding) {
      global_.Read(global, transfer.bytes);
      std::memcpy(ub, global, transfer.bytes);
      std::memset(ub + transfer.bytes, kPoison, padding);
    });
  }

  void CopyOut(const Transfer& transfer) override {
    ForEachRun(transfer, kCopyOut, [&](uint8_t* global, uint8_t* ub, size_t) {
      for (size_t at = ub - ub_.data(), end = at + transfer.bytes; at < end; ++at) {
        const auto& last = last_access_[at];
        const bool written = last[kCopyIn] || last[kVectorStore];
        if (!written) Fault("UB byte ", at, " is copied out unwritten");
      }
      global_.Write(global, transfer.bytes);
      std::memcpy(global, ub, transfer.bytes);
    });
  }

  Loaded VectorLoad(size_t ub, size_t bytes, size_t alignment) override {
    CheckAlignment(kVectorLoad, ub, alignment);
    const uint8_t* memory = Access(kVectorLoad, ub, bytes);
    return {memory, last_access_[ub][kVectorLoad]};
  }

  uint8_t* VectorStore(size_t ub, size_t bytes, size_t alignment, uint32_t load) override {
    CheckAlignment(kVectorStore, ub, alignment);
    return Access(kVectorStore, ub, bytes, load);
  }

  void Notify(pipe_t from, pipe_t to, int event) override { ordering_.Notify(from, to, event); }
  void Wait(pipe_t from, pipe_t to, int event) override { ordering_.Wait(from, to, event); }
  void Drain(pipe_t pipe) override { ordering_.Drain(pipe); }
  void VectorBarrier(MEM_TYPE type) override { ordering_.VectorBarrier(type); }

  uint64_t& Control() override { return control_; }

  void CheckNarrowing() const override {
    if (control_ & kGlobalSaturation) Fault("a conversion inherits the core's saturation mode");
  }

  void Finish() const { ordering_.CheckFlagsAreClear(); }

 private:
  // NaN in every float type, so that whatever depends on unwritten memory shows in the results.
  static constexpr uint8_t kPoison = 0xff;
  static constexpr size_t kBlockBytes = 32;
  static constexpr int64_t kMostRuns = (1 << 12) - 1, kLongestRun = (1 << 21) - 1;
  // Set when a kernel starts. A mode that other code chose then overrides each conversion's own.
  static constexpr uint64_t kGlobalSaturation = uint64_t{1} << 60;

  static bool Writes(Agent agent) { return agent == kCopyIn || agent == kVectorStore; }

  static void CheckAlignment(Agent agent, size_t address, size_t alignment) {
    if (address % alignment == 0) return;
    Fault(kAgentNames[agent], " at UB byte ", address, " is not aligned to ", alignment, " bytes");
  }

  // The DMA engines move whole 32-byte blocks on the UB side. Runs are either packed, and padded
  // once at the end, or a multiple of 32 bytes apart, and padded each.
  template <typename Move>
  void ForEachRun(const Transfer& transfer, Agent agent, Move move) {
    const auto [global, ub, count, bytes, global_stride, ub_stride] = transfer;
    if (count < 1 || count > kMostRuns || bytes < 1 || bytes > kLongestRun) {
      Fault(kAgentNames[agent], " of ", count, " runs of ", bytes, " bytes is out of range");
    }
    const bool packed = ub_stride == bytes;
    for (int64_t run = 0; run < count; ++run) {
      const size_t address = ub + run * ub_stride;
      if (run == 0 || !packed) CheckAlignment(agent, address, kBlockBytes);
      const bool padded = agent == kCopyIn && (run == count - 1 || !packed);
      const size_t padding = padded ? -(address + bytes) % kBlockBytes : 0;
      move(global + run * global_stride, Access(agent, address, bytes + padding), padding);
    }
  }

  // A store cannot overtake `own_load`, from which its value comes, but it can any other.
  uint8_t* Access(Agent agent, size_t address, size_t bytes, uint32_t own_load = 0) {
    if (address > ub_.size() || bytes > ub_.size() - address) {
      Fault(kAgentNames[agent], " at UB byte ", address, " is out of bounds (", ub_.size(), ")");
    }
    const uint32_t access = ordering_.Issue(agent);
    for (const Agent other : {kCopyIn, kCopyOut, kVectorLoad, kVectorStore}) {
      if (!Writes(other) && !Writes(agent)) continue;
      for (size_t at = address; at < address + bytes; ++at) {
        uint32_t earlier = last_access_[at][other];
        if (other == kVectorLoad && earlier == own_load) earlier = load_before_[at];
        if (ordering_.Finished(other, earlier, agent)) continue;
        Fault("race at UB byte ", at, ": ", kAgentNames[agent], " does not wait for ",
              kAgentNames[other]);
      }
    }
    for (size_t at = address; at < address + bytes; ++at) {
      if (agent == kVectorLoad) load_before_[at] = last_access_[at][agent];
      last_access_[at][agent] = access;
    }
    return ub_.data() + address;
  }

  GlobalMemory& global_;
  Ordering ordering_;
  uint64_t control_ = kGlobalSaturation;
  std::vector<uint8_t> ub_;
  std::vector<std::array<uint32_t, kAgents>> last_access_;  // for each byte, by each agent
  std::vector<uint32_t> load_before_;                       // for each byte, its last load but one
};

}  // namespace emulator
