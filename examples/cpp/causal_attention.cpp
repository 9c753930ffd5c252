// Causal attention on the CPU, forward and backward, checked against the formula.
#include <foveal/foveal.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <memory>
#include <new>
#include <random>
#include <vector>

namespace {

constexpr std::int64_t kLength = 100;
constexpr std::int64_t kHeads = 2;
constexpr std::int64_t kHeadSize = 32;

/// One sequence: [1, kLength, kHeads, kHeadSize].
struct Tensor {
  std::vector<float> values = std::vector<float>(kLength * kHeads * kHeadSize);

  foveal::MutableTensorView output() {
    return foveal::MutableTensorView::contiguous(values.data(), foveal::DType::float32,
                                                 {1, kLength, kHeads, kHeadSize});
  }

  foveal::TensorView input() { return output().read_only(); }

  float* row(int position, int head) { return &values[(position * kHeads + head) * kHeadSize]; }
};

/// Scratch memory, which is the caller's to provide.
class Workspace {
 public:
  explicit Workspace(std::size_t bytes) : bytes_(bytes), memory_(operator new(bytes, kAlignment)) {}

  [[nodiscard]] foveal::Resources resources() const {
    return {.workspace = memory_.get(), .workspace_bytes = bytes_};
  }

 private:
  static constexpr std::align_val_t kAlignment{foveal::kWorkspaceAlignment};

  struct Free {
    void operator()(void* memory) const { operator delete(memory, kAlignment); }
  };

  std::size_t bytes_;
  std::unique_ptr<void, Free> memory_;
};

struct Results {
  Tensor out, grad_q, grad_k, grad_v;
};

Results with_foveal(Tensor& q, Tensor& k, Tensor& v, Tensor& grad_out) {
  const foveal::Options options{.mask = {.causal = true}};
  Results results;

  std::vector<float> saved(kHeads * kLength * 2);
  const auto stats =
      foveal::MutableTensorView::contiguous(saved.data(), foveal::DType::float32, {1, kHeads, kLength, 2});
  const foveal::ForwardTensors forward{
      .q = q.input(), .k = k.input(), .v = v.input(), .out = results.out.output(), .stats = stats};
  const foveal::BackwardTensors backward{.q = q.input(),
                                         .k = k.input(),
                                         .v = v.input(),
                                         .out = results.out.input(),
                                         .stats = stats.read_only(),
                                         .grad_out = grad_out.input(),
                                         .grad_q = results.grad_q.output(),
                                         .grad_k = results.grad_k.output(),
                                         .grad_v = results.grad_v.output()};

  const Workspace workspace(
      std::max(foveal::workspace_size(forward, options), foveal::workspace_size(backward, options)));
  std::cout << foveal::explain(forward, options);
  foveal::forward(forward, options, workspace.resources());
  foveal::backward(backward, options, workspace.resources());
  return results;
}

double dot(const float* a, const float* b) {
  double sum = 0;
  for (int channel = 0; channel < kHeadSize; ++channel) sum += double{a[channel]} * b[channel];
  return sum;
}

void add_multiple(float* sum, double factor, const float* row) {
  for (int channel = 0; channel < kHeadSize; ++channel)
    sum[channel] += static_cast<float>(factor * row[channel]);
}

Results by_formula(Tensor& q, Tensor& k, Tensor& v, Tensor& grad_out) {
  const double scale = 1 / std::sqrt(kHeadSize);
  Results results;
  for (int head = 0; head < kHeads; ++head) {
    for (int i = 0; i < kLength; ++i) {
      const auto weight = [&](int j) { return std::exp(scale * dot(q.row(i, head), k.row(j, head))); };
      double total = 0;
      for (int j = 0; j <= i; ++j) total += weight(j);
      for (int j = 0; j <= i; ++j) add_multiple(results.out.row(i, head), weight(j) / total, v.row(j, head));

      const float* upstream = grad_out.row(i, head);
      const double mean = dot(upstream, results.out.row(i, head));
      for (int j = 0; j <= i; ++j) {
        const double probability = weight(j) / total;
        const double grad_dot = scale * probability * (dot(upstream, v.row(j, head)) - mean);
        add_multiple(results.grad_q.row(i, head), grad_dot, k.row(j, head));
        add_multiple(results.grad_k.row(j, head), grad_dot, q.row(i, head));
        add_multiple(results.grad_v.row(j, head), probability, upstream);
      }
    }
  }
  return results;
}

bool report(const char* name, const Tensor& got, const Tensor& expected) {
  const bool close = std::ranges::equal(got.values, expected.values,
                                        [](float a, float b) { return std::abs(a - b) < 2e-5F; });
  std::cout << name << (close ? " matches" : " DIFFERS FROM") << " the formula\n";
  return close;
}

}  // namespace

int main() try {
  std::mt19937 random(0);
  std::normal_distribution<float> normal;
  const auto draw = [&] {
    Tensor tensor;
    for (float& value : tensor.values) value = normal(random);
    return tensor;
  };
  Tensor q = draw();
  Tensor k = draw();
  Tensor v = draw();
  Tensor grad_out = draw();

  const Results got = with_foveal(q, k, v, grad_out);
  const Results expected = by_formula(q, k, v, grad_out);
  const bool right = report("out", got.out, expected.out) && report("grad_q", got.grad_q, expected.grad_q) &&
                     report("grad_k", got.grad_k, expected.grad_k) &&
                     report("grad_v", got.grad_v, expected.grad_v);
  return right ? EXIT_SUCCESS : EXIT_FAILURE;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
