#pragma once

namespace sparseloom {

/// What a bag's weighted sum is divided by: 1, the sum of the weights, or their Euclidean norm.
enum class Combiner { Sum, Mean, Sqrtn };

}  // namespace sparseloom
