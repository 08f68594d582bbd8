// A block takes a row of each model's logits three times: for their softmaxes, for the divergence,
// and for its gradient. No fp32 copy of either is made.
#include <cfloat>

#include "worker/kernels/device.cuh"
#include "worker/kernels/divergence.h"

namespace hone::kernels {
namespace {

constexpr int kDivergenceThreads = 512;

// One model's distribution. N is kPack, or 1 for rows that are not whole packs.
template <class T, int N>
class Softmax {
 public:
  __device__ Softmax(const Divergence& args, const Divergence::Logits& logits)
      : values_(static_cast<T*>(logits.values) + Index{blockIdx.x} * logits.stride),
        cap_(logits.soft_cap),
        coldness_(1 / args.temperature) {
    float peak = -FLT_MAX;
    float mass = 0;
    for (int column = threadIdx.x * N; column < args.vocabulary; column += kDivergenceThreads * N) {
      const Values<N> own = log_probs(column);
      float higher = peak;
      for (int i = 0; i < N; ++i) higher = fmaxf(higher, own[i]);
      mass *= __expf(peak - higher);
      peak = higher;
      for (int i = 0; i < N; ++i) mass += __expf(own[i] - peak);
    }
    peak_ = reduce_block(peak, Max());
    log_mass_ = logf(reduce_block(mass * __expf(peak - peak_)));
  }

  __device__ Values<N> log_probs(int column) const {
    Values<N> own = load<T, N>(values_, column);
    for (int i = 0; i < N; ++i)
      own[i] = (cap_ > 0 ? cap_ * tanhf(own[i] / cap_) : own[i]) * coldness_ - peak_ - log_mass_;
    return own;
  }

  // From the gradient of what goes into the softmax to that of the logits, in their place.
  __device__ void put_gradient(int column, Values<N> gradient) const {
    const Values<N> raw = load<T, N>(values_, column);
    for (int i = 0; i < N; ++i) {
      const float squashed = cap_ > 0 ? tanhf(raw[i] / cap_) : 0;
      gradient[i] *= (1 - squashed * squashed) * coldness_;
    }
    store<T>(values_, column, gradient);
  }

 private:
  T* values_;
  float cap_;
  float coldness_;
  float peak_ = 0;
  float log_mass_ = 0;
};

// The logarithm that each side is measured against: the other's at either end of beta, and the
// mixture's between them.
__device__ float log_of_yardstick(float beta, float student, float teacher) {
  if (beta == 0) return student;
  if (beta == 1) return teacher;
  const float higher = fmaxf(student, teacher);
  return higher + logf((1 - beta) * __expf(student - higher) + beta * __expf(teacher - higher));
}

template <class T, int N>
__global__ void __launch_bounds__(kDivergenceThreads) divergence(Divergence args) {
  const Softmax<T, N> student(args, args.student);
  const Softmax<T, N> teacher(args, args.teacher);
  const float of_student = args.beta == 1 ? 1 : 1 - args.beta;
  const float of_teacher = args.beta == 0 ? 1 : args.beta;
  float from_student = 0;
  float from_teacher = 0;
  float entropy = 0;
  for (int column = threadIdx.x * N; column < args.vocabulary; column += kDivergenceThreads * N) {
    const Values<N> ours = student.log_probs(column);
    const Values<N> theirs = teacher.log_probs(column);
    for (int i = 0; i < N; ++i) {
      const float yardstick = log_of_yardstick(args.beta, ours[i], theirs[i]);
      from_student += __expf(ours[i]) * (ours[i] - yardstick);
      from_teacher += __expf(theirs[i]) * (theirs[i] - yardstick);
      entropy -= __expf(ours[i]) * ours[i];
    }
  }
  from_student = reduce_block(from_student);
  const Values<2> results{
      {of_student * from_student + of_teacher * reduce_block(from_teacher), reduce_block(entropy)}};
  if (threadIdx.x == 0) store<float>(args.results, 2 * Index{blockIdx.x}, results);
  if (!args.scale) return;

  const float scale = read(args.scale) * (args.row_scales ? read(args.row_scales + blockIdx.x) : 1);
  for (int column = threadIdx.x * N; column < args.vocabulary; column += kDivergenceThreads * N) {
    const Values<N> ours = student.log_probs(column);
    const Values<N> theirs = teacher.log_probs(column);
    Values<N> gradient;
    for (int i = 0; i < N; ++i) {
      const float lead = ours[i] - log_of_yardstick(args.beta, ours[i], theirs[i]) - from_student;
      gradient[i] = scale * (args.beta == 0 ? __expf(ours[i]) - __expf(theirs[i])
                                            : of_student * __expf(ours[i]) * lead);
    }
    student.put_gradient(column, gradient);
  }
}

}  // namespace

void launch(const Divergence& args, Stream stream) {
  const bool is_in_packs =
      (args.vocabulary | args.student.stride | args.teacher.stride) % kPack == 0;
  with_type(args.element, [&](auto value) {
    using T = decltype(value);
    start(is_in_packs ? divergence<T, kPack> : divergence<T, 1>, args.rows, kDivergenceThreads,
          stream, args);
  });
}

}  // namespace hone::kernels
