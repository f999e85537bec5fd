//! Endings of module names, by which a config can name modules whose full names depend on the loader.
//!
//! An ending is the last parts of a name, such as `self_attn.q_proj`. A part `*` stands for any number,
//! and a leading `^` makes it the whole name.

use std::collections::BTreeSet;

fn is_number(part: &str) -> bool {
    !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit())
}

/// A name with `*` for each of its numbers.
pub fn wildcard(name: &str) -> String {
    let parts = name
        .split('.')
        .map(|part| if is_number(part) { "*" } else { part });
    parts.collect::<Vec<_>>().join(".")
}

/// Whether a module lies inside one of a list of numbered blocks.
pub fn is_in_block(name: &str) -> bool {
    name.split('.')
        .skip(1)
        .collect::<Vec<_>>()
        .into_iter()
        .rev()
        .skip(1)
        .any(is_number)
}

pub fn has_ending(name: &str, ending: &str) -> bool {
    let mut parts = name.rsplit('.');
    let matches = |wanted| {
        parts
            .next()
            .is_some_and(|part| part == wanted || (wanted == "*" && is_number(part)))
    };
    ending.trim_start_matches('^').rsplit('.').all(matches)
        && !(ending.starts_with('^') && parts.next().is_some())
}

/// An ending as a pattern for Python's `re.match`.
pub fn pattern(ending: &str) -> String {
    let (start, parts) = ending
        .strip_prefix('^')
        .map_or((r"(.*\.)?", ending), |whole| ("", whole));
    let parts = parts.split('.').map(|part| match part {
        "*" => r"\d+".into(),
        _ => fancy_regex::escape(part),
    });
    format!(r"{start}{}$", parts.collect::<Vec<_>>().join(r"\."))
}

/// A set of names that is quick to search by how they start and end.
pub struct Names {
    forwards: BTreeSet<String>,
    /// Each name spelt backwards, with its numbers and with wildcards.
    backwards: BTreeSet<String>,
}

fn backwards(name: &str) -> String {
    name.chars().rev().collect()
}

fn any_starts_with(names: &BTreeSet<String>, start: String) -> bool {
    names
        .range(start.clone()..)
        .next()
        .is_some_and(|name| name.starts_with(&start))
}

impl Names {
    pub fn new<'a>(names: impl IntoIterator<Item = &'a String>) -> Self {
        let forwards: BTreeSet<_> = names.into_iter().cloned().collect();
        let forms = forwards
            .iter()
            .flat_map(|name| [backwards(name), backwards(&wildcard(name))]);
        Self {
            backwards: forms.collect(),
            forwards,
        }
    }

    pub fn contains(&self, name: &str) -> bool {
        self.forwards.contains(name)
    }

    /// Whether some name lies under the module `name`, or ends in its text, even inside a part.
    pub fn overlaps(&self, name: &str) -> bool {
        any_starts_with(&self.forwards, format!("{name}."))
            || any_starts_with(&self.backwards, backwards(name))
    }

    /// The shortest ending of `name` that none of these names has, with wildcards if that is possible.
    pub fn distinguish(&self, name: &str) -> String {
        let is_free = |ending: &str| {
            let reversed = backwards(ending);
            !self.backwards.contains(&reversed) && !any_starts_with(&self.backwards, reversed + ".")
        };
        let shortest = |name: &str| {
            let endings = name.rmatch_indices('.').map(|(dot, _)| &name[dot + 1..]);
            let mut endings = endings
                .chain([name])
                .filter(|ending| *ending != "*" && !is_number(ending));
            endings.find(|ending| is_free(ending)).map(str::to_owned)
        };
        (shortest(&wildcard(name)).or_else(|| shortest(name))).unwrap_or_else(|| format!("^{name}"))
    }
}
