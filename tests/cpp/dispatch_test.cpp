#include <set>

#include "cases.hpp"

namespace trimtab::test {
namespace {

using testing::ElementsAre;

TEST(SortByRank, GivesATokenOneRowOnEachOfItsRanks) {
  const Topology topology(2, 4, 1);
  const Ints physical{4, 0, 5, 2, -1, 1};
  Ints rows(physical.size());
  Ints counts(2);
  sort_by_rank(topology, std::span(physical), 3, 0, {.rows = rows, .ends = counts});
  EXPECT_THAT(rows, ElementsAre(2, 0, -1, 1, -1, -1));
  EXPECT_THAT(counts, ElementsAre(2, 1));
  sort_by_rank(topology, std::span(physical), 3, 10, {.rows = rows, .ends = counts});
  EXPECT_THAT(rows, ElementsAre(10, 0, -1, 1, -1, -1));
  EXPECT_THAT(
      [&] { sort_by_rank(topology, std::span(physical), 3, 1, {.rows = rows, .ends = counts}); },
      refuses_with<std::overflow_error>("over the capacity of 1"));
}

TEST(SortByRank, CountsEachTokensDistinctRanks) {
  for (unsigned seed = 0; seed < 100; ++seed) {
    Random random(seed);
    const Topology topology = random.topology();
    const int top_k = random.between(1, 10);
    const Ints physical = random.ids(random.popularity(topology.physical_slots()), 50 * top_k);
    std::set<std::pair<int, int>> ranks_and_tokens;
    for (int route = 0; route < std::ssize(physical); ++route) {
      if (physical[route] >= 0)
        ranks_and_tokens.emplace(topology.rank_of(physical[route]), route / top_k);
    }
    Ints rows(physical.size());
    Ints counts(topology.ranks());
    sort_by_rank(topology, std::span(physical), top_k, 0, {.rows = rows, .ends = counts});
    std::vector<std::pair<int, int>> sorted(std::reduce(counts.begin(), counts.end()));
    for (int route = 0; route < std::ssize(physical); ++route) {
      if (rows[route] >= 0)
        sorted.at(rows[route]) = {topology.rank_of(physical[route]), route / top_k};
    }
    ASSERT_THAT(sorted, testing::ElementsAreArray(ranks_and_tokens)) << seed;
  }
}

TEST(SortBySlot, SeparatesLocalExpertsFromReplicasAndSkipsOtherRanks) {
  const Ints ids{5, 4, 2, 3, -1, 4, 6};
  Ints rows(ids.size());
  Ints ends(3);
  Ints row_routes(6);
  const SortedRoutes out{.rows = rows, .ends = ends, .row_routes = row_routes};
  sort_by_slot(std::span(ids), {.first_id = 3, .slot_count = 3, .local_count = 2}, out);
  EXPECT_THAT(rows, ElementsAre(3, 1, -1, 0, -1, 2, -1));
  EXPECT_THAT(ends, ElementsAre(1, 3, 1));
  EXPECT_THAT(row_routes, ElementsAre(3, 1, 5, 0, -1, -1));
  sort_by_slot(std::span(ids), {.first_id = 3, .slot_count = 3, .local_count = 2, .capacity = 4},
               out);
  EXPECT_THAT(row_routes, ElementsAre(3, 1, 5, -1, 0, -1));
}

}  // namespace
}  // namespace trimtab::test
