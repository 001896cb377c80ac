#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "trimtab/cuda/device.hpp"
#include "trimtab/dispatch.hpp"
#include "trimtab/planner.hpp"
#include "trimtab/report.hpp"

namespace trimtab::cuda {

/// One micro-batch's routes on one rank. Results equal those of the CPU functions of the same
/// names, bit for bit. It allocates nothing: all its state is in the caller's `workspace`, which
/// starts with the plan's words.
///
/// Call `write_report`; then `plan` or `upload`; then the rest in any order.
class Routes {
 public:
  static std::size_t workspace_words(const Topology& topology, int id_count);
  Routes(const Topology& topology, int rank, int id_count, std::span<int32_t> workspace,
         const Alarm& alarm = {});

  template <Index Id>
  void write_report(const Call& call, std::span<const Id> ids, std::span<int32_t> report,
                    Stream stream) const;

  /// What `plan` does about reports that it cannot plan, besides planning an empty load.
  enum class InvalidLoad : uint8_t {
    kRaiseAlarm,
    kLeaveToHost,  ///< The caller will download the plan, and check the reports if it is empty.
  };

  /// Plans and splits in one kernel. After any fault the plan is that of an empty load. `reports`
  /// must be aligned to 16 bytes. `home_words` is a device copy of `Planner::home_words`. Unless
  /// `ring` is empty, the kernel also does what `remember` does.
  void plan(const Planner& planner, std::span<const int32_t> home_words,
            std::span<const int32_t> reports, std::span<int32_t> ring, Stream stream,
            InvalidLoad on_invalid_load = InvalidLoad::kRaiseAlarm) const;
  /// Takes a plan made on the host. `ring` is as for `plan`.
  void upload(const Plan& plan, Stream stream, std::span<int32_t> ring = {}) const;
  /// Waits for the stream.
  Plan download(Stream stream) const;

  /// `ids` are those given to `write_report`.
  template <Index Id>
  void reroute(std::span<const Id> ids, std::span<Id> physical, Stream stream) const;

  /// Takes any physical ids, with `scratch` of `sort_words`. Exceeding a capacity raises the alarm.
  template <Index Id>
  void sort(std::span<const Id> physical, std::span<int32_t> rows, int capacity,
            std::span<int32_t> scratch, Stream stream) const;
  static std::size_t sort_words(const Topology& topology, int id_count);

  /// The functions of trimtab/dispatch.hpp, with `scratch` of `sort_words`. `sort_by_rank` raises
  /// the alarm if the plan gives one rank more than `capacity` of this rank's routes, and
  /// `sort_by_slot` if a group exceeds its capacity. Routes that do not fit get no row.
  template <Index Id>
  void sort_by_rank(std::span<const Id> physical, int top_k, int capacity, const SortedRoutes& out,
                    std::span<int32_t> scratch, Stream stream) const;
  template <Index Id>
  void sort_by_slot(std::span<const Id> ids, const SlotGroups& groups, const SortedRoutes& out,
                    std::span<int32_t> scratch, Stream stream) const;

  /// For this rank's arrivals.
  void order_by_slot(std::span<int32_t> order, int capacity, Stream stream) const;

  /// Where the quotas [ranks, slots] and this rank's split [ranks, slots] start in the workspace.
  static std::size_t slot_tokens_offset(const Topology& topology);
  static std::size_t split_offset(const Topology& topology) { return Plan::word_count(topology); }

 private:
  int32_t* route_table() const { return workspace_ + split_offset(topology_); }
  int32_t* run_counts() const;

  Topology topology_;
  int rank_;
  int id_count_;
  int32_t* workspace_;
  Alarm alarm_;
};

void ids_from_map(std::span<const bool> routing_map, int experts, int top_k, std::span<int32_t> ids,
                  Stream stream);

}  // namespace trimtab::cuda
