#include "gemm/sm90/planner/plan.h"

#include "common/checks.h"
#include "gemm/sm90/kernels/list.h"

namespace fp8::gemm::sm90 {
namespace {

struct Cluster {
  int rows, cols, splits;
};

constexpr Cluster kClusters[] = {{1, 1, 1}, {2, 1, 1}, {1, 2, 1}, {4, 1, 1}, {1, 4, 1}, {2, 2, 1},
                                 {1, 1, 2}, {1, 1, 3}, {1, 1, 4}, {1, 1, 5}, {1, 1, 6}, {1, 1, 8}};

// A block's slice of a multicast operand must be a multiple of 8 swizzled rows, or whole panels.
bool fits(const KernelShape& shape, Cluster cluster) {
  if (cluster.splits > 1) return shape.can_split();
  return shape.cols % (8 * cluster.rows) == 0 &&
         shape.rows % ((shape.sparse ? kAtomRows : 8) * cluster.cols) == 0;
}

std::string name_plan(const Strategy& plan) {
  using std::to_string;
  constexpr const char* kSchedules[] = {"solo", "coop", "pingpong"};
  const KernelShape& shape = plan.shape();
  constexpr const char* kScales[] = {"dense_", "blocks_", "blocks_", "groups_", "blocks_"};
  std::string name = shape.sparse ? "sparse_" : kScales[int(shape.scales)];
  if (shape.gated) name += "gated_";
  name += std::string(name_of(plan.a_dtype())) + "_" + name_of(plan.b_dtype());
  name +=
      shape.accumulation == Accumulation::kFast && !shape.is_weight_only() ? "_fast_" : "_precise_";
  name += (plan.swap_ab ? "n" : "m") + to_string(shape.rows);
  name += (plan.swap_ab ? "m" : "n") + to_string(shape.cols);
  name += std::string("_") + kSchedules[int(shape.schedule)];
  if (plan.cluster_rows * plan.cluster_cols > 1) {
    name += "_cluster" + to_string(plan.cluster_rows) + "x" + to_string(plan.cluster_cols);
  }
  if (plan.splits > 1) name += "_split" + to_string(plan.splits);
  if (plan.half_smem) name += "_slim";
  if (plan.persistent) name += "_persistent";
  if (plan.stages_whole_tile) name += "_staged";
  return name;
}

void add_plans(const Kernel& kernel, std::vector<Plan>& plans) {
  const KernelShape& shape = kernel.shape;
  for (const bool swap_ab : {true, false}) {
    if (swap_ab ? shape.never_swaps_ab() : shape.always_swaps_ab()) continue;
    for (const Cluster cluster : kClusters) {
      if (!fits(shape, cluster)) continue;
      for (const bool half_smem : {false, true}) {
        if (half_smem && !shape.fits_twice()) continue;
        for (const bool persistent : {true, false}) {
          // Split-K reduces in the pipeline's stages, so a block can have only one such tile.
          if (persistent && cluster.splits > 1) continue;
          Strategy strategy{&kernel,        swap_ab,   cluster.rows, cluster.cols,
                            cluster.splits, half_smem, persistent,   false};
          plans.emplace_back(strategy);
          // A cooperative block's next tile waits for the epilogue. At a short K, so does a team's.
          strategy.stages_whole_tile =
              persistent && shape.schedule != Schedule::kSolo && shape.subtiles() > 1;
          if (strategy.stages_whole_tile) plans.emplace_back(strategy);
        }
      }
    }
  }
}

}  // namespace

Plan::Plan(const Strategy& strategy) : Strategy(strategy) {
  name = name_plan(strategy);
  function = kernel->function;
}

// The lists are leaked, so that a thread can still launch while the process exits.
const Plans& all_plans() {
  static const Plans& plans = *[] {
    auto& kernels = *new KernelList;
    for (auto add : {add_dense_fast, add_dense_ping_pong, add_dense_precise, add_dense_e5m2,
                     add_block_scaled, add_gated, add_weight_only, add_sparse}) {
      add(kernels);
    }
    auto& storage = *new std::vector<Plan>;
    for (const Kernel& kernel : kernels) add_plans(kernel, storage);
    auto* list = new Plans;
    for (const Plan& plan : storage) list->push_back(&plan);
    return list;
  }();
  return plans;
}

}  // namespace fp8::gemm::sm90
