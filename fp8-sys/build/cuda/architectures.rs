//! The GPU architectures to compile for, from `FP8_CUDA_ARCHS`.

use std::collections::BTreeSet;
use std::path::Path;

use super::{Result, setting, sources};

const AMPERE: u32 = 80;
const HOPPER: u32 = 90;
/// Machine code for other GPUs would add minutes, so their drivers compile PTX.
const DEFAULT: &str = "90a,80-virtual,89-virtual";
const ALL: &str = "80,86,89,90a,100,120,80-virtual,89-virtual";

pub struct Architectures {
    pub machine_code: BTreeSet<u32>,
    pub ptx: BTreeSet<u32>,
}

impl Architectures {
    pub fn from_environment() -> Result<Self> {
        let list = setting("FP8_CUDA_ARCHS").unwrap_or_else(|| DEFAULT.into());
        let list = list.to_string_lossy();
        Self::parse(if list == "all" { ALL } else { &list }).ok_or_else(|| {
            format!(
                "FP8_CUDA_ARCHS must be `all`, or list compute capabilities from 80 (Ampere) on, \
                 as in `86,89`, but it is `{list}`; `80-virtual` and `89-virtual` ask for PTX"
            )
            .into()
        })
    }

    /// Takes the spellings of CMake, nvcc and PyTorch: `89`, `sm_89` and `8.9`.
    fn parse(list: &str) -> Option<Self> {
        let (mut machine_code, mut ptx) = (BTreeSet::new(), BTreeSet::new());
        for entry in list.split([',', ';', ' ']).filter(|one| !one.is_empty()) {
            let entry = entry.replace('.', "");
            match entry.trim_start_matches("sm_").trim_end_matches("-real") {
                "80-virtual" => ptx.insert(AMPERE),
                "89-virtual" => ptx.insert(89),
                "90a" => machine_code.insert(HOPPER),
                number => machine_code.insert(number.parse().ok().filter(|&n| n >= AMPERE)?),
            };
        }
        (machine_code.len() + ptx.len() > 0).then_some(Self { machine_code, ptx })
    }

    /// Those that a unit is compiled for. Hopper has a family of GEMM kernels, and all other GPUs
    /// share one.
    pub fn of(&self, unit: &Path) -> Self {
        let (mut machine_code, mut ptx) = (self.machine_code.clone(), self.ptx.clone());
        match sources::family(unit) {
            Some("sm90") => {
                machine_code.retain(|&code| code == HOPPER);
                ptx.clear();
            }
            Some(_) => machine_code.retain(|&code| code != HOPPER),
            // Memory bounds the other kernels, so a second PTX would not repay its compile time.
            None => ptx = ptx.into_iter().take(1).collect(),
        }
        Self { machine_code, ptx }
    }

    pub fn is_empty(&self) -> bool {
        self.machine_code.is_empty() && self.ptx.is_empty()
    }

    /// The macros that tell `gemm/plan.cpp` which families there are.
    pub fn family_flags(&self) -> impl Iterator<Item = String> {
        sources::FAMILIES.into_iter().map(|family| {
            let is_built = !self.of(&sources::family_dir(family)).is_empty();
            format!("-DFP8_HAS_{}={}", family.to_uppercase(), u8::from(is_built))
        })
    }

    pub fn nvcc_flags(&self) -> impl Iterator<Item = String> {
        let machine_code = self.machine_code.iter().map(|&code| {
            // wgmma and setmaxnreg exist only in the architecture-specific target.
            let suffix = if code == HOPPER { "a" } else { "" };
            format!("-gencode=arch=compute_{code}{suffix},code=sm_{code}{suffix}")
        });
        machine_code.chain(self.ptx.iter().copied().map(ptx_flag))
    }
}

pub fn ptx_flag(architecture: u32) -> String {
    format!("-gencode=arch=compute_{architecture},code=compute_{architecture}")
}
