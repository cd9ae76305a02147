// Turns one generated kernel into an emulated device binary. The AscendC is compiled untouched:
// it comes in on the compiler's standard input, and KERNEL_ENTRY names its __global__ function.
#include "/dev/stdin"

namespace {

// Reads arguments that were packed like the fields of a C struct.
class Unpacker {
 public:
  explicit Unpacker(const void* packed) : packed_(static_cast<const uint8_t*>(packed)) {}

  template <typename T>
  T Next() {
    T value;
    __builtin_memcpy(&value, packed_ + Skip<T>(), sizeof(T));
    return value;
  }

  // Steps over a field and returns its offset.
  template <typename T>
  size_t Skip() {
    const size_t offset = RoundUp(end_, alignof(T));
    end_ = offset + sizeof(T);
    return offset;
  }

  size_t PaddedSize() const { return RoundUp(end_, 8); }

 private:
  static size_t RoundUp(size_t n, size_t step) { return (n + step - 1) / step * step; }

  const uint8_t* packed_;
  size_t end_ = 0;
};

template <typename... Parameters>
bool Run(void (*kernel)(Parameters...), const void* packed, size_t bytes) {
  Unpacker layout(packed), arguments(packed);
  (layout.Skip<Parameters>(), ...);
  if (layout.PaddedSize() != bytes) return false;

  // Braces evaluate from left to right, which the arguments of a plain call need not.
  struct Call {
    Call(void (*function)(Parameters...), Parameters... values) { function(values...); }
  };
  Call{kernel, arguments.Next<Parameters>()...};
  return true;
}

}  // namespace

extern "C" bool emulator_run_block(emulator::CoreInterface& core, int32_t block,
                                   const void* arguments, size_t bytes) {
  emulator::core = &core;
  block_idx = block;
  return Run(KERNEL_ENTRY, arguments, bytes);
}
