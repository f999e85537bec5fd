//! How transformers loads each architecture, from the facts that `checks/facts.py` derives.
//!
//! `architectures.json` has `plain_names`, a pattern for the layers that are never quantized; `rules`,
//! which are lists of `[operation, pattern, targets]` for a tensor's name; and for each model type:
//!
//! | field | meaning |
//! |---|---|
//! | `prefix` | The name of the base model inside a model with a head. The loader adds or removes it |
//! | `renames` | For each class that differs, the `[scope, index into rules]` that it applies in turn |
//! | `parts` | The types of the nested configs that those renames cover |
//! | `plain` | [Endings](crate::names) of modules that are tied, or are not linear layers |
//! | `plain_in_fp8` | Endings of modules that the `fp8` layout does not replace, or breaks by replacing |
//! | `projections` | Endings of linear layers that are named like embeddings, such as those of image patches |
//! | `conv1d` | The last parts of the names of its `Conv1D` layers, whose weights are `[K, N]` |
//! | `transposed` | Its stacks of experts are `[E, K, N]` |
//! | `unstacks` | Under compressed-tensors, its experts become linear layers of their own |
//! | `unverified` | Its renames cannot be written as patterns |

use std::collections::BTreeSet;
use std::sync::LazyLock;

use fancy_regex::Regex;
use fp8_ops::Granularity;
use serde_json::Value;

use crate::error::{bail, ensure};
use crate::names::has_ending;
use crate::{Layout, Result};

static FACTS: LazyLock<Value> = LazyLock::new(|| {
    serde_json::from_str(include_str!("architectures.json")).expect("the facts are JSON")
});

/// What the loader does to a tensor beside renaming it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    Rename,
    /// It transposes a stack of experts that does not have the shape that it wants.
    Orient,
    /// It stacks the tensor with those of the other experts.
    Stack,
    /// It splits, joins or permutes rows, so that only a scale for each row stays right.
    Rows,
    Other,
}

#[derive(Clone)]
struct Rule {
    /// The rule sees only the names under this module, and only what follows it.
    scope: Option<&'static str>,
    operation: Operation,
    pattern: Regex,
    targets: Vec<&'static str>,
}

/// Where a tensor of the files ends up.
pub struct Destination {
    /// Every name that its module may have, in the files and in any class that loads them.
    pub modules: BTreeSet<String>,
    /// Its name in the model type's usual class.
    pub tensor: String,
    pub operation: Operation,
    /// Whether a rule renames it by its full name, and so leaves its scales behind.
    pub loses_scales: bool,
}

/// The facts of a model's type, and of the types of the configs nested in it.
pub struct Architecture {
    own: &'static Value,
    all: Vec<&'static Value>,
    classes: Vec<Vec<Rule>>,
    plain_names: Regex,
    /// Describes the part of the model that there are no facts for.
    pub unverified: Option<String>,
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn strings(value: &Value) -> impl Iterator<Item = &str> {
    items(value).filter_map(Value::as_str)
}

/// The `model_type` of a config, and of all that are nested in it.
fn model_types(config: &Value) -> Vec<&str> {
    let nested = config.as_object().into_iter().flatten();
    let own = config["model_type"]
        .as_str()
        .filter(|name| !name.is_empty());
    own.into_iter()
        .chain(nested.flat_map(|(_, value)| model_types(value)))
        .collect()
}

pub fn stacks_are_transposed(config: &Value) -> bool {
    model_types(config)
        .iter()
        .any(|name| FACTS["types"][name]["transposed"] == true)
}

/// Whether a model with this config has `module` as a `Conv1D`.
pub fn is_conv1d(config: &Value, module: &str) -> bool {
    lists(own_facts(config), "conv1d", module)
}

fn own_facts(config: &Value) -> &'static Value {
    &FACTS["types"][config["model_type"].as_str().unwrap_or_default()]
}

/// Whether one of the endings in a field of `facts` is that of `module`.
fn lists(facts: &Value, field: &str, module: &str) -> bool {
    strings(&facts[field]).any(|ending| has_ending(module, ending))
}

/// The rules of one class. Those of a nested model whose place is not known apply anywhere in a name.
fn rules(renames: &'static Value, anywhere: bool) -> Vec<Rule> {
    let groups = items(renames).filter_map(|entry| {
        Some((
            entry[0].as_str(),
            &FACTS["rules"][entry[1].as_u64()? as usize],
        ))
    });
    let rule = |scope: Option<&'static str>, rule: &'static Value| {
        let pattern = rule[1].as_str().unwrap_or_default();
        let pattern = match pattern.strip_prefix('^') {
            Some(rest) if anywhere => &format!("(?<![^.]){rest}"),
            _ => pattern,
        };
        Rule {
            scope: scope.filter(|_| !anywhere),
            operation: match rule[0].as_str() {
                Some("rename") => Operation::Rename,
                Some("orient") => Operation::Orient,
                Some("stack") => Operation::Stack,
                Some("rows") => Operation::Rows,
                _ => Operation::Other,
            },
            pattern: Regex::new(pattern).expect("a test compiles every rule"),
            targets: strings(&rule[2]).collect(),
        }
    };
    groups
        .flat_map(|(scope, group)| items(group).map(move |entry| rule(scope, entry)))
        .collect()
}

impl Architecture {
    pub fn of(config: &Value) -> Self {
        let (types, facts) = (model_types(config), |name: &str| &FACTS["types"][name]);
        let own = own_facts(config);
        let mut classes: Vec<_> = items(&own["renames"])
            .map(|class| rules(class, false))
            .collect();
        if classes.is_empty() {
            classes.push(Vec::new());
        }
        let is_usual = |name: &str| {
            config["model_type"] == name || strings(&own["parts"]).any(|part| part == name)
        };
        for name in types.iter().filter(|name| !is_usual(name)) {
            classes.push([classes[0].clone(), rules(&facts(name)["renames"][0], true)].concat());
        }
        // A type such as `siglip_text_model` has no entry, but that of a whole model covers it.
        let is_covered = |name: &str| {
            is_usual(name) && own.is_object()
                || types
                    .iter()
                    .any(|outer| strings(&facts(outer)["parts"]).any(|part| part == name))
        };
        let is_unknown = |name: &&&str| {
            facts(name)["unverified"] == true || !(facts(name).is_object() || is_covered(name))
        };
        let unverified = match config["model_type"].is_string() {
            true => types
                .iter()
                .find(is_unknown)
                .map(|name| format!("the architecture `{name}`")),
            false => Some("a model with no `model_type` in its config".to_owned()),
        };
        let plain_names = FACTS["plain_names"].as_str().unwrap_or_default();
        Self {
            own,
            all: types.iter().map(|name| facts(name)).collect(),
            classes,
            plain_names: Regex::new(plain_names).expect("the pattern is valid"),
            unverified,
        }
    }

    #[cfg(feature = "cli")]
    pub fn has_conv1d(&self) -> bool {
        self.own["conv1d"].is_array()
    }

    pub fn is_conv1d(&self, module: &str) -> bool {
        lists(self.own, "conv1d", module)
    }

    /// Whether the loader takes experts only as layers of their own, quantized or not.
    pub fn unstacks(&self, layout: Layout) -> bool {
        layout == Layout::CompressedTensors
            && self.all.iter().any(|facts| facts["unstacks"] == true)
    }

    fn prefix(&self) -> Option<String> {
        self.own["prefix"]
            .as_str()
            .map(|prefix| format!("{prefix}."))
    }

    /// The endings of the modules that must not be quantized, whether the files hold them or not.
    pub fn plain_endings(&self, layout: Layout) -> impl Iterator<Item = &'static str> {
        let keys = ["plain", "plain_in_fp8"]
            .into_iter()
            .take(if layout == Layout::Fp8 { 2 } else { 1 });
        keys.flat_map(|key| self.all.iter().flat_map(move |facts| strings(&facts[key])))
            .filter(move |ending| layout == Layout::Fp8 || !self.is_conv1d(ending))
    }

    /// Applies a rule to a name, and gives one name for each of its targets.
    fn apply(&self, rule: &Rule, name: &str) -> Option<Vec<String>> {
        let mut rest = name;
        if let Some(scope) = rule.scope {
            let inside = |name| match scope {
                "" => Some(name),
                _ => str::strip_prefix(name, scope)?.strip_prefix('.'),
            };
            let bare = self.prefix().and_then(|prefix| name.strip_prefix(&prefix));
            rest = bare.and_then(inside).or(inside(name))?;
        }
        let found = rule.pattern.captures(rest).ok()??;
        let (whole, group) = (
            found.get(0)?,
            found.get(1).map_or("", |group| group.as_str()),
        );
        let (before, after) = (
            &name[..name.len() - rest.len() + whole.start()],
            &rest[whole.end()..],
        );
        let rename = |target: &&str| format!("{before}{}{after}", target.replace(r"\1", group));
        Some(rule.targets.iter().map(rename).collect())
    }

    /// As the loader does, applies every plain rename, and then the first rule that does more.
    fn rename(&self, rules: &[Rule], name: &str) -> (Vec<String>, Operation) {
        let of_kind = |plain| {
            rules
                .iter()
                .filter(move |rule| (rule.operation == Operation::Rename) == plain)
        };
        let name = of_kind(true).fold(name.to_owned(), |name, rule| {
            self.apply(rule, &name)
                .map_or(name, |mut names| names.swap_remove(0))
        });
        let converted =
            of_kind(false).find_map(|rule| Some((self.apply(rule, &name)?, rule.operation)));
        converted.unwrap_or((vec![name], Operation::Rename))
    }

    pub fn destination(&self, tensor: &str) -> Destination {
        let renamed: Vec<_> = self
            .classes
            .iter()
            .map(|rules| self.rename(rules, tensor))
            .collect();
        let mut operations = renamed.iter().map(|&(_, operation)| operation);
        let operation = operations
            .find(|&found| found != Operation::Rename)
            .unwrap_or(Operation::Rename);
        let names = renamed
            .iter()
            .flat_map(|(names, _)| names)
            .map(String::as_str);
        let mut modules = BTreeSet::new();
        for name in names.chain([tensor]) {
            let module = name.rsplit_once('.').map_or(name, |(module, _)| module);
            if let Some(prefix) = self.prefix() {
                modules.insert(
                    module
                        .strip_prefix(&prefix)
                        .map_or_else(|| prefix.clone() + module, str::to_owned),
                );
            }
            modules.insert(module.to_owned());
            // vLLM and SGLang look up a layer's experts by these names, whatever the files call them.
            if operation == Operation::Stack && has_ending(module, "experts") {
                modules.extend(
                    ["gate_proj", "up_proj", "down_proj"].map(|last| format!("{module}.0.{last}")),
                );
            }
        }
        let scales = format!("{tensor}_scale");
        let tensor = renamed[0].0[0].clone();
        let loses_scales = operation == Operation::Rename
            && self.rename(&self.classes[0], &scales).0[0] != format!("{tensor}_scale");
        Destination {
            modules,
            tensor,
            operation,
            loses_scales,
        }
    }

    /// Refuses the models that transformers fails on because they have a quantization config at all.
    pub fn check_loadable<'a>(
        &self,
        layout: Layout,
        layers: impl Iterator<Item = &'a Destination> + Clone,
        tensors: &BTreeSet<String>,
    ) -> Result<()> {
        // It cannot prepare to cut a `weight` in parts, unless the model has a scale for the first part.
        let cuts = |rule: &&Rule| {
            rule.targets.len() > 1 && rule.pattern.as_str().ends_with(r".weight(?!\w)")
        };
        for target in self.classes[0]
            .iter()
            .filter(cuts)
            .map(|rule| rule.targets[0])
        {
            ensure!(
                layout != Layout::Fp8
                    && target.ends_with(".weight")
                    && layers.clone().any(|layer| layer.tensor.ends_with(target)),
                Unsupported,
                "transformers fails on this architecture with any quantization config, unless that is \
                 compressed-tensors' and the model has an FP8 linear layer `{target}`"
            );
        }
        let is_lost =
            |name: &&String| name.ends_with(".scale") && self.destination(name).tensor != **name;
        match tensors
            .iter()
            .filter(|_| layout == Layout::Fp8)
            .find(is_lost)
        {
            Some(name) => bail!(
                Unsupported,
                "in the fp8 layout, transformers takes `{name}` for an FP8 scale and loses it: use compressed-tensors"
            ),
            None => Ok(()),
        }
    }

    /// What this weight is, if the loader would not read it rightly as FP8.
    pub fn obstacle(
        &self,
        found: &Destination,
        layout: Layout,
        is_stack: bool,
    ) -> Option<&'static str> {
        let modules = || found.modules.iter();
        let is_listed = |layout| {
            self.plain_endings(layout)
                .any(|ending| modules().any(|name| has_ending(name, ending)))
        };
        let is_projection = layout == Layout::CompressedTensors
            && modules().any(|name| lists(self.own, "projections", name));
        if !is_projection && modules().any(|name| self.plain_names.is_match(name).unwrap_or(true)) {
            Some("an embedding, a norm, a router or a head")
        } else if is_listed(Layout::CompressedTensors) {
            Some("tied, transposed, or not a linear layer")
        } else if is_stack
            && (!found.is_experts()
                || self
                    .plain_endings(Layout::Fp8)
                    .any(|ending| has_ending(found.module(), ending)))
        {
            Some("a stack that transformers has no FP8 form of")
        } else if is_stack && layout != Layout::Fp8 {
            Some("a stack that transformers takes only in the fp8 layout")
        } else if is_listed(layout) {
            Some("a layer that transformers takes only in compressed-tensors")
        } else {
            match found.operation {
                // The command writes a stack under the name that it will have.
                Operation::Rename if found.loses_scales && !is_stack => {
                    Some("renamed without its scales as transformers loads it")
                }
                Operation::Other => Some("rearranged by transformers as it loads"),
                Operation::Rows if layout == Layout::Fp8 => Some(
                    "split or joined by transformers, which needs compressed-tensors' row scales",
                ),
                _ => None,
            }
        }
    }
}

impl Destination {
    fn module(&self) -> &str {
        self.tensor.rsplit_once('.').unwrap_or_default().0
    }

    /// Whether it is a parameter of a module that holds all of a layer's experts.
    pub fn is_experts(&self) -> bool {
        has_ending(self.module(), "experts")
    }

    /// Whether a loader would quantize its module unless told not to.
    pub fn is_weight(&self) -> bool {
        self.tensor.ends_with(".weight") || self.is_experts()
    }

    /// Whether transformers reads this weight rightly only with a scale for each row.
    pub fn needs_row_scales(&self, layout: Layout, granularity: Granularity) -> bool {
        match (self.operation, granularity) {
            (_, Granularity::PerRow) | (Operation::Stack, Granularity::PerTensor) => false,
            (Operation::Rows | Operation::Stack, _) => layout == Layout::CompressedTensors,
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rule_compiles() {
        let types = FACTS["types"].as_object().unwrap();
        let classes = types.values().flat_map(|facts| items(&facts["renames"]));
        let mut seen = BTreeSet::new();
        let distinct = classes.filter(|class| {
            items(class).fold(false, |new, entry| seen.insert(entry[1].as_u64()) | new)
        });
        let count: usize = distinct
            .map(|class| rules(class, true).len() + rules(class, false).len())
            .sum();
        assert!(count > 1000, "{count} rules");
    }
}
