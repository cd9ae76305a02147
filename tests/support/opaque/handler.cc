// A float32 norm on the CPU that XLA cannot see into. It reads its operands as `Rows` describes, and takes
// the liberties of a real kernel: parameters come from slot 0, and slot 0 gets a gradient's whole sum.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace {

std::atomic<int64_t> launches, rows_seen;

struct Options {
  int64_t present;  // a bit for each field of the inputs, then of the outputs
  int64_t outer_rank, shared_rank, center;
  float eps, weight_offset, x_scale, out_scale;
};

struct Array {
  float* data = nullptr;
  std::vector<int64_t> shape;

  explicit operator bool() const { return data != nullptr; }
  float& operator[](int64_t index) const { return data[index]; }
  int64_t Product(size_t start, size_t stop) const {
    int64_t product = 1;
    for (size_t axis = start; axis < stop; ++axis) product *= shape[axis];
    return product;
  }
  void Fill(float value) const { std::fill_n(data, data ? Product(0, shape.size()) : 0, value); }
};

std::vector<Array> Fields(int count, int64_t present, ffi::RemainingArgs args, ffi::RemainingRets rets) {
  std::vector<Array> fields(count);
  size_t next = 0;
  for (int field = 0; field < count; ++field) {
    if (!(present >> field & 1)) continue;
    ffi::AnyBuffer buffer = next < args.size() ? *args.get<ffi::AnyBuffer>(next)
                                               : **rets.get<ffi::AnyBuffer>(next - args.size());
    auto shape = buffer.dimensions();
    fields[field] = {static_cast<float*>(buffer.untyped_data()), {shape.begin(), shape.end()}};
    ++next;
  }
  return fields;
}

class Extents {
 public:
  Extents(const Options& options, const Array& x)
      : shape_(x.shape), start_(options.outer_rank), stop_(start_ + options.shared_rank) {
    width = shape_.back();
    rows = x.Product(0, shape_.size() - 1);
    shared_ = x.Product(start_, stop_);
    inner_ = x.Product(stop_, shape_.size() - 1);
    launches += 1;
    rows_seen += rows;
  }

  // Whether the array was split as x was.
  bool Fits(const Array& array, bool is_parameter, int64_t last) const {
    if (!array) return true;
    if (array.shape.size() != shape_.size() || array.shape.back() != last) return false;
    for (size_t axis = 0; axis + 1 < shape_.size(); ++axis) {
      bool is_slot = is_parameter && start_ <= axis && axis < stop_;
      if (!is_slot && array.shape[axis] != shape_[axis]) return false;
    }
    return true;
  }

  float* SlotZero(const Array& parameter, int64_t row) const {
    if (!parameter) return nullptr;
    int64_t slots = parameter.Product(start_, stop_);
    return &parameter[(row / (shared_ * inner_) * slots * inner_ + row % inner_) * width];
  }

  int64_t width, rows;

 private:
  std::vector<int64_t> shape_;
  size_t start_, stop_;
  int64_t shared_, inner_;
};

float Gain(const Options& options, const float* weight, int64_t column) {
  return (weight ? weight[column] + options.weight_offset : 1) * options.out_scale;
}

ffi::Error Forward(ffi::RemainingArgs args, ffi::RemainingRets rets, Options options) {
  std::vector<Array> f = Fields(9, options.present, args, rets);
  const Array &x = f[0], &x2 = f[1], &residual = f[2], &weight = f[3], &bias = f[4];
  const Array &y = f[5], &stream = f[6], &means = f[7], &rstds = f[8];
  Extents extents(options, x);
  int64_t width = extents.width;
  for (int i = 0; i < 9; ++i) {
    if (!extents.Fits(f[i], i == 3 || i == 4, i >= 7 ? 1 : width)) {
      return ffi::Error::InvalidArgument("the operands break the Rows contract");
    }
  }

  std::vector<double> v(width);
  for (int64_t row = 0; row < extents.rows; ++row) {
    const float *w = extents.SlotZero(weight, row), *b = extents.SlotZero(bias, row);
    double mean = 0, variance = 0;
    for (int64_t j = 0, at = row * width; j < width; ++j, ++at) {
      v[j] = (x[at] + (x2 ? x2[at] : 0)) * options.x_scale + (residual ? residual[at] : 0);
      mean += options.center * v[j] / width;
    }
    for (double value : v) variance += (value - mean) * (value - mean) / width;
    double rstd = 1 / std::sqrt(variance + options.eps);
    for (int64_t j = 0, at = row * width; j < width; ++j, ++at) {
      y[at] = (v[j] - mean) * rstd * Gain(options, w, j) + (b ? b[j] : 0);
      if (stream) stream[at] = v[j];
    }
    if (means) means[row] = mean;
    if (rstds) rstds[row] = rstd;
  }
  return ffi::Error::Success();
}

ffi::Error Backward(ffi::RemainingArgs args, ffi::RemainingRets rets, Options options) {
  std::vector<Array> f = Fields(12, options.present, args, rets);
  const Array &stream = f[0], &dy = f[1], &rstds = f[2], &means = f[3], &dstream = f[4], &weight = f[5];
  const Array &dx = f[6], &dresidual = f[7], &dweight = f[8], &dbias = f[9];
  Extents extents(options, stream);
  int64_t width = extents.width;
  for (int i = 0; i < 10; ++i) {
    if (!extents.Fits(f[i], i == 5 || i >= 8, i == 2 || i == 3 ? 1 : width)) {
      return ffi::Error::InvalidArgument("the operands break the Rows contract");
    }
  }
  for (int i : {8, 9}) {
    f[i].Fill(0);
    f[i + 2].Fill(NAN);  // scratch, which nothing may read
  }

  std::vector<double> h(width), dh(width);
  for (int64_t row = 0; row < extents.rows; ++row) {
    const float* w = extents.SlotZero(weight, row);
    float *dw = extents.SlotZero(dweight, row), *db = extents.SlotZero(dbias, row);
    double along_h = 0, along_ones = 0;
    for (int64_t j = 0, at = row * width; j < width; ++j, ++at) {
      h[j] = (stream[at] - (means ? means[row] : 0)) * rstds[row];
      dh[j] = dy[at] * Gain(options, w, j);
      along_h += dh[j] * h[j] / width;
      along_ones += options.center * dh[j] / width;
      if (dw) dw[j] += dy[at] * h[j] * options.out_scale;
      if (db) db[j] += dy[at];
    }
    for (int64_t j = 0, at = row * width; j < width; ++j, ++at) {
      double dv = (dh[j] - h[j] * along_h - along_ones) * rstds[row] + (dstream ? dstream[at] : 0);
      if (dx) dx[at] = dv * options.x_scale;
      if (dresidual) dresidual[at] = dv;
    }
  }
  return ffi::Error::Success();
}

}  // namespace

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(
    Options, ffi::StructMember<int64_t>("present"), ffi::StructMember<int64_t>("outer_rank"),
    ffi::StructMember<int64_t>("shared_rank"), ffi::StructMember<int64_t>("center"),
    ffi::StructMember<float>("eps"), ffi::StructMember<float>("weight_offset"),
    ffi::StructMember<float>("x_scale"), ffi::StructMember<float>("out_scale"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(forward, Forward,
                              ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs<Options>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(backward, Backward,
                              ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs<Options>());

extern "C" int64_t take_launches() { return launches.exchange(0); }
extern "C" int64_t take_rows() { return rows_seen.exchange(0); }
