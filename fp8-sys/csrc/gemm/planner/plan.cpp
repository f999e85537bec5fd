#include "gemm/planner/plan.h"

#include "common/checks.h"
#include "gemm/kernels/list.h"

namespace fp8::gemm {
namespace {

struct Cluster {
  int rows, cols, splits;
};

constexpr Cluster kClusters[] = {{1, 1, 1}, {2, 1, 1}, {1, 2, 1}, {4, 1, 1},
                                 {1, 1, 2}, {1, 1, 3}, {1, 1, 4}, {1, 1, 8}};

// A block's share of an operand is whole groups of 8 swizzled lines, or whole sparse panels.
bool fits(const KernelShape& shape, Cluster cluster) {
  if (cluster.splits > 1) return shape.teams() == 1;
  return shape.cols % (8 * cluster.rows) == 0 &&
         shape.rows % ((shape.sparse ? kSlabRows : 8) * cluster.cols) == 0;
}

std::string name_plan(const Plan& plan) {
  using std::to_string;
  constexpr const char* kSchedules[] = {"solo", "coop", "pingpong"};
  const KernelShape& shape = plan.shape();
  constexpr const char* kScales[] = {"dense_", "blocks_", "blocks_", "groups_"};
  std::string name = shape.sparse ? "sparse_" : kScales[int(shape.scales)];
  name += std::string(name_of(plan.a_dtype())) + "_" + name_of(plan.b_dtype());
  name += shape.sums == Sums::kFast && !shape.is_weight_only() ? "_fast_" : "_precise_";
  name += (plan.transposed ? "n" : "m") + to_string(shape.rows);
  name += (plan.transposed ? "m" : "n") + to_string(shape.cols);
  name += std::string("_") + kSchedules[int(shape.schedule)];
  if (plan.cluster_rows * plan.cluster_cols > 1) {
    name += "_cluster" + to_string(plan.cluster_rows) + "x" + to_string(plan.cluster_cols);
  }
  if (plan.splits > 1) name += "_split" + to_string(plan.splits);
  if (plan.slim) name += "_slim";
  if (plan.persistent) name += "_persistent";
  return name;
}

void add_plans(const Kernel& kernel, std::vector<Plan>& plans) {
  const KernelShape& shape = kernel.shape;
  for (const bool transposed : {true, false}) {
    if (transposed ? shape.is_never_transposed() : shape.is_always_transposed()) continue;
    for (const Cluster cluster : kClusters) {
      if (!fits(shape, cluster)) continue;
      for (const bool slim : {false, true}) {
        if (slim && !shape.is_light()) continue;
        for (const bool persistent : {true, false}) {
          // A split tile borrows the pipeline's stages, so it must be its block's last.
          if (persistent && cluster.splits > 1) continue;
          plans.push_back({&kernel, transposed, cluster.rows, cluster.cols, cluster.splits, slim,
                           persistent, ""});
          plans.back().name = name_plan(plans.back());
        }
      }
    }
  }
}

}  // namespace

// Both lists are leaked, so that a thread can still launch while the process exits.
const KernelList& all_kernels() {
  static const KernelList& kernels = *[] {
    auto* list = new KernelList;
    for (auto add : {add_dense_fast_narrow, add_dense_fast_wide, add_dense_precise_narrow,
                     add_dense_precise_wide, add_dense_e5m2, add_dense_training, add_block_scaled,
                     add_group_scaled, add_weight_only, add_sparse_fast, add_sparse_precise,
                     add_sparse_e5m2}) {
      add(*list);
    }
    return list;
  }();
  return kernels;
}

const std::vector<Plan>& all_plans() {
  static const std::vector<Plan>& plans = *[] {
    auto* list = new std::vector<Plan>;
    for (const Kernel& kernel : all_kernels()) add_plans(kernel, *list);
    return list;
  }();
  return plans;
}

}  // namespace fp8::gemm
