#pragma once

#include <array>
#include <cstddef>

#include "trimtab/cuda/device.hpp"
#include "trimtab/rows.hpp"

namespace trimtab::cuda {

// The arguments of `add_in_order`, by value, so that a launch needs nothing uploaded.
struct SumJob {
  std::byte* target = nullptr;
  std::size_t bytes = 0;
  Scalar scalar = Scalar::kFloat32;
  bool aligned = false;
  int count = 0;
  Alarm alarm{};  // if it is raised, the target is filled with NaN instead
  std::array<const std::byte*, kMaxDeviceDomain> sources{};
};

void launch_sum(const SumJob& job, int sms, Stream stream);

}  // namespace trimtab::cuda
