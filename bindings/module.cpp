// cfe_kernels._native: each function takes a stream and a dict with the fields of one job in jobs.h.
//
// A tensor comes as (address, Type, strides), or as None. So this needs no torch header, and one build serves
// every version of torch.
#include <nanobind/nanobind.h>

#include "jobs.h"

namespace nb = nanobind;
using namespace cfe;

namespace {

template <class T>
void read(T& field, nb::handle value) {
  field = nb::cast<T>(value);
}

void read(Array& field, nb::handle tensor) {
  if (tensor.is_none()) return;
  const nb::object strides = tensor[2];
  field.data = reinterpret_cast<void*>(nb::cast<uintptr_t>(tensor[0]));
  field.type = nb::cast<Type>(tensor[1]);
  field.stride = nb::len(strides) > 1 ? nb::cast<int64_t>(strides[0]) : 0;
}

constexpr Type type_of(const float*) { return Type::float32; }
constexpr Type type_of(const int64_t*) { return Type::int64; }
constexpr Type type_of(const int32_t*) { return Type::int32; }
constexpr Type type_of(const uint8_t*) { return Type::uint8; }

template <class T>
void read(T*& field, nb::handle tensor) {
  Array array{};
  read(array, tensor);
  if (array.data && array.type != type_of(field))
    throw nb::type_error("a kernel got a tensor of the wrong type");
  field = static_cast<T*>(array.data);
}

void read(Heads& field, nb::handle tensor) {
  read(field.data, tensor);
  read(field.row_stride, tensor[2][0]);
  read(field.head_stride, tensor[2][1]);
}

void read(Dropout& field, nb::handle values) {
  read(field.seed, values[0]);
  read(field.threshold, values[1]);
  read(field.scale, values[2]);
}

#define READ(name) read(job.name, fields[#name])

void read_job(TargetLogits& job, nb::dict fields) {
  READ(hidden), READ(weight), READ(bias), READ(target), READ(out), READ(rows), READ(vocabulary), READ(width);
}

void read_job(SoftmaxRows& job, nb::dict fields) {
  READ(logits), READ(bias), READ(out), READ(target), READ(target_logit), READ(scale), READ(loss);
  READ(rows), READ(vocabulary), READ(smoothing);
}

void read_job(NormForward& job, nb::dict fields) {
  READ(x), READ(residual), READ(x_bias), READ(constant), READ(weight), READ(bias);
  READ(out), READ(operand), READ(total), READ(mean), READ(rstd), READ(keep), READ(dropout);
  READ(rows), READ(x_rows), READ(operand_rows), READ(width), READ(eps);
}

void read_job(NormBackward& job, nb::dict fields) {
  READ(d_out), READ(d_operand), READ(d_total), READ(total), READ(weight), READ(d_x), READ(d_residual);
  READ(mean), READ(rstd), READ(keep), READ(partial_sums);
  READ(blocks), READ(rows), READ(x_rows), READ(operand_rows), READ(width), READ(keep_scale);
}

void read_job(Activate& job, nb::dict fields) {
  READ(x), READ(d_out), READ(out), READ(partial_sums), READ(dropout), READ(kind);
  READ(blocks), READ(rows), READ(width);
}

void read_job(AttentionLayout& job, nb::dict fields) {
  READ(offsets_q), READ(offsets_k), READ(edges), READ(fill);
  READ(longest_q), READ(longest_k), READ(count), READ(rows_q), READ(rows_k);
}

void read_job(Attention& job, nb::dict fields) {
  READ(q), READ(k), READ(v), READ(out), READ(stats), READ(edges), READ(fill), READ(dropout);
  READ(segments), READ(rows), READ(heads), READ(key_heads), READ(head_dim), READ(longest_q);
  READ(scale), READ(causal), READ(mend);
}

void read_job(AttentionBackward& job, nb::dict fields) {
  read_job(static_cast<Attention&>(job), fields);
  READ(d_out), READ(d_q), READ(d_k), READ(d_v);
}

template <class Job>
void launch_from_python(uintptr_t stream, nb::dict fields) {
  Job job{};
  read_job(job, fields);
  launch(job, reinterpret_cast<cudaStream_t>(stream));
}

}  // namespace

NB_MODULE(_native, module) {
  nb::enum_<Type>(module, "Type")
      .value("float32", Type::float32)
      .value("bfloat16", Type::bfloat16)
      .value("float16", Type::float16)
      .value("int64", Type::int64)
      .value("int32", Type::int32)
      .value("uint8", Type::uint8);
  nb::enum_<Activation>(module, "Activation")
      .value("identity", Activation::identity)
      .value("relu", Activation::relu)
      .value("gelu", Activation::gelu)
      .value("silu", Activation::silu);

  module.def("target_logits", launch_from_python<TargetLogits>);
  module.def("softmax_rows", launch_from_python<SoftmaxRows>);
  module.def("norm_forward", launch_from_python<NormForward>);
  module.def("norm_backward", launch_from_python<NormBackward>);
  module.def("activate", launch_from_python<Activate>);
  module.def("attention_layout", launch_from_python<AttentionLayout>);
  module.def("attend", launch_from_python<Attention>);
  module.def("attend_backward", launch_from_python<AttentionBackward>);

  module.attr("WIDEST_NORM") = kWidestNorm;
  module.attr("WIDEST_HEAD") = kWidestHead;
  module.attr("OLDEST_ARCHITECTURE") = oldest_architecture();
  module.attr("CUDA_VERSION") = CUDART_VERSION;
#ifdef CFE_EMULATOR
  module.attr("DEVICE") = "cpu";
#else
  module.attr("DEVICE") = "cuda";
#endif
}
