//! Makes models, and runs the command on them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use fp8_checkpoint::{Checkpoint, Weight};
use fp8_ops::{DType, Device, Format, bf16, dequantize_as};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;

pub const CPU: Device = Device::cpu();
pub const SHARD: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";

#[derive(Clone, Default)]
pub struct Model {
    pub config: Value,
    pub tensors: BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>,
}

/// Finite E4M3 codes, with no period that divides a row.
pub fn code(index: usize) -> u8 {
    (index % 113) as u8 | ((index % 3 == 1) as u8) << 7
}

/// Distinct scales that bf16 and f16 hold exactly.
pub fn scale(index: usize) -> f32 {
    (index % 251 + 1) as f32 / 64.0
}

/// The real values of a layer from [`Model::layer`], whose scales cover `block`.
pub fn expected([rows, cols]: [usize; 2], block: [usize; 2]) -> Vec<f32> {
    let value = |i: usize| {
        let index = i / cols / block[0] * cols.div_ceil(block[1]) + i % cols / block[1];
        Format::E4M3.decode(code(i)) * scale(index)
    };
    (0..rows * cols).map(value).collect()
}

pub fn values(weight: &Weight) -> Vec<f32> {
    dequantize_as(&weight.tensor, DType::F32)
        .unwrap()
        .to_vec()
        .unwrap()
}

pub fn compressed_tensors(strategy: &str) -> Value {
    let weights = json!({"type": "float", "num_bits": 8, "strategy": strategy, "block_structure": [128, 128]});
    json!({
        "quant_method": "compressed-tensors",
        "config_groups": {"g": {"targets": ["Linear"], "weights": weights}},
    })
}

impl Model {
    pub fn new(quantization: Value) -> Self {
        let config = json!({"quantization_config": quantization});
        Self {
            config,
            ..Self::default()
        }
    }

    /// A bf16 model with two linear layers, and one of each kind that must be left alone.
    pub fn plain() -> Self {
        let mut random = fastrand::Rng::with_seed(1);
        let tensors: [(&str, &[usize]); 5] = [
            ("model.embed_tokens", &[9, 200]),
            ("model.norm", &[200]),
            ("model.mlp.gate", &[4, 200]),
            ("model.mlp.gate_proj", &[131, 200]),
            ("model.mlp.down_proj", &[200, 131]),
        ];
        let config = json!({"model_type": "llama", "torch_dtype": "bfloat16"});
        tensors.iter().fold(
            Self {
                config,
                ..Self::default()
            },
            |model, (name, shape)| {
                model.floats(&format!("{name}.weight"), Dtype::BF16, shape, |_| {
                    random.f32() - 0.5
                })
            },
        )
    }

    pub fn bytes(mut self, name: &str, dtype: Dtype, shape: &[usize], bytes: Vec<u8>) -> Self {
        self.tensors
            .insert(name.to_owned(), (dtype, shape.to_vec(), bytes));
        self
    }

    pub fn floats(
        self,
        name: &str,
        dtype: Dtype,
        shape: &[usize],
        value: impl FnMut(usize) -> f32,
    ) -> Self {
        let encode = |value: f32| match dtype {
            Dtype::BF16 => bf16::from_f32(value).to_le_bytes().to_vec(),
            Dtype::F16 => fp8_ops::f16::from_f32(value).to_le_bytes().to_vec(),
            _ => value.to_le_bytes().to_vec(),
        };
        let bytes = (0..shape.iter().product())
            .map(value)
            .flat_map(encode)
            .collect();
        self.bytes(name, dtype, shape, bytes)
    }

    pub fn fp8(self, name: &str, shape: &[usize]) -> Self {
        let codes = (0..shape.iter().product()).map(code).collect();
        self.bytes(name, Dtype::F8_E4M3, shape, codes)
    }

    pub fn codes(self, name: &str, shape: [usize; 2]) -> Self {
        self.fp8(&format!("{name}.weight"), &shape)
    }

    /// A plain f32 model of this type, with a 128×128 weight for each of `layers`.
    pub fn of_type(model_type: &str, layers: &[&str]) -> Self {
        let config = json!({"model_type": model_type, "hidden_size": 128});
        layers.iter().fold(
            Self {
                config,
                ..Self::default()
            },
            |model, name| model.floats(&format!("{name}.weight"), Dtype::F32, &[128, 128], scale),
        )
    }

    pub fn layer(self, name: &str, shape: [usize; 2], scales: &[usize]) -> Self {
        self.codes(name, shape)
            .floats(&format!("{name}.weight_scale"), Dtype::F32, scales, scale)
    }

    /// A 2:4 layer `s` of 1×8, which is `[1, 0, 2, 0, 0, 0, 3, 4]` under the right mask.
    pub fn sparse(mask: u8) -> Self {
        let mut config = compressed_tensors("tensor");
        config["sparsity_config"] = json!({"format": "sparse-24-bitmask"});
        Self::new(config)
            .bytes(
                "s.compressed",
                Dtype::F8_E4M3,
                &[1, 4],
                vec![0x38, 0x40, 0x44, 0x48],
            )
            .bytes("s.bitmask", Dtype::U8, &[1, 1], vec![mask])
            .bytes(
                "s.shape",
                Dtype::I64,
                &[2, 1],
                [1_i64, 8].map(i64::to_le_bytes).concat(),
            )
            .floats("s.weight_scale", Dtype::F32, &[1], |_| 1.0)
    }

    pub fn save(&self) -> Saved {
        self.save_in(1)
    }

    /// Deals the tensors out in turn, which parts each weight from its scale.
    pub fn save_in(&self, shards: usize) -> Saved {
        let saved = Saved(tempfile::tempdir().unwrap());
        fs::create_dir(saved.src()).unwrap();
        let mut weight_map = BTreeMap::new();
        for shard in 0..shards {
            let file = if shards == 1 {
                SHARD.to_owned()
            } else {
                format!("{shard}.safetensors")
            };
            let own = self.tensors.iter().skip(shard).step_by(shards);
            weight_map.extend(own.clone().map(|(name, _)| (name, file.clone())));
            let views = own.map(|(name, (dtype, shape, bytes))| {
                (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
            });
            saved.write(&file, safetensors::serialize(views, None).unwrap());
        }
        if shards > 1 {
            saved.write(INDEX, json!({"weight_map": weight_map}).to_string());
        }
        saved.write("config.json", format!("{:#}", self.config));
        saved
    }
}

/// A scratch folder, with a model in `src`.
pub struct Saved(TempDir);

impl Saved {
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn src(&self) -> PathBuf {
        self.path("src")
    }

    pub fn read(&self, file: &str) -> Vec<u8> {
        fs::read(self.src().join(file)).unwrap()
    }

    pub fn write(&self, file: &str, bytes: impl AsRef<[u8]>) {
        let path = self.src().join(file);
        fs::create_dir_all(path.with_file_name("")).unwrap();
        fs::write(path, bytes).unwrap();
    }

    pub fn rename(&self, from: &str, to: &str) {
        fs::rename(self.src().join(from), self.src().join(to)).unwrap();
    }

    pub fn config(&self, folder: &str) -> Value {
        let text = fs::read_to_string(self.path(folder).join("config.json"));
        text.unwrap().parse().unwrap()
    }

    /// Dequantizes `source` to f32, and returns every tensor of the result.
    #[track_caller]
    pub fn dequantized(&self, source: &str) -> BTreeMap<String, Vec<f32>> {
        self.run(&format!("dequantize {source} plain --dtype f32 --force"));
        let plain = Checkpoint::open(self.path("plain")).unwrap();
        let read = |name: &str| {
            (
                name.to_owned(),
                plain.tensor(name, &CPU).unwrap().to_vec().unwrap(),
            )
        };
        plain.tensor_names().map(read).collect()
    }

    pub fn open(&self) -> Checkpoint {
        Checkpoint::open(self.src()).unwrap()
    }

    pub fn load(&self, layer: &str) -> Weight {
        self.open().layer(layer).unwrap().load(&CPU).unwrap()
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(program());
        command
            .args(arguments.split(' '))
            // A path that does not exist could be taken for a name on the hub.
            .env("HF_HUB_OFFLINE", "1")
            .current_dir(self.0.path());
        command
    }

    /// Runs a command that must succeed, and returns what it printed.
    #[track_caller]
    pub fn run(&self, arguments: &str) -> String {
        let Output {
            status,
            stdout,
            stderr,
        } = self.command(arguments).output().unwrap();
        let printed = String::from_utf8([stdout, stderr].concat()).unwrap();
        assert!(status.success(), "{printed}");
        printed
    }

    /// Runs a command that must fail in one line, and leave nothing behind.
    #[track_caller]
    pub fn refuses(&self, arguments: &str, cause: &str) {
        let before = self.entries();
        let output = self.command(arguments).output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(1), "{message}");
        assert!(
            message.contains(cause) && message.lines().count() == 1,
            "{message}"
        );
        assert_eq!(self.entries(), before);
    }

    pub fn entries(&self) -> usize {
        self.0.path().read_dir().unwrap().count()
    }
}

/// Where cargo built the command, or where a bundle put it.
pub fn program() -> PathBuf {
    match Path::new(env!("CARGO_BIN_EXE_fp8")) {
        built if built.exists() => built.to_owned(),
        _ => std::env::current_exe()
            .unwrap()
            .with_file_name("../bin/fp8"),
    }
}
