#include "trimtab/cost_model.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "simulate/units.hpp"
#include "support/errors.hpp"
#include "trimtab/load.hpp"

namespace trimtab {
namespace {

constexpr int64_t kMostBytes = int64_t{1} << 44;
// A master weight and Adam's two moments.
constexpr int kStateBytes = 12;

ExpertShape checked(const ExpertShape& shape) {
  check_range("an expert's parameters", shape.parameters, 1, kMostBytes);
  check_range("an expert's bytes", shape.bytes, 1, kMostBytes);
  check_range("a token's bytes", shape.token_bytes, 1, kMostBytes);
  check_range("a route's inner bytes", shape.inner_bytes, 0, kMostBytes);
  return shape;
}

Hardware checked(const Hardware& hardware) {
  const auto check = [](const char* name, double value, double least) {
    constexpr double kMost = 1e9;
    if (std::isnan(value) || value < least || value > kMost)
      refuse(name, " is ", value, ", expected ", least, " to ", kMost);
  };
  constexpr double kLeastRate = 1e-6;
  check("tflops", hardware.tflops, kLeastRate);
  check("weights_gb_s", hardware.weights_gb_s, kLeastRate);
  check("rows_gb_s", hardware.rows_gb_s, kLeastRate);
  check("activation_gb_s", hardware.activation_gb_s, kLeastRate);
  check("link_gb_s", hardware.link_gb_s, kLeastRate);
  check("network_gb_s", hardware.network_gb_s, kLeastRate);
  check("copy_gb_s", hardware.copy_gb_s, kLeastRate);
  check("host_gb_s", hardware.host_gb_s, kLeastRate);
  check("slot_us", hardware.slot_us, 0);
  check("copy_us", hardware.copy_us, 0);
  check("pass_us", hardware.pass_us, 0);
  check("idle_boost", hardware.idle_boost, 0);
  if (hardware.idle_boost > 1) refuse("idle_boost is ", hardware.idle_boost, ", expected 0 to 1");
  check_range("tile_rows", hardware.tile_rows, 1, Prices::kMostPerSlot);
  if (!std::has_single_bit(static_cast<unsigned>(hardware.tile_rows)))
    refuse("tile_rows is ", hardware.tile_rows, ", expected a power of two");
  return hardware;
}

int32_t whole(double routes, int32_t most) {
  return static_cast<int32_t>(std::min<double>(std::round(routes), most));
}

}  // namespace

ExpertShape ExpertShape::gated(int hidden, int ffn, int element_bytes) {
  constexpr int kWidest = 1 << 20;
  check_range("hidden", hidden, 1, kWidest);
  check_range("ffn", ffn, 1, kWidest);
  check_range("element_bytes", element_bytes, 1, 4);
  const int64_t parameters = int64_t{3} * hidden * ffn;
  return {.parameters = parameters,
          .bytes = parameters * element_bytes,
          .token_bytes = int64_t{hidden} * element_bytes,
          .inner_bytes = int64_t{2} * ffn * element_bytes};
}

// A row is written on its way into the GEMMs and read on its way out. The activation reads the
// inner row and writes half as much.
CostModel::CostModel(const ExpertShape& shape, const Hardware& hardware, bool training)
    : shape_(checked(shape)),
      hardware_(checked(hardware)),
      training_(training),
      compute_route_(2e-12 * static_cast<double>(shape.parameters) / hardware.tflops +
                     seconds_for(2 * shape.token_bytes, hardware.rows_gb_s) +
                     seconds_for(3 * shape.inner_bytes / 2, hardware.activation_gb_s)),
      send_route_(seconds_for(2 * shape.token_bytes, hardware.rows_gb_s)),
      active_slot_(from_us(hardware.slot_us) + seconds_for(shape.bytes, hardware.weights_gb_s)) {}

double CostModel::copy_in_domain() const { return seconds_for(shape_.bytes, hardware_.copy_gb_s); }

double CostModel::step_route() const {
  return compute_route_ * (training_ ? 1 + kBackwardWork : 1);
}

Prices CostModel::prices() const {
  const double passes = training_ ? 2 : 1;
  const double returning = training_ ? kReturnWork * copy_in_domain() : 0;
  const double fixed = passes * from_us(hardware_.copy_us);
  const auto in_routes = [](double routes) { return whole(routes, Prices::kMostPerCopy); };
  Prices prices{.tile = hardware_.tile_rows,
                .slot = whole(active_slot_ / compute_route_, Prices::kMostPerSlot)};
  if (hardware_.copies_overlap) {
    prices.arrival = in_routes(copy_in_domain() / compute_route_);
    prices.least_gain = in_routes((fixed + returning / kReturnWork) / step_route());
  } else {
    prices.copy = in_routes((passes * copy_in_domain() + returning) / step_route());
    // The dispatch waits for the owner's core, so every rank pays for the first copy.
    prices.least_gain = in_routes(fixed / step_route() + prices.copy);
  }
  return prices;
}

int64_t CostModel::move_cost() const {
  const int64_t bytes = shape_.bytes + kStateBytes * shape_.parameters;
  return whole(seconds_for(bytes, hardware_.network_gb_s) / step_route(), kMaxRoutes);
}

}  // namespace trimtab
