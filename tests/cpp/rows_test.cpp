#include <limits>

#include "cases.hpp"
#include "route/row_math.hpp"

namespace trimtab::test {
namespace {

using Floats = std::vector<float>;
using testing::ElementsAre;
using testing::IsNan;

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

template <class Void, class Values>
BasicRows<Void> as_rows(Values& values, int64_t width) {
  const Scalar scalar = sizeof(values[0]) == 4 ? Scalar::kFloat32 : Scalar::kBFloat16;
  return {
      .data = values.data(), .count = std::ssize(values) / width, .width = width, .scalar = scalar};
}

ConstRows in(const auto& values, int64_t width = 1) { return as_rows<const void>(values, width); }
Rows out(auto& values, int64_t width = 1) { return as_rows<void>(values, width); }

TEST(Rows, ScatterScalesAndSkips) {
  Floats routed(3, kNan);
  scatter_rows(in(Floats{1, 2}),
               {.rows = Ints{2, -1, -1, 0}, .top_k = 2, .weights = Floats{3, kNan, kNan, 5}},
               out(routed));
  EXPECT_THAT(routed, ElementsAre(10, IsNan(), 3));
}

TEST(Rows, CombineIgnoresRowsAndWeightsOfMissingRoutes) {
  Floats tokens(2, kNan);
  combine_rows(in(Floats{kNan, 7}),
               {.rows = Ints{1, -1, -1, -1}, .top_k = 2, .weights = Floats{2, kNan, kNan, kNan}},
               out(tokens));
  EXPECT_THAT(tokens, ElementsAre(14, 0));
}

TEST(Rows, CombineSumsInTopKOrderWhereverTheRowsLie) {
  Floats tokens(2);
  combine_rows(in(Floats{1e8, 1, -1e8, 1, -1e8, 1e8}), {.rows = Ints{0, 2, 1, 5, 3, 4}, .top_k = 3},
               out(tokens));
  EXPECT_THAT(tokens, ElementsAre(1, 0));
}

TEST(Rows, BFloat16SumsRoundOnce) {
  // In bfloat16, 256 + 1 is 256.
  const std::vector ones(2, narrow<BFloat16>(1));
  std::vector total{narrow<BFloat16>(256)};
  add_rows(in(ones), {.rows = Ints{0, 1}, .top_k = 2}, out(total));
  EXPECT_EQ(widen(total[0]), 258);
  EXPECT_EQ(widen(narrow<BFloat16>(257)), 256);
  EXPECT_EQ(widen(narrow<BFloat16>(259)), 260);
  EXPECT_THAT(widen(narrow<BFloat16>(std::bit_cast<float>(0x7fffffffU))), IsNan());
}

TEST(Rows, MatchAPlainLoopAtEveryWidthAndInstructionSet) {
  Random random(0);
  for (const std::size_t width : {1, 31, 32, 33, 200}) {
    Floats routed(2 * width);
    std::ranges::generate(routed, [&] { return random.real(); });
    Floats expected(width);
    for (std::size_t i = 0; i < width; ++i)
      expected[i] = 0.3F * routed[width + i] + 0.7F * routed[i];
    for_each_simd([&] {
      const Ints rows{1, 0};
      const auto columns = static_cast<int64_t>(width);
      Floats tokens(width);
      Floats dots(2);
      combine_rows(in(routed, columns), {.rows = rows, .top_k = 2, .weights = Floats{0.3F, 0.7F}},
                   out(tokens, columns));
      dot_rows(in(tokens, columns), {.rows = rows, .top_k = 2}, in(routed, columns), dots);
      EXPECT_EQ(tokens, expected);
      EXPECT_NEAR(dots[1], std::inner_product(tokens.begin(), tokens.end(), routed.begin(), 0.0),
                  1e-4);
    });
  }
}

TEST(Rows, ScatterCopiesBitsIntoStridedRows) {
  const Floats tokens{std::bit_cast<float>(-1), -0.0F};
  Floats routed(4, 7);
  scatter_rows(in(tokens), {.rows = Ints{1, 0}},
               {.data = routed.data(), .count = 2, .width = 1, .stride = 2});
  EXPECT_EQ(std::bit_cast<int32_t>(routed[2]), -1);
  EXPECT_TRUE(std::signbit(routed[0]));
  EXPECT_THAT(routed, ElementsAre(0, 7, IsNan(), 7));
}

TEST(Rows, CombineContinuesIntoTheTail) {
  Floats tokens(1);
  combine_rows(in(Floats{1, 2}), {.rows = Ints{3, 1}, .top_k = 2}, out(tokens), in(Floats{10, 20}));
  EXPECT_THAT(tokens, ElementsAre(22));
}

TEST(Activation, GivesTheSameBitsWithEveryInstructionSet) {
  constexpr std::size_t kWidth = 77;
  Random random(0);
  Floats pre_activation(2 * kWidth);
  std::ranges::generate(pre_activation, [&] { return 4 * random.real(); });
  std::vector<Floats> results;
  for_each_simd([&] {
    Floats output(kWidth, 1);
    Floats gradient(2 * kWidth);
    Floats grad_weights(1);
    activate_rows_backward({}, {in(pre_activation, 2 * kWidth), Ints{0}, Floats{2}},
                           out(output, kWidth), out(gradient, 2 * kWidth), grad_weights);
    const float gate = pre_activation[0];
    EXPECT_NEAR(output[0], 2 * gate / (1 + std::exp(-gate)) * pre_activation[kWidth], 1e-5);
    results.insert(results.end(), {output, gradient, grad_weights});
  });
  for (std::size_t i = 3; i < results.size(); ++i) EXPECT_EQ(results[i], results[i % 3]);
}

TEST(Rows, RefuseARowPastTheEnd) {
  Floats tokens(1);
  EXPECT_THAT([&] { combine_rows(in(Floats{1, 2}), {.rows = Ints{2}}, out(tokens)); },
              refuses_with("is 2"));
}

}  // namespace
}  // namespace trimtab::test
