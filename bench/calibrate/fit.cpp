// Fits the cost model to the sweeps on standard input, and prints `costs.h` with the new values:
//
//   fit fp8-sys/csrc/gemm/sm90/planner/costs.h STEPS FEATURES < sweeps
//
// Every fifth problem stays out of the fit, to show how well it carries over. The file FEATURES is
// written for `train.py`. A problem with no timings takes the planner's present estimates instead,
// so that a fit to a small sweep keeps its choice there.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <fstream>
#include <map>
#include <random>
#include <regex>
#include <sstream>

#include "gemm/sm90/planner/correction.h"
#include "table.h"

namespace {

using fp8::gemm::Problem;
using namespace fp8::gemm::sm90;

// Estimates within about this share of the lowest count as nearly chosen, which smooths the loss.
constexpr double kSoftness = 0.012;
// The weight of the square of a regret, so that one bad choice costs more than many near misses.
constexpr double kCliffWeight = 8;
// The weight of getting the times right, beside that of ranking them.
constexpr double kAccuracyWeight = 0.3;
// The cost of moving a constant by a factor of e. It holds those that the sweeps say little about.
constexpr double kDriftWeight = 4e-5;

struct Timing {
  const Plan* plan;
  std::vector<Scenario> scenarios;
  double microseconds;
};

struct Case {
  fp8_device_info device;
  Problem problem;
  std::vector<Timing> timings;
};

using Values = std::array<double, sizeof(Costs) / sizeof(double)>;

template <class To, class From>
To convert(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

void add_present_estimates(Case& untimed) {
  auto& [device, problem, timings] = untimed;
  for (const auto* base : fp8::gemm::rank_plans(all_plans(), problem, device)) {
    if (timings.size() == fp8::gemm::kCorrectedPlans) break;
    const Plan* plan = static_cast<const Plan*>(base);
    timings.push_back({plan, list_scenarios(*plan, problem, device),
                       *plan->estimate(problem, device) * plan->correction(problem, device)});
  }
}

std::vector<Case> read_cases(std::istream& input) {
  std::map<std::string, const Plan*> plans;
  for (const auto* plan : all_plans()) plans[plan->name] = static_cast<const Plan*>(plan);
  std::vector<Case> cases;
  fp8_device_info device{};
  for (std::string word, name; input >> word;) {
    if (word == "device") device = read_fields<fp8_device_info>(input);
    if (word == "problem") cases.push_back({device, read_fields<Problem>(input), {}});
    if (double time; word == "time" && input >> name >> time && plans.count(name)) {
      const Plan* plan = plans[name];
      cases.back().timings.push_back(
          {plan, list_scenarios(*plan, cases.back().problem, device), time});
    }
  }
  for (Case& untimed : cases) {
    if (untimed.timings.empty()) add_present_estimates(untimed);
  }
  return cases;
}

struct Score {
  double loss = 0;
  // The mean logarithm of how much slower the chosen plan is than the fastest.
  double regret = 0;
};

Score score(const std::vector<Case>& cases, const Costs& costs) {
  Score total;
  std::vector<double> estimates;
  for (const auto& [device, problem, timings] : cases) {
    estimates.clear();
    double fastest = INFINITY;
    for (const Timing& timing : timings) {
      estimates.push_back(
          std::log(estimate_microseconds(*timing.plan, timing.scenarios, device, costs)));
      fastest = std::min(fastest, timing.microseconds);
    }
    const size_t chosen = std::min_element(estimates.begin(), estimates.end()) - estimates.begin();
    double weights = 0, regret = 0, error = 0;
    for (size_t i = 0; i < timings.size(); ++i) {
      const double weight = std::exp((estimates[chosen] - estimates[i]) / kSoftness);
      weights += weight;
      const double slower = std::log(timings[i].microseconds / fastest);
      regret += weight * slower * (1 + kCliffWeight * slower);
      error += std::pow(estimates[i] - std::log(timings[i].microseconds), 2);
    }
    total.loss += (regret / weights + kAccuracyWeight * error / timings.size()) / cases.size();
    total.regret += std::log(timings[chosen].microseconds / fastest) / cases.size();
  }
  return total;
}

// Tries one constant at a time. Each has its own stride, which grows on success.
Costs fit(const std::vector<Case>& cases, int steps) {
  const Values start = convert<Values>(Costs{});
  Values best = start, strides;
  strides.fill(0.3);
  double lowest = score(cases, {}).loss;
  std::mt19937 random;
  std::normal_distribution<double> normal;
  for (int step = 0; step < steps; ++step) {
    const size_t i = step % best.size();
    Values trial = best;
    trial[i] *= std::exp(strides[i] * normal(random));
    double loss = score(cases, convert<Costs>(trial)).loss;
    for (size_t j = 0; j < trial.size(); ++j)
      loss += kDriftWeight * std::pow(std::log(trial[j] / start[j]), 2);
    strides[i] = std::clamp(strides[i] * (loss < lowest ? 1.4 : 0.85), 0.01, 1.0);
    if (loss < lowest) best = trial, lowest = loss;
  }
  for (double& value : best) {
    const double unit = std::pow(10, std::floor(std::log10(value)) - 2);
    value = std::round(value / unit) * unit;
  }
  return convert<Costs>(best);
}

void print_header(const char* path, const Costs& costs) {
  std::stringstream file;
  file << std::ifstream(path).rdbuf();
  std::string rest = file.str();
  std::smatch match;
  for (const double value : convert<Values>(costs)) {
    std::regex_search(rest, match, std::regex("= [0-9.e-]+"));
    std::cout << match.prefix() << "= " << value;
    rest = match.suffix();
  }
  std::cout << rest;
}

// A line for each timing: its problem's index, whether the planner would correct its estimate, its
// time, that estimate, and its features.
void write_features(const char* path, const std::vector<Case>& cases, const Costs& costs) {
  std::ofstream file(path);
  for (size_t index = 0; index < cases.size(); ++index) {
    const auto& [device, problem, timings] = cases[index];
    std::vector<double> all;
    for (const auto* base : all_plans()) {
      const Plan& plan = *static_cast<const Plan*>(base);
      if (plan.find_objection(problem, device) || !plan.estimate(problem, device)) continue;
      all.push_back(
          estimate_microseconds(plan, list_scenarios(plan, problem, device), device, costs));
    }
    std::sort(all.begin(), all.end());
    const double cutoff = all[std::min(all.size(), fp8::gemm::kCorrectedPlans) - 1];
    for (const auto& [plan, scenarios, microseconds] : timings) {
      const double estimate = estimate_microseconds(*plan, scenarios, device, costs);
      file << index << ' ' << (estimate <= cutoff) << ' ' << microseconds << ' ' << estimate;
      for (const float value : list_features(*plan, scenarios, device, costs)) file << ' ' << value;
      file << '\n';
    }
  }
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 4) return std::cerr << "usage: fit COSTS_HEADER STEPS FEATURES < SWEEPS\n", 2;
  const std::vector<Case> cases = read_cases(std::cin);
  std::vector<Case> fitted, held_out;
  for (size_t i = 0; i < cases.size(); ++i) (i % 5 == 4 ? held_out : fitted).push_back(cases[i]);
  const auto report = [&](const char* when, const Costs& costs) {
    std::cerr << when << ", the planner has " << std::exp(-score(fitted, costs).regret)
              << " of the best speed on " << fitted.size() << " problems, and "
              << std::exp(-score(held_out, costs).regret) << " on the other " << held_out.size()
              << '\n';
  };
  report("Before", {});
  const Costs costs = fit(fitted, std::stoi(arguments[2]));
  report("After", costs);
  print_header(arguments[1], costs);
  write_features(arguments[3], cases, costs);
}
