#include "core/ops/quantise.h"

#include "core/checks/arguments.h"
#include "core/checks/dtypes.h"
#include "core/checks/sizes.h"
#include "core/options.h"
#include "core/text.h"

namespace foveal::core {

QuantiseProblem make_problem(const QuantiseTensors& tensors, const SequenceOptions& sequences) {
  if (sequences.page_table)
    refuse("page_table is given, but quantise takes no pages; append_kv fills an fp8 cache");
  const DType dtype = tensors.q.dtype;
  if (size_of(dtype) != 2) refuse_dtype("q", dtype, "float16 or bfloat16");
  check_is_like("k", tensors.k.dtype, "q", dtype);
  check_is_like("v", tensors.v.dtype, "q", dtype);
  const Sizes sizes = read_sizes(tensors.q, tensors.k, tensors.v, sequences, false);
  const Options options{.sequences = sequences};
  Arguments arguments(tensors.q.device);
  QuantiseProblem problem{{.device = tensors.q.device,
                           .features = features_of(options),
                           .query_heads = static_cast<int>(sizes.queries.heads.size),
                           .key_heads = static_cast<int>(sizes.keys.heads.size),
                           .head_size = sizes.head_size,
                           .value_size = sizes.value_size,
                           .sequences = make_sequences(options, {}, sizes, arguments),
                           .q = arguments.input("q", tensors.q, sizes.q()),
                           .k = arguments.input("k", tensors.k, sizes.k()),
                           .v = arguments.input("v", tensors.v, sizes.v())}};

  const auto output = [&](const char* name, const MutableTensorView& tensor, DType wanted, const Form& form) {
    check_is(name, tensor.dtype, wanted);
    return arguments.output(name, tensor, form);
  };
  const Form by_head = sizes.batch + sizes.keys.heads;
  problem.results = {.q = output("q8", tensors.q8, DType::float8_e4m3, sizes.q()),
                     .k = output("k8", tensors.k8, DType::float8_e4m3, sizes.k()),
                     .v = output("v8", tensors.v8, DType::float8_e4m3, sizes.v()),
                     .q_scale = output("q_scale", tensors.q_scale, DType::float32, sizes.query_scales()),
                     .k_scale = output("k_scale", tensors.k_scale, DType::float32, by_head),
                     .v_scale = output("v_scale", tensors.v_scale, DType::float32, by_head)};
  problem.centres = tensors.shift.has_value();
  if (tensors.shift) problem.results.shift = output("shift", *tensors.shift, DType::float32, sizes.lse());
  return problem;
}

}  // namespace foveal::core
