// The XLA FFI handler that launches any of jaxnorm's Ascend kernels. The custom call carries the
// device binary and says how to fill its arguments, so nothing here knows about norms.
#include <atomic>
#include <cstring>
#include <limits>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "acl.h"
#include "xla/ffi/api/ffi.h"

namespace jaxnorm {
namespace {

namespace ffi = xla::ffi;

// Set by jaxnorm_ascend_open and never freed: XLA's threads may still launch while Python exits.
std::atomic<const acl::Library*> opened_acl;

const acl::Library& Acl() {
  if (const acl::Library* library = opened_acl) return *library;
  throw std::runtime_error("ACL has not been opened");
}

struct LoadedKernel {
  std::string image;  // ACL may refer to it for as long as the binary is loaded
  acl::Binary binary = nullptr;
  acl::Function function = nullptr;
  int64_t vector_cores = 0;
};

// Loads a binary on its first use on the current device. A step that fails is tried again.
const LoadedKernel& Load(std::string_view digest, std::string_view image, std::string_view entry) {
  using Key = std::tuple<int32_t, std::string, std::string>;
  static std::mutex mutex;
  static auto& kernels = *new std::map<Key, LoadedKernel, std::less<>>;

  const int32_t device = Acl().CurrentDevice();
  const std::lock_guard lock(mutex);
  auto found = kernels.find(std::tuple(device, digest, entry));
  if (found == kernels.end()) {
    found = kernels.emplace(Key(device, digest, entry), LoadedKernel{std::string(image)}).first;
  }
  LoadedKernel& kernel = found->second;
  if (!kernel.vector_cores) kernel.vector_cores = Acl().VectorCores(device);
  if (!kernel.binary) kernel.binary = Acl().LoadBinary(kernel.image);
  if (!kernel.function) kernel.function = Acl().GetFunction(kernel.binary, std::string(entry));
  return kernel;
}

// Where one value of a launch comes from. `Argument` in backends/ascend/runtime.py writes these.
// Extents are read here, not fixed when lowering, because XLA may shard the buffers afterwards.
struct Argument {
  enum Kind : int32_t { kPointer, kExtent, kVectorCores } kind;
  int32_t buffer;  // counts the operands, then the results
  int32_t first_axis, stop_axis;  // an extent is the product of these axes
};

std::vector<Argument> Decode(std::string_view encoded) {
  if (encoded.size() % sizeof(Argument)) throw std::runtime_error("malformed argument list");
  std::vector<Argument> arguments(encoded.size() / sizeof(Argument));
  std::memcpy(arguments.data(), encoded.data(), encoded.size());
  return arguments;
}

class Call {
 public:
  Call(ffi::RemainingArgs operands, ffi::RemainingRets results, int64_t vector_cores)
      : vector_cores_(vector_cores) {
    for (size_t i = 0; i < operands.size(); ++i) {
      buffers_.push_back(operands.get<ffi::AnyBuffer>(i).value());
    }
    for (size_t i = 0; i < results.size(); ++i) {
      buffers_.push_back(*results.get<ffi::AnyBuffer>(i).value());
    }
  }

  int32_t Integer(const Argument& argument) const {
    if (argument.kind == Argument::kVectorCores) return static_cast<int32_t>(vector_cores_);
    const auto axes = Buffer(argument).dimensions();
    if (argument.kind != Argument::kExtent || argument.first_axis < 0 ||
        static_cast<size_t>(argument.stop_axis) > axes.size()) {
      throw std::runtime_error("an argument names no extent of its buffer");
    }
    int64_t extent = 1;
    for (int32_t i = argument.first_axis; i < argument.stop_axis; ++i) extent *= axes[i];
    if (extent > std::numeric_limits<int32_t>::max()) {
      throw std::runtime_error("an extent of " + std::to_string(extent) + " exceeds 32 bits");
    }
    return static_cast<int32_t>(extent);
  }

  // ACL takes the arguments laid out like the fields of a C struct, padded to 8 bytes.
  std::vector<uint64_t> Pack(const std::vector<Argument>& arguments) const {
    std::vector<uint64_t> words;
    size_t end = 0;
    const auto append = [&](auto value) {
      const size_t offset = (end + sizeof value - 1) / sizeof value * sizeof value;
      end = offset + sizeof value;
      words.resize((end + 7) / 8);
      std::memcpy(reinterpret_cast<char*>(words.data()) + offset, &value, sizeof value);
    };
    for (const Argument& argument : arguments) {
      if (argument.kind == Argument::kPointer) {
        append(Buffer(argument).untyped_data());
      } else {
        append(Integer(argument));
      }
    }
    return words;
  }

 private:
  const ffi::AnyBuffer& Buffer(const Argument& argument) const {
    if (static_cast<size_t>(argument.buffer) < buffers_.size()) return buffers_[argument.buffer];
    throw std::runtime_error("the call has no buffer " + std::to_string(argument.buffer));
  }

  std::vector<ffi::AnyBuffer> buffers_;
  int64_t vector_cores_;
};

ffi::Error Launch(acl::Stream stream, std::string_view binary, std::string_view digest,
                  std::string_view entry, std::string_view arguments, std::string_view blocks,
                  int32_t ub_bytes, ffi::RemainingArgs operands, ffi::RemainingRets results) try {
  const LoadedKernel& kernel = Load(digest, binary, entry);
  const Call call(operands, results, kernel.vector_cores);
  std::vector<uint64_t> packed = call.Pack(Decode(arguments));
  Acl().Launch(kernel.function, call.Integer(Decode(blocks).at(0)), ub_bytes, stream, packed.data(),
               packed.size() * sizeof(uint64_t));
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return ffi::Error::Internal("jaxnorm could not run " + std::string(entry) + ": " + error.what());
}

// For the functions that Python calls: null on success, else the message.
template <typename Body>
const char* MessageOf(Body body) try {
  body();
  return nullptr;
} catch (const std::exception& error) {
  thread_local std::string message;
  return (message = error.what()).c_str();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxnorm_ascend_launch, Launch,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<acl::Stream>>()
                                  .Attr<std::string_view>("binary")
                                  .Attr<std::string_view>("digest")
                                  .Attr<std::string_view>("entry")
                                  .Attr<std::string_view>("arguments")
                                  .Attr<std::string_view>("blocks")
                                  .Attr<int32_t>("ub_bytes")
                                  .RemainingArgs()
                                  .RemainingRets());

extern "C" const char* jaxnorm_ascend_open(const char* acl_path) {
  return MessageOf([&] { opened_acl = new acl::Library(acl_path); });
}

extern "C" const char* jaxnorm_ascend_chip_name(const char** name) {
  return MessageOf([&] { *name = Acl().ChipName(); });
}

extern "C" const char* jaxnorm_ascend_vector_cores(int64_t* cores) {
  return MessageOf([&] { *cores = Acl().VectorCores(0); });
}

}  // namespace jaxnorm
