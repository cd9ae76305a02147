// Plays the NPU platform for the real handler. XLA's CPU runtime calls `emulator_execute`, which
// adds what a CPU lacks (a current device, a stream, known buffer bounds) and passes the call on.
#include <mutex>
#include <vector>

#include "call.h"
#include "xla/ffi/api/ffi.h"

namespace emulator {

thread_local Call* current_call = nullptr;

namespace {

XLA_FFI_Handler* handler = nullptr;

std::mutex record_mutex;
int64_t launches = 0;
std::vector<int64_t> last_traffic;

void AddBuffers(GlobalMemory& memory, void** buffers, int64_t count, bool are_results) {
  for (int64_t i = 0; i < count; ++i) {
    const xla::ffi::AnyBuffer buffer(static_cast<const XLA_FFI_Buffer*>(buffers[i]));
    memory.Add(buffer.untyped_data(), buffer.size_bytes(), are_results);
  }
}

XLA_FFI_Error* GetStream(XLA_FFI_Stream_Get_Args* request) {
  request->stream = current_call;
  return nullptr;
}

void Record(const GlobalMemory& memory) {
  const std::lock_guard lock(record_mutex);
  ++launches;
  last_traffic.clear();
  for (const auto& buffer : memory.buffers()) last_traffic.push_back(buffer.bytes_moved);
}

}  // namespace

extern "C" {

void emulator_set_handler(XLA_FFI_Handler* real_handler) { handler = real_handler; }

XLA_FFI_Error* emulator_execute(XLA_FFI_CallFrame* frame) {
  // While registering, XLA calls with an extension and no buffers, to ask for the API version.
  if (frame->extension_start) return handler(frame);

  XLA_FFI_DeviceOrdinal_Get_Args device{XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE, nullptr,
                                        frame->ctx, 0};
  if (XLA_FFI_Error* error = frame->api->XLA_FFI_DeviceOrdinal_Get(&device)) return error;

  Call call{device.device_ordinal, {}};
  AddBuffers(call.memory, frame->args.args, frame->args.size, false);
  AddBuffers(call.memory, frame->rets.rets, frame->rets.size, true);

  XLA_FFI_Api api = *frame->api;
  api.XLA_FFI_Stream_Get = GetStream;
  XLA_FFI_CallFrame npu_frame = *frame;
  npu_frame.api = &api;

  current_call = &call;
  XLA_FFI_Error* error = handler(&npu_frame);
  current_call = nullptr;
  if (!error) Record(call.memory);
  return error;
}

int64_t emulator_launches() {
  const std::lock_guard lock(record_mutex);
  return launches;
}

// The bytes that the last launch moved for its n-th buffer, operands first; -1 past the end.
int64_t emulator_bytes_moved(size_t n) {
  const std::lock_guard lock(record_mutex);
  return n < last_traffic.size() ? last_traffic[n] : -1;
}

}  // extern "C"
}  // namespace emulator
