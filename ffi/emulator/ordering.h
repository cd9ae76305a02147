// Which of a core's memory accesses are ordered, tracked with vector clocks.
//
// The emulator runs a kernel in program order, but the device does not: its two DMA engines and
// the vector unit's load and store queues each run ahead until a flag or a barrier stops them.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <tuple>

#include "core_interface.h"
#include "fault.h"

namespace emulator {

enum Agent { kCopyIn, kCopyOut, kVectorLoad, kVectorStore, kAgents };

constexpr const char* kAgentNames[] = {"a copy in", "a copy out", "a vector load",
                                       "a vector store"};
constexpr const char* kPipeNames[] = {"PIPE_V", "PIPE_MTE2", "PIPE_MTE3"};

class Ordering {
 public:
  // Numbers the agent's next access. Zero is never used and stands for "no access".
  uint32_t Issue(Agent agent) { return ++issued_[agent]; }

  // Whether that access of `earlier` has surely finished when `later` starts its next one.
  bool Finished(Agent earlier, uint32_t access, Agent later) const {
    return access <= finished_[later][earlier];
  }

  void Notify(pipe_t from, pipe_t to, int event) {
    if (event < 0 || event >= kEvents) Fault("sync flag ", event, " does not exist");
    LeaveVectorRegion();
    if (!flags_.emplace(Flag{from, to, event}, Completion(from)).second) {
      Fault("sync flag ", Name({from, to, event}), " is set twice without a wait");
    }
  }

  void Wait(pipe_t from, pipe_t to, int event) {
    const auto flag = flags_.find({from, to, event});
    if (flag == flags_.end()) Fault("wait on sync flag ", Name({from, to, event}), " never ends");
    LeaveVectorRegion();
    Learn(to, flag->second);
    flags_.erase(flag);
  }

  void Drain(pipe_t pipe) { Learn(pipe, Completion(pipe)); }

  void VectorBarrier(MEM_TYPE type) {
    if (type == VV_ALL) return Drain(PIPE_V);
    const Agent earlier = type == VLD_VST ? kVectorLoad : kVectorStore;
    const Agent later = type == VST_VLD ? kVectorLoad : kVectorStore;
    finished_[later][earlier] = issued_[earlier];
  }

  // A flag left set would release a wait in the next kernel on this core.
  void CheckFlagsAreClear() const {
    if (!flags_.empty()) Fault("sync flag ", Name(flags_.begin()->first), " is left set");
  }

 private:
  static constexpr int kEvents = 8;
  static constexpr pipe_t kPipeOf[kAgents] = {PIPE_MTE2, PIPE_MTE3, PIPE_V, PIPE_V};
  using Clock = std::array<uint32_t, kAgents>;
  using Flag = std::tuple<pipe_t, pipe_t, int>;

  // Vector regions run one after another. Flags are only ever touched between them.
  void LeaveVectorRegion() { Drain(PIPE_V); }

  // All that has finished once the pipe has worked off what it was given so far.
  Clock Completion(pipe_t pipe) const {
    Clock clock{};
    for (int agent = 0; agent < kAgents; ++agent) {
      if (kPipeOf[agent] != pipe) continue;
      Join(clock, finished_[agent]);
      clock[agent] = issued_[agent];
    }
    return clock;
  }

  void Learn(pipe_t pipe, const Clock& clock) {
    for (int agent = 0; agent < kAgents; ++agent) {
      if (kPipeOf[agent] == pipe) Join(finished_[agent], clock);
    }
  }

  static void Join(Clock& into, const Clock& other) {
    for (int i = 0; i < kAgents; ++i) into[i] = std::max(into[i], other[i]);
  }

  static std::string Name(const Flag& flag) {
    const auto [from, to, event] = flag;
    return std::string(kPipeNames[from]) + "->" + kPipeNames[to] + "#" + std::to_string(event);
  }

  Clock issued_{};
  std::array<Clock, kAgents> finished_{};  // finished_[a][b]: the last access of b that a waits for
  std::map<Flag, Clock> flags_;
};

}  // namespace emulator
