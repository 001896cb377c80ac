#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "trimtab/activation.hpp"
#include "trimtab/cuda/device.hpp"
#include "trimtab/rows.hpp"

// The operations of trimtab/rows.hpp and trimtab/activation.hpp. A row past the end counts as no
// route.
namespace trimtab::cuda {

void scatter_rows(ConstRows tokens, const RowMap& map, Rows routed, Stream stream);
/// If earlier work on the stream has raised `alarm`, this fills `tokens` with NaN instead.
void combine_rows(ConstRows routed, const RowMap& map, Rows tokens, Stream stream,
                  ConstRows routed_tail = {}, const Alarm& alarm = {});
void add_rows(ConstRows routed, const RowMap& map, Rows tokens, Stream stream);
void dot_rows(ConstRows tokens, const RowMap& map, ConstRows routed, std::span<float> dots,
              Stream stream);

void activate_rows(const Activation& activation, const ActivationInputs& inputs, Rows output,
                   Stream stream);
void activate_rows_backward(const Activation& activation, const ActivationInputs& inputs,
                            Rows output, Rows grad_pre_activation, std::span<float> grad_weights,
                            Stream stream);

/// Completes a grouped GEMM's weight gradients, [groups, bytes]: a group that has rows according to
/// `ends` is copied, and any other is zeroed. `output` may be `source`. If earlier work on the
/// stream has raised `alarm`, this fills `output` with NaN instead.
void copy_nonempty_groups(std::span<const std::byte> source, std::span<const int32_t> ends,
                          std::span<std::byte> output, Stream stream, const Alarm& alarm = {});

}  // namespace trimtab::cuda
