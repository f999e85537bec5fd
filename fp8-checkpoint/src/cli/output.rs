//! Writes a model folder a piece at a time, so that no shard is ever in memory.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::mpsc::{self, SyncSender};
use std::thread::{self, JoinHandle};

use safetensors::Dtype;
use serde_json::{Value, json};

use super::Paths;
use super::staging::Staging;
use crate::error::Context;
use crate::files::{CONFIG, INDEX, MODELOPT_CONFIG, SINGLE_SHARD};
use crate::stored::Stored;
use crate::{Checkpoint, Result};

/// The size of the largest element. The data starts at a multiple of it, and tensors with larger
/// elements come first, so every tensor is aligned.
const ALIGNMENT: usize = 8;
const BUFFER_BYTES: usize = 256 << 10;

/// A tensor that will be written.
pub struct Planned {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

impl Planned {
    /// `tensor`, in `dtype`.
    pub fn like(tensor: Stored, dtype: Dtype) -> Self {
        let (name, shape) = (tensor.name.to_owned(), tensor.shape.to_vec());
        Self { name, dtype, shape }
    }

    fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.bitsize() / 8
    }
}

/// A safetensors file whose header is written, and whose tensors may come in any order.
pub struct ShardWriter {
    file: BufWriter<File>,
    starts: BTreeMap<String, u64>,
    /// Wakes the thread that sends what is written to the disk while the next tensor is made.
    wake: SyncSender<()>,
    syncer: JoinHandle<io::Result<()>>,
}

impl ShardWriter {
    fn create(path: &Path, mut tensors: Vec<Planned>) -> io::Result<Self> {
        tensors.sort_by_key(|tensor| Reverse(tensor.dtype.bitsize()));
        let mut header = json!({"__metadata__": {"format": "pt"}});
        let (mut starts, mut end) = (BTreeMap::new(), 0);
        for tensor in tensors {
            let offsets = [end, end + tensor.bytes()];
            header[&tensor.name] =
                json!({"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets});
            starts.insert(tensor.name, end as u64);
            end = offsets[1];
        }
        let mut header = header.to_string().into_bytes();
        header.resize(header.len().next_multiple_of(ALIGNMENT), b' ');
        let mut file = BufWriter::with_capacity(BUFFER_BYTES, File::create(path)?);
        file.write_all(&(header.len() as u64).to_le_bytes())?;
        file.write_all(&header)?;
        let data_start = file.stream_position()?;
        starts.values_mut().for_each(|start| *start += data_start);
        let ((wake, wakes), handle) = (mpsc::sync_channel(1), file.get_ref().try_clone()?);
        let sync = move || wakes.iter().try_for_each(|()| handle.sync_data());
        let syncer = thread::Builder::new().spawn(sync)?;
        Ok(Self {
            file,
            starts,
            wake,
            syncer,
        })
    }

    /// Moves to the start of a planned tensor.
    pub fn start(&mut self, name: &str) -> Result<()> {
        // If this fails, the thread is already due to run, or has an error for `finish`.
        let _ = self.wake.try_send(());
        self.file
            .seek(SeekFrom::Start(self.starts[name]))
            .about("cannot write")?;
        Ok(())
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).about("cannot write")
    }

    /// Some file systems report a full disk only when they are made to sync.
    fn finish(self) -> io::Result<()> {
        drop(self.wake);
        self.syncer.join().expect("syncing does not panic")?;
        self.file.into_inner()?.sync_all()
    }
}

/// Turns each tensor of one model into none, one or several of another.
pub trait Conversion {
    fn plan(&self, tensor: Stored) -> Vec<Planned>;

    /// Writes all that [`plan`](Self::plan) gave for `tensor`.
    fn write(&mut self, tensor: Stored, shard: &mut ShardWriter) -> Result<()>;
}

/// Writes one shard for each of the source's, and returns a line that gives the sizes.
pub fn convert(
    source: &Checkpoint,
    paths: &Paths,
    config: Option<&Value>,
    conversion: &mut impl Conversion,
) -> Result<String> {
    let staging = Staging::new(paths, source)?;
    let (folder, count) = (staging.folder(), source.shards.files.len());
    let mut shards = vec![Vec::new(); count];
    source
        .shards
        .iter()
        .for_each(|tensor| shards[tensor.shard].push(tensor));
    let read: usize = shards
        .iter()
        .flatten()
        .map(|tensor| tensor.bytes.len())
        .sum();
    let bar = super::progress(read);

    let (mut written, mut weight_map) = (0, BTreeMap::new());
    for (number, tensors) in (1..).zip(shards) {
        let name = match count {
            1 => SINGLE_SHARD.to_owned(),
            _ => format!("model-{number:05}-of-{count:05}.safetensors"),
        };
        let planned: Vec<_> = tensors
            .iter()
            .flat_map(|&tensor| conversion.plan(tensor))
            .collect();
        written += planned.iter().map(Planned::bytes).sum::<usize>();
        weight_map.extend(
            planned
                .iter()
                .map(|tensor| (tensor.name.clone(), name.clone())),
        );
        let shown = paths.dst.join(&name);
        let mut shard = ShardWriter::create(&folder.join(name), planned).in_file(&shown)?;
        for tensor in tensors {
            let subject = format_args!("making {}", shown.display());
            conversion.write(tensor, &mut shard).about(subject)?;
            bar.inc(tensor.bytes.len() as u64);
        }
        shard.finish().in_file(&shown)?;
    }

    if count > 1 {
        let index = json!({"metadata": {"total_size": written}, "weight_map": weight_map});
        write_json(&folder.join(INDEX), &index)?;
    }
    if let Some(config) = config {
        write_json(&folder.join(CONFIG), config)?;
    }
    if let Some(from) = source.folder().filter(|_| source.config.is_some()) {
        copy_companions(from, &folder)?;
    }
    staging.commit()?;
    if paths.src.is_file()
        && source
            .folder()
            .is_some_and(|from| from.join(INDEX).exists())
    {
        super::warn("SRC is one shard, so DST is only a part of a model: name the folder for all");
    }
    let [read, written] = [read, written].map(|bytes| indicatif::DecimalBytes(bytes as u64));
    Ok(format!("{read} of tensors became {written}"))
}

fn write_json(path: &Path, value: &Value) -> Result<()> {
    write_file(path, format!("{value:#}\n").as_bytes())
}

fn write_file(path: &Path, mut contents: impl io::Read) -> Result<()> {
    let mut file = File::create(path).in_file(path)?;
    io::copy(&mut contents, &mut file)
        .and_then(|_| file.sync_all())
        .in_file(path)
}

/// Whether a file goes with a model whatever its dtype: its tokenizer, templates, code and licence.
pub fn is_companion(name: &str) -> bool {
    const ENDINGS: [&str; 6] = [".json", ".txt", ".model", ".tiktoken", ".jinja", ".py"];
    let describes_weights =
        [CONFIG, MODELOPT_CONFIG].contains(&name) || name.ends_with(".index.json");
    let is_legal = name.starts_with("LICENSE") || name.starts_with("NOTICE");
    is_legal || (!describes_weights && ENDINGS.iter().any(|ending| name.ends_with(ending)))
}

fn copy_companions(from: &Path, to: &Path) -> Result<()> {
    for entry in fs::read_dir(from).in_file(from)? {
        let name = entry.in_file(from)?.file_name();
        let path = from.join(&name);
        if name.to_str().is_some_and(is_companion) && path.is_file() {
            write_file(&to.join(name), File::open(&path).in_file(&path)?)?;
        }
    }
    Ok(())
}
