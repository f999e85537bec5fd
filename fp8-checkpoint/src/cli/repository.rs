//! One model on the Hugging Face hub, and its place in the cache that the hub's clients share.
//!
//! A file of one commit never changes, so it is fetched only if `snapshots/COMMIT/FILE` is missing.
//! The hf-hub crate would do this, but it fails without the ETags that mirrors leave out.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{env, thread};

use reqwest::blocking::{Client, Response};
use reqwest::header::{CONTENT_RANGE, RANGE, RETRY_AFTER};
use reqwest::{StatusCode, Url};
use serde_json::Value;

use super::{progress, warn};
use crate::error::{Context, bail, ensure};
use crate::files::stays_inside;
use crate::json::CONFIG_LIMIT;
use crate::locate::is_commit;
use crate::{Error, ErrorKind, Result};

const ENDPOINT: &str = "https://huggingface.co";
/// How long the hub may be silent.
const TIMEOUT: Duration = Duration::from_secs(60);
/// The wait before the first retry, unless the hub names one. It doubles with each further retry.
const FIRST_WAIT: Duration = Duration::from_millis(250);
const LONGEST_WAIT: Duration = Duration::from_secs(600);
const RETRIES: u32 = 5;

pub struct Repository<'a> {
    name: &'a str,
    revision: &'a str,
    folder: PathBuf,
    endpoint: Url,
    token: Option<String>,
    client: Client,
}

/// The files of a revision.
pub struct Listing {
    pub commit: String,
    pub files: Vec<String>,
}

/// Why one attempt failed.
enum Failure {
    Final(Error),
    /// Another attempt may work, after the wait that the hub asked for, if it did.
    Passing(Error, Option<Duration>),
    /// The connection broke after some of a file had arrived.
    Interrupted,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

pub fn is_offline() -> bool {
    is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE")
}

impl<'a> Repository<'a> {
    pub fn new(name: &'a str, revision: &'a str) -> Result<Self> {
        ensure!(
            stays_inside(revision),
            "--revision `{revision}` is not a branch, a tag or a commit"
        );
        let user_cache =
            path_variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let Some(home) =
            path_variable("HF_HOME").or(user_cache.map(|cache| cache.join("huggingface")))
        else {
            bail!("there is no home folder for the cache; set HF_HOME");
        };
        let cache = path_variable("HF_HUB_CACHE").or(path_variable("HUGGINGFACE_HUB_CACHE"));
        let token_path = path_variable("HF_TOKEN_PATH").unwrap_or(home.join("token"));
        let token = variable("HF_TOKEN")
            .or(variable("HUGGING_FACE_HUB_TOKEN"))
            .or_else(|| fs::read_to_string(token_path).ok());
        let endpoint = variable("HF_ENDPOINT").unwrap_or(ENDPOINT.to_owned());
        let Some(endpoint) = Url::parse(&endpoint)
            .ok()
            .filter(|url| url.scheme().starts_with("http"))
        else {
            bail!("HF_ENDPOINT is `{endpoint}`, but it must start with https:// or http://");
        };
        // This fails only if the program has chosen a provider already.
        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, but aws-lc is slow to build"
        )]
        let _ = rustls::crypto::ring::default_provider().install_default();
        // The client obeys the variables for proxies, and keeps the token from any host it is redirected to.
        let client = Client::builder()
            .timeout(TIMEOUT)
            .user_agent(concat!("fp8/", env!("CARGO_PKG_VERSION")));
        Ok(Self {
            name,
            revision,
            folder: cache
                .unwrap_or(home.join("hub"))
                .join(format!("models--{}", name.replace('/', "--"))),
            endpoint,
            token: token
                .filter(|_| !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
                .map(|token| token.trim_start_matches('\u{FEFF}').trim().to_owned())
                .filter(|token| !token.is_empty()),
            client: client.build().map_err(|error| network_error(&error))?,
        })
    }

    pub fn list(&self) -> Result<Listing> {
        let path = ["api", "models"]
            .into_iter()
            .chain(self.name.split('/'))
            .chain(["revision", self.revision]);
        // With a copy at hand, a hub that cannot be reached is not worth a wait.
        let has_copy = self.cached().is_some();
        let body = retry(|| {
            let mut body = Vec::new();
            let response = self.get(path.clone(), 0).map_err(|failure| match failure {
                Failure::Passing(error, None) if has_copy => Failure::Final(error),
                other => other,
            });
            let read = response?.take(CONFIG_LIMIT).read_to_end(&mut body);
            read.map(|_| body)
                .map_err(|error| Failure::Passing(network_error(&error), None))
        })?;
        let info: Value = serde_json::from_slice(&body).about("the hub's answer")?;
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

    /// Puts `file` in the cache if it is not there, and returns its path. What an earlier run got of
    /// it is kept under `incomplete`, and is not fetched again.
    pub fn fetch(&self, commit: &str, file: &str) -> Result<PathBuf> {
        let (path, partial) = (
            self.snapshot(commit).join(file),
            self.folder.join("incomplete").join(commit).join(file),
        );
        if path.is_file() {
            return Ok(path);
        }
        let open = |path: &Path| File::options().create(true).append(true).open(path);
        let mut output = create_parent(&partial)
            .and_then(|()| open(&partial))
            .in_file(&partial)?;
        // Another process may be fetching the same file, and may finish it while this one waits.
        output.lock().in_file(&partial)?;
        if !path.is_file() {
            let url = self
                .name
                .split('/')
                .chain(["resolve", commit])
                .chain(file.split('/'));
            retry(|| self.resume(url.clone(), &mut output))?;
            (output
                .sync_all()
                .and_then(|()| create_parent(&path))
                .and_then(|()| fs::rename(&partial, &path)))
            .in_file(&path)?;
        }
        Ok(path)
    }

    /// Fetches what `output` still lacks.
    fn resume<'p>(
        &self,
        path: impl Iterator<Item = &'p str>,
        output: &mut File,
    ) -> Result<(), Failure> {
        let held = output.seek(io::SeekFrom::End(0)).about("the cache")?;
        let mut response = self.get(path, held)?;
        // `bytes FIRST-LAST/SIZE`.
        let range = response
            .headers()
            .get(CONTENT_RANGE)
            .and_then(|range| range.to_str().ok());
        let size = range.and_then(|range| {
            range
                .strip_prefix(&format!("bytes {held}-"))?
                .split_once('/')?
                .1
                .parse()
                .ok()
        });
        let (start, size) = match (response.status(), size) {
            (StatusCode::PARTIAL_CONTENT, Some(size)) => (held, Some(size)),
            // The server ignores ranges.
            (StatusCode::OK, _) => (0, response.content_length()),
            (status, _) => {
                output.set_len(0).about("the cache")?;
                let error = Error::new(
                    ErrorKind::Io,
                    format_args!("{status} for the bytes from {held}"),
                );
                return Err(Failure::Passing(error, None));
            }
        };
        output.set_len(start).about("the cache")?;
        let bar = progress(size.unwrap_or(0) as usize).with_position(start);
        let (copied, reached) = (
            io::copy(&mut bar.wrap_read(&mut response), output),
            bar.position(),
        );
        match copied {
            Ok(_) if size.is_none_or(|size| size == reached) => Ok(()),
            Err(error) if error.raw_os_error().is_some() => {
                Ok(Err(error).about("cannot write to the cache")?)
            }
            _ if reached > held => Err(Failure::Interrupted),
            _ => Err(Failure::Passing(
                Error::new(
                    ErrorKind::Io,
                    format_args!("the connection broke after {reached} bytes"),
                ),
                None,
            )),
        }
    }

    /// Records that the revision is `commit`, and has been fetched. Returns its folder.
    pub fn record(&self, commit: &str) -> Result<PathBuf> {
        if self.cached() != Some(self.snapshot(commit)) {
            let path = self.folder.join("refs").join(self.revision);
            create_parent(&path)
                .and_then(|()| fs::write(&path, commit))
                .in_file(&path)?;
        }
        Ok(self.snapshot(commit))
    }

    /// The folder of the revision as it was last fetched.
    pub fn cached(&self) -> Option<PathBuf> {
        let recorded = fs::read_to_string(self.folder.join("refs").join(self.revision));
        let commit = recorded.as_deref().map_or(self.revision, str::trim);
        Some(self.snapshot(commit)).filter(|folder| is_commit(commit) && folder.is_dir())
    }

    fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    fn get<'p>(&self, path: impl Iterator<Item = &'p str>, from: u64) -> Result<Response, Failure> {
        let mut url = self.endpoint.clone();
        url.path_segments_mut()
            .expect("an HTTP URL has a path")
            .pop_if_empty()
            .extend(path);
        let mut request = self.client.get(url);
        if let Some(token) = &self.token {
            request = request.bearer_auth(token);
        }
        if from > 0 {
            request = request.header(RANGE, format!("bytes={from}-"));
        }
        let response =
            request
                .send()
                .map_err(|error| match error.is_builder() || error.is_redirect() {
                    true => Failure::Final(network_error(&error)),
                    false => Failure::Passing(network_error(&error), None),
                })?;
        let status = response.status();
        let error =
            |kind, advice| Error::new(kind, format_args!("the hub answered {status}{advice}"));
        match status.as_u16() {
            200..300 | 416 => Ok(response),
            408 | 429 | 500..600 => Err(Failure::Passing(
                error(ErrorKind::Io, ""),
                retry_after(&response),
            )),
            401 => Err(error(
                ErrorKind::Io,
                ": check the name, and set HF_TOKEN for a private or gated model",
            )
            .into()),
            403 => Err(error(
                ErrorKind::NotFound,
                ": a gated model needs its terms accepted, and HF_TOKEN",
            )
            .into()),
            404 => Err(error(ErrorKind::NotFound, ": check the name and the revision").into()),
            _ => Err(error(ErrorKind::Io, "").into()),
        }
    }
}

/// Repeats an attempt until it has failed `RETRIES` more times with no progress.
fn retry<T>(mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T> {
    let mut failures = 0;
    loop {
        match attempt() {
            Ok(value) => return Ok(value),
            Err(Failure::Interrupted) => failures = 0,
            Err(Failure::Passing(error, asked))
                if failures < RETRIES && asked <= Some(LONGEST_WAIT) =>
            {
                if let Some(wait) = asked {
                    warn(&format!(
                        "{error}, and asks for a wait of {} s",
                        wait.as_secs()
                    ));
                }
                thread::sleep(asked.unwrap_or(FIRST_WAIT * (1 << failures)));
                failures += 1;
            }
            Err(Failure::Passing(error, _) | Failure::Final(error)) => return Err(error),
        }
    }
}

/// The header holds seconds or a date.
fn retry_after(response: &Response) -> Option<Duration> {
    let text = response.headers().get(RETRY_AFTER)?.to_str().ok()?;
    let until = |date: SystemTime| date.duration_since(SystemTime::now()).unwrap_or_default();
    text.parse()
        .map(Duration::from_secs)
        .ok()
        .or_else(|| httpdate::parse_http_date(text).ok().map(until))
}

/// The outer errors of the client say only that a request failed, and may hold a signed URL.
fn network_error(error: &dyn std::error::Error) -> Error {
    let mut cause = error;
    while let Some(inner) = cause.source() {
        cause = inner;
    }
    Error::new(ErrorKind::Io, cause)
}

fn create_parent(path: &Path) -> io::Result<()> {
    fs::create_dir_all(path.with_file_name(""))
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_on(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "ON", "YES", "TRUE"].contains(&&*value.to_uppercase()))
}

/// As in huggingface_hub, a path may hold `~` and other variables.
fn path_variable(name: &str) -> Option<PathBuf> {
    let home = || env::home_dir()?.into_os_string().into_string().ok();
    Some(
        shellexpand::full_with_context_no_errors(&variable(name)?, home, variable)
            .as_ref()
            .into(),
    )
}
