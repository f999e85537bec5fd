//! Fetching a model by name, from a stand-in for the hub on this machine.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Output;
use std::{fs, thread};

use serde_json::json;

use crate::fixture::*;

/// How the stand-in behaves.
#[derive(Clone, Copy, PartialEq)]
enum Hub {
    Working,
    Down,
    /// It hangs up before the last byte of the weights.
    CutsShort,
    /// It names a commit that is a path.
    BadCommit,
}

/// Serves `folder` as every model, and returns its address.
fn serve(folder: PathBuf, hub: Hub) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for mut stream in listener.incoming().map(Result::unwrap) {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let path = request[0].split(' ').nth(1).unwrap();
            let file = path.rsplit('/').next().unwrap().replace("%20", " ");
            let body = if path.starts_with("/api/") {
                let files: Vec<_> = (folder.read_dir().unwrap())
                    .map(|entry| json!({"rfilename": entry.unwrap().file_name().to_str()}))
                    .collect();
                let commit = if hub == Hub::BadCommit { "../0" } else { "0" };
                serde_json::to_vec(&json!({"sha": commit, "siblings": files})).unwrap()
            } else {
                fs::read(folder.join(&file)).unwrap()
            };
            let status = if hub == Hub::Down {
                "503 Down"
            } else {
                "200 OK"
            };
            let size = body.len();
            let sent = size - usize::from(hub == Hub::CutsShort && file.ends_with(".safetensors"));
            let head =
                format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {size}\r\n\r\n");
            // A client that has been refused hangs up early.
            let _ = stream.write_all(&[head.as_bytes(), &body[..sent]].concat());
        }
    });
    address
}

/// Runs the command against a stand-in, and gives whether it worked and its errors.
fn run(saved: &Saved, hub: Hub, arguments: &str) -> (bool, String) {
    let mut command = saved.command(arguments);
    command.env_clear().env("HF_HOME", saved.path("cache"));
    command.env("HF_ENDPOINT", serve(saved.src(), hub));
    let Output { status, stderr, .. } = command.output().unwrap();
    (status.success(), String::from_utf8(stderr).unwrap())
}

#[test]
fn a_model_is_fetched_by_name() {
    let saved = Model::plain().save_in(2);
    saved.write("my tokenizer.json", "tokens");
    saved.run("quantize src direct");
    let fetching = run(&saved, Hub::Working, "quantize owner/model fetched");
    assert_eq!(fetching, (true, String::new()));
    for entry in saved.path("direct").read_dir().unwrap().map(Result::unwrap) {
        let fetched = saved.path("fetched").join(entry.file_name());
        assert_eq!(fs::read(fetched).unwrap(), fs::read(entry.path()).unwrap());
    }
}

#[test]
fn only_a_whole_download_is_cached() {
    let saved = Model::plain().save();
    for (hub, works, words) in [
        (Hub::BadCommit, false, "names no commit"),
        (Hub::CutsShort, false, SHARD),
        (Hub::Down, false, "503"),
        (Hub::Working, true, ""),
        (Hub::CutsShort, true, ""),
        (Hub::Down, true, "using the cached copy"),
    ] {
        let (worked, errors) = run(&saved, hub, "inspect owner/model");
        assert!(worked == works && errors.contains(words), "{errors}");
    }
}
