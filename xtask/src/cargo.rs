//! Builds the workspace, and finds what the build made.

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::Value;
use xshell::{Shell, cmd};

/// What the tests of C and Python build. Naming the Rust tests keeps their dependencies' features
/// on, so nothing builds twice.
pub const TESTED_TARGETS: [&str; 4] = ["--lib", "--bins", "--test", "all"];

/// The same packages and features in every command, so that all share one build of the dependencies.
pub fn selection(cuda: bool) -> Vec<&'static str> {
    let mut flags = vec!["--workspace", "--exclude", "xtask"];
    flags.extend(cuda.then_some("--features=cuda"));
    flags
}

/// A target of a package, such as the `example` named `nccl`.
#[derive(PartialEq)]
pub struct Target {
    pub kind: String,
    pub name: String,
}

impl Target {
    fn parse(target: &Value) -> Self {
        Self {
            kind: text(&target["kind"][0]),
            name: text(&target["name"]),
        }
    }
}

/// A program or a shared library.
pub struct Artifact {
    pub target: Target,
    pub path: PathBuf,
}

pub struct Workspace {
    pub target_dir: PathBuf,
    pub targets: Vec<Target>,
}

impl Workspace {
    pub fn read(sh: &Shell) -> Result<Self> {
        let metadata = cmd!(sh, "cargo metadata --no-deps --format-version 1").read()?;
        let metadata: Value = serde_json::from_str(&metadata)?;
        let packages = items(&metadata["packages"]).filter(|package| package["name"] != "xtask");
        Ok(Self {
            target_dir: text(&metadata["target_directory"]).into(),
            targets: packages
                .flat_map(|p| items(&p["targets"]))
                .map(Target::parse)
                .collect(),
        })
    }
}

#[derive(Default)]
pub struct Build {
    pub artifacts: Vec<Artifact>,
    /// What build scripts have set with `rustc-env`.
    variables: HashMap<String, String>,
}

impl Build {
    pub fn new(sh: &Shell, profile: &str, cuda: bool, targets: &[&str]) -> Result<Self> {
        let selection = selection(cuda);
        Self::run(cmd!(
            sh,
            "cargo build --profile {profile} {selection...} {targets...}"
        ))
    }

    /// The C library alone, which is the same in every profile.
    pub fn kernels(sh: &Shell) -> Result<Self> {
        Self::run(cmd!(sh, "cargo build --package fp8-sys --features cuda"))
    }

    fn run(build: xshell::Cmd) -> Result<Self> {
        let mut build = std::process::Command::from(build);
        build
            .arg("--message-format=json-render-diagnostics")
            .stderr(std::process::Stdio::inherit());
        let output = build.output().context("cannot run cargo")?;
        anyhow::ensure!(output.status.success(), "the build failed");

        let mut build = Self::default();
        for message in serde_json::Deserializer::from_slice(&output.stdout).into_iter() {
            build.note(&message?);
        }
        Ok(build)
    }

    fn note(&mut self, message: &Value) {
        let variables = items(&message["env"]).map(|pair| (text(&pair[0]), text(&pair[1])));
        self.variables.extend(variables);
        let target = Target::parse(&message["target"]);
        let path = if target.kind == "cdylib" {
            &message["filenames"][0]
        } else {
            &message["executable"]
        };
        if let Some(path) = path.as_str() {
            self.artifacts.push(Artifact {
                target,
                path: path.into(),
            });
        }
    }

    pub fn artifact(&self, name: &str) -> Result<&Artifact> {
        let found = self
            .artifacts
            .iter()
            .find(|artifact| artifact.target.name == name);
        found.with_context(|| format!("the build made no `{name}`"))
    }

    pub fn variable(&self, name: &str) -> Result<&str> {
        Ok(self
            .variables
            .get(name)
            .with_context(|| format!("no build script set {name}"))?)
    }
}

fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

fn text(string: &Value) -> String {
    string.as_str().unwrap_or_default().to_owned()
}
