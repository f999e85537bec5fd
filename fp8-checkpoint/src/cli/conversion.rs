//! What `quantize` and `dequantize` share: one model is read, and another is written in its image.

use std::path::PathBuf;

use clap::Args;
use indicatif::DecimalBytes;
use serde_json::Value;

use super::{companions, hub, warn};
use crate::error::{Context, ensure, escape};
use crate::staging::resolve;
use crate::{Checkpoint, Layout, RawTensor, Result, Writer};

#[derive(Args)]
pub struct Paths {
    #[command(flatten)]
    pub source: hub::Source,
    /// The folder to write
    dst: PathBuf,
    /// Replace DST if it holds a model, and no other files than would be written
    #[arg(long)]
    force: bool,
}

impl Paths {
    pub fn writer<'a>(
        &self,
        source: &Checkpoint,
        layout: Layout,
        config: Option<Value>,
    ) -> Result<Writer<'a>> {
        self.check_destination(source).in_file(&self.dst)?;
        let mut writer = Writer::with_config(layout, config)
            .shard_bytes(usize::MAX)
            .replace(self.force);
        (writer.stem, writer.config_name) = (source.location.stem, source.location.config);
        Ok(writer)
    }

    fn check_destination(&self, source: &Checkpoint) -> Result<()> {
        let destination = resolve(&self.dst)?;
        let shards = source.shards.files.iter().map(|shard| shard.path.as_path());
        for path in shards.chain(source.folder()) {
            ensure!(
                !path.canonicalize().in_file(path)?.starts_with(&destination),
                "it holds the source, which is never changed"
            );
        }
        if let Some(folder) = source.folder().filter(|_| !self.source.src.is_file()) {
            ensure!(
                !destination.starts_with(folder.canonicalize().in_file(folder)?),
                "it is inside the source, which is never changed"
            );
        }
        ensure!(
            self.force || destination.symlink_metadata().is_err(),
            "it exists: pass --force to replace it"
        );
        Ok(())
    }

    /// Writes a shard for each of the source's, with what `add` makes of its tensors, and copies the
    /// other files. `left_out` has those that were not even fetched. Returns the sizes, and a line
    /// that lists what was left out.
    pub fn convert<'a>(
        &self,
        source: &'a Checkpoint,
        mut left_out: Vec<String>,
        mut writer: Writer<'a>,
        mut add: impl FnMut(RawTensor<'a>, &mut Writer<'a>) -> Result<()>,
    ) -> Result<(String, Option<String>)> {
        for number in 0..source.shards.files.len() {
            source
                .shards
                .in_shard(number)
                .try_for_each(|tensor| add(tensor, &mut writer))?;
            writer.end_shard();
        }
        if let Some(folder) = source.folder().filter(|_| source.config.is_some()) {
            let sorted = companions::of_folder(folder, source, &resolve(&self.dst)?)?;
            writer.copies = sorted
                .kept
                .into_iter()
                .map(|name| (name.clone(), folder.join(name)))
                .collect();
            left_out.extend(sorted.left_out);
        }
        let read: usize = source.shards.iter().map(|tensor| tensor.bytes.len()).sum();
        let [read, written] = [read, writer.bytes()].map(|bytes| DecimalBytes(bytes as u64));
        let bar = super::progress(writer.bytes());
        writer.progress = Box::new(move |bytes| bar.inc(bytes as u64));
        writer
            .write(&self.dst)?
            .iter()
            .for_each(|warning| warn(warning));
        if source.location.is_partial {
            warn("SRC is one shard, so DST is only a part of a model: name the folder for all");
        }
        left_out.sort();
        left_out.dedup();
        let line = (!left_out.is_empty())
            .then(|| escape(&format!("Files left out: {}.", left_out.join(", "))));
        Ok((format!("{read} of tensors became {written}"), line))
    }
}
