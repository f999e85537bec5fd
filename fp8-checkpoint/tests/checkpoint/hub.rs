//! Fetching a model by name, from a stand-in for the hub on this machine.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Output;
use std::sync::{Arc, Mutex};
use std::{fs, thread};

use serde_json::json;

use crate::fixture::*;

/// How the stand-in behaves.
#[derive(Clone, Copy, PartialEq)]
enum Behaviour {
    Working,
    Down,
    /// It refuses each first request, and asks for a wait.
    Busy,
    /// It hangs up after this many bytes of each answer with weights.
    CutsAt(usize),
    /// It never sends a byte of the weights past this one.
    StopsAt(usize),
    IgnoresRanges,
    /// It names a commit that is a path.
    BadCommit,
}
use Behaviour::*;

struct Hub {
    address: String,
    /// The head of each request, in lower case.
    requests: Arc<Mutex<Vec<String>>>,
}

impl Hub {
    /// Serves the saved model under every name.
    fn serve(saved: &Saved, behaviour: Behaviour) -> Self {
        let (listener, folder) = (TcpListener::bind("127.0.0.1:0").unwrap(), saved.src());
        let hub = Self {
            address: format!("http://{}", listener.local_addr().unwrap()),
            requests: Arc::default(),
        };
        let requests = Arc::clone(&hub.requests);
        thread::spawn(move || {
            for (number, mut stream) in listener.incoming().map(Result::unwrap).enumerate() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let (path, head) = (
                    request[0].split(' ').nth(1).unwrap(),
                    request.join("\n").to_lowercase(),
                );
                let from = head
                    .split_once("range: bytes=")
                    .and_then(|(_, rest)| rest.split_once('-')?.0.parse().ok());
                let from: Option<usize> = from.filter(|_| behaviour != IgnoresRanges);
                requests.lock().unwrap().push(head);
                let body = match path.split_once("/resolve/") {
                    Some((_, rest)) => {
                        fs::read(folder.join(rest.split_once('/').unwrap().1.replace("%20", " ")))
                            .unwrap()
                    }
                    None => {
                        let entries = folder.read_dir().unwrap().map(Result::unwrap);
                        let names = entries.map(|entry| entry.file_name().into_string().unwrap());
                        let files: Vec<_> = names.map(|name| json!({"rfilename": name.replace("1_Pooling", "1_Pooling/config.json")})).collect();
                        let commit = match behaviour {
                            BadCommit => "../0",
                            _ if path.ends_with("/main") => "0",
                            _ => "1",
                        };
                        serde_json::to_vec(&json!({"sha": commit, "siblings": files})).unwrap()
                    }
                };
                let (size, start) = (body.len(), from.unwrap_or(0));
                let status = match (behaviour, from) {
                    (Down, _) => "503 Down\r\nretry-after: 0".to_owned(),
                    (Busy, _) if number == 0 => "429 Busy\r\nretry-after: 1".to_owned(),
                    (Busy, _) if number % 2 == 0 => {
                        "429 Busy\r\nretry-after: Thu, 01 Jan 2015 00:00:00 GMT".to_owned()
                    }
                    (StopsAt(end), _) if start == end => "404 Gone".to_owned(),
                    (_, Some(_)) => format!(
                        "206 Part\r\ncontent-range: bytes {start}-{}/{size}",
                        size - 1
                    ),
                    _ => "200 OK".to_owned(),
                };
                let end = match behaviour {
                    CutsAt(count) if path.ends_with(".safetensors") => size.min(start + count),
                    StopsAt(end) if path.ends_with(".safetensors") => end,
                    _ => size,
                };
                let head = format!(
                    "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n",
                    size - start
                );
                // A client that has been refused hangs up early.
                let _ = stream.write_all(&[head.as_bytes(), &body[start..end]].concat());
            }
        });
        hub
    }

    /// Runs the command against the stand-in, and gives whether it worked and its errors.
    fn run(&self, saved: &Saved, arguments: &str, variables: &[(&str, &str)]) -> (bool, String) {
        let mut command = saved.command(arguments);
        command
            .env_clear()
            .env("HOME", saved.path(""))
            .env("HF_HOME", "~/cache");
        command
            .env("HF_ENDPOINT", &self.address)
            .envs(variables.iter().copied());
        let Output { status, stderr, .. } = command.output().unwrap();
        (status.success(), String::from_utf8(stderr).unwrap())
    }

    fn count(&self, text: &str) -> usize {
        self.requests
            .lock()
            .unwrap()
            .iter()
            .filter(|head| head.contains(text))
            .count()
    }
}

const INSPECT: &str = "inspect owner/model";
const CACHED: &str = "cache/hub/models--owner--model/snapshots/0/model.safetensors";

#[test]
fn a_model_is_fetched_by_name() {
    let saved = Model::plain().save_in(2);
    for file in [
        "my tokenizer.json",
        "1_Pooling/config.json",
        "pytorch_model.bin",
        "other.safetensors",
    ] {
        saved.write(file, "{}");
    }
    saved.run("quantize src direct");
    let hub = Hub::serve(&saved, Working);
    assert_eq!(
        hub.run(&saved, "quantize owner/model fetched", &[]),
        (true, String::new())
    );
    for file in [
        "my tokenizer.json",
        "1_Pooling/config.json",
        "config.json",
        "model-00002-of-00002.safetensors",
    ] {
        let [direct, fetched] =
            ["direct", "fetched"].map(|folder| fs::read(saved.path(folder).join(file)).unwrap());
        assert_eq!(direct, fetched);
    }
    assert_eq!(hub.count("pytorch_model") + hub.count("other."), 0);
}

#[test]
fn only_a_whole_download_is_cached() {
    let saved = Model::plain().save();
    for (behaviour, works, words) in [
        (BadCommit, false, "names no commit"),
        (StopsAt(1000), false, SHARD),
        (Down, false, "503"),
        (IgnoresRanges, true, ""),
        (StopsAt(1000), true, ""),
        (Down, true, "using the cached copy"),
    ] {
        let (worked, errors) = Hub::serve(&saved, behaviour).run(&saved, INSPECT, &[]);
        assert!(worked == works && errors.contains(words), "{errors}");
    }
    assert_eq!(fs::read(saved.path(CACHED)).unwrap(), saved.read(SHARD));
}

#[test]
fn a_download_resumes_within_a_run_and_across_runs() {
    let saved = Model::plain().save();
    assert!(
        !Hub::serve(&saved, StopsAt(1000))
            .run(&saved, INSPECT, &[])
            .0
    );
    let hub = Hub::serve(&saved, CutsAt(10_000));
    assert_eq!(hub.run(&saved, INSPECT, &[]), (true, String::new()));
    assert_eq!(
        [hub.count("bytes=1000-"), hub.count("bytes=101000-")],
        [1, 1]
    );
    assert_eq!(fs::read(saved.path(CACHED)).unwrap(), saved.read(SHARD));
}

#[test]
fn a_busy_hub_is_waited_for() {
    let saved = Model::plain().save();
    let (worked, errors) = Hub::serve(&saved, Busy).run(&saved, INSPECT, &[]);
    assert!(
        worked && errors.contains("a wait of 1 s") && errors.contains("a wait of 0 s"),
        "{errors}"
    );
}

#[test]
fn offline_only_the_cached_revisions_open() {
    let (saved, offline) = (Model::plain().save(), [("HF_HUB_OFFLINE", "yes")]);
    let (hub, pull_request) = (
        Hub::serve(&saved, Working),
        "inspect owner/model --revision refs/pr/1",
    );
    assert!(hub.run(&saved, pull_request, &[]).0);
    assert_eq!(
        [
            hub.count("/revision/refs%2fpr%2f1 "),
            hub.count("/resolve/1/"),
            hub.count("")
        ],
        [1, 2, 3]
    );
    assert!(hub.run(&saved, pull_request, &offline).0);
    assert!(
        hub.run(&saved, "inspect owner/model --revision 1", &offline)
            .0
    );
    assert!(
        hub.run(&saved, INSPECT, &offline)
            .1
            .contains("HF_HUB_OFFLINE is set")
    );
    assert!(
        hub.run(&saved, "inspect owner/model --revision ../x", &[])
            .1
            .contains("not a branch")
    );
    assert_eq!(hub.count(""), 3);
}

#[test]
fn the_token_never_goes_to_a_proxy_that_is_exempt() {
    let saved = Model::plain().save();
    fs::write(saved.path("my-token"), "secret\r\n").unwrap();
    let [hub, proxy] = [Working; 2].map(|behaviour| Hub::serve(&saved, behaviour));
    let mut variables = vec![
        ("HF_TOKEN_PATH", "~/my-token"),
        ("HTTP_PROXY", &proxy.address),
        ("NO_PROXY", "example.invalid, 127.0.0.1"),
    ];
    assert!(hub.run(&saved, INSPECT, &variables).0);
    assert_eq!(
        [hub.count("authorization: bearer secret"), proxy.count("")],
        [3, 0]
    );
    variables.pop();
    assert!(hub.run(&saved, INSPECT, &variables).0);
    assert_eq!([hub.count(""), proxy.count("")], [3, 1]);
}
