//! Writes a shard a piece at a time, so that it is never whole in memory.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::mpsc::{self, SyncSender};
use std::thread::{self, JoinHandle};

use safetensors::Dtype;
use serde_json::json;

use crate::Result;
use crate::error::Context;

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
    pub fn new(name: &str, dtype: Dtype, shape: &[usize]) -> Self {
        let (name, shape) = (name.to_owned(), shape.to_vec());
        Self { name, dtype, shape }
    }

    pub fn bytes(&self) -> usize {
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
    pub fn create(path: &Path, mut tensors: Vec<&Planned>) -> io::Result<Self> {
        tensors.sort_by_key(|tensor| Reverse(tensor.dtype.bitsize()));
        let mut header = json!({"__metadata__": {"format": "pt"}});
        let (mut starts, mut end) = (BTreeMap::new(), 0);
        for tensor in tensors {
            let offsets = [end, end + tensor.bytes()];
            header[&tensor.name] =
                json!({"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets});
            starts.insert(tensor.name.clone(), end as u64);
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
    pub fn finish(self) -> io::Result<()> {
        drop(self.wake);
        self.syncer.join().expect("syncing does not panic")?;
        self.file.into_inner()?.sync_all()
    }
}

/// Writes and syncs the file `name` of a folder. The name may lead into subfolders.
pub fn write_file(folder: &Path, name: &str, mut contents: impl io::Read) -> Result<()> {
    let mut write = || {
        // Only below `folder`, which a signal may have just removed.
        for (slash, _) in name
            .match_indices('/')
            .filter(|(slash, _)| !folder.join(&name[..*slash]).exists())
        {
            fs::create_dir(folder.join(&name[..slash]))?;
        }
        let mut file = File::create(folder.join(name))?;
        io::copy(&mut contents, &mut file)?;
        file.sync_all()
    };
    write().about(format_args!("cannot write {name}"))
}
