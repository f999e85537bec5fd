//! One model on the Hugging Face hub, and its place in the cache that the hub's clients share.
//!
//! A file of one commit never changes, so it is fetched only if `snapshots/COMMIT/FILE` is missing.
//! The hf-hub crate would do this, but it needs either an async runtime, or headers that mirrors
//! leave out and a dependency under the MPL.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use tempfile::NamedTempFile;
use ureq::{Agent, AgentBuilder, RedirectAuthHeaders, Response};

use super::progress;
use crate::Result;
use crate::error::{Context, bail};
use crate::files::CONFIG_LIMIT;

const ENDPOINT: &str = "https://huggingface.co";
const LATEST: &str = "refs/main";
const TIMEOUT: Duration = Duration::from_secs(60);
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');

pub struct Repository<'a> {
    name: &'a str,
    folder: PathBuf,
    endpoint: String,
    token: Option<String>,
    agent: Agent,
}

/// The files of the latest commit.
pub struct Listing {
    pub commit: String,
    pub files: Vec<String>,
}

impl<'a> Repository<'a> {
    pub fn new(name: &'a str) -> Result<Self> {
        let user_cache = (variable("XDG_CACHE_HOME").map(PathBuf::from))
            .or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = variable("HF_HOME").map(PathBuf::from);
        let Some(home) = home.or(user_cache.map(|cache| cache.join("huggingface"))) else {
            bail!("there is no home folder for the cache; set HF_HOME");
        };
        let cache = variable("HF_HUB_CACHE").map_or(home.join("hub"), PathBuf::from);
        let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(home.join("token")).ok());
        let endpoint = variable("HF_ENDPOINT").unwrap_or(ENDPOINT.to_owned());
        let agent = AgentBuilder::new()
            .try_proxy_from_env(true)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(TIMEOUT)
            .timeout_read(TIMEOUT);
        Ok(Self {
            name,
            folder: cache.join(format!("models--{}", name.replace('/', "--"))),
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            // A token that HTTP does not allow is dropped, since the error would print it.
            token: (token.map(|token| token.trim().to_owned())).filter(|token| is_word(token)),
            agent: agent.build(),
        })
    }

    pub fn list(&self) -> Result<Listing> {
        let response = self.get(&format!("api/models/{}/revision/main", self.name))?;
        let body = io::BufReader::new(response.into_reader().take(CONFIG_LIMIT));
        let info: Value = serde_json::from_reader(body).about("the hub's answer")?;
        let Some(commit) = info["sha"].as_str().filter(|commit| is_commit(commit)) else {
            bail!("the hub's answer names no commit");
        };
        let siblings = info["siblings"].as_array().into_iter().flatten();
        let files = siblings.filter_map(|file| file["rfilename"].as_str());
        Ok(Listing {
            commit: commit.to_owned(),
            files: files.map(str::to_owned).collect(),
        })
    }

    /// Puts `file`, a plain name, in the cache if it is not there.
    pub fn fetch(&self, commit: &str, file: &str) -> Result<()> {
        let path = self.snapshot(commit).join(file);
        if path.is_file() {
            return Ok(());
        }
        let file = utf8_percent_encode(file, ESCAPED);
        let response = self.get(&format!("{}/resolve/{commit}/{file}", self.name))?;
        let size = (response.header("content-length")).and_then(|size| size.parse().ok());
        let body = progress(size.unwrap_or(0)).wrap_read(response.into_reader());
        write_whole(&path, body).in_file(&path)
    }

    /// Records that `commit` has been fetched, and gives its folder.
    pub fn set_latest(&self, commit: &str) -> Result<PathBuf> {
        if self.cached() != Some(self.snapshot(commit)) {
            let path = self.folder.join(LATEST);
            write_whole(&path, commit.as_bytes()).in_file(&path)?;
        }
        Ok(self.snapshot(commit))
    }

    /// The folder of the commit that was fetched last.
    pub fn cached(&self) -> Option<PathBuf> {
        let commit = fs::read_to_string(self.folder.join(LATEST)).ok()?;
        is_commit(commit.trim()).then(|| self.snapshot(commit.trim()))
    }

    fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    fn get(&self, path: &str) -> Result<Response> {
        let mut request = self.agent.get(&format!("{}/{path}", self.endpoint));
        if let Some(token) = &self.token {
            request = request.set("authorization", &format!("Bearer {token}"));
        }
        request.call().map_err(crate::Error::new)
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_word(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic())
}

/// A commit becomes the name of a folder, so it must be a hash and never a path.
fn is_commit(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// The file appears whole or not at all, also if several processes write it.
fn write_whole(path: &Path, mut contents: impl Read) -> io::Result<()> {
    let folder = path.with_file_name("");
    fs::create_dir_all(&folder)?;
    let mut file: NamedTempFile = tempfile::Builder::new()
        .prefix(".fp8-partial-")
        .make_in(folder, |path| fs::File::create_new(path))?;
    io::copy(&mut contents, &mut file)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}
