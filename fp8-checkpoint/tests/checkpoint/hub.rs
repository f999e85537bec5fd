//! Fetching a model by name, from a stand-in for the hub on this machine.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::{fs, thread};

use serde_json::json;

use crate::fixture::*;

/// Serves `folder` as every model, and returns its address.
fn serve(folder: PathBuf) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for mut stream in listener.incoming().map(Result::unwrap) {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let path = request[0].split(' ').nth(1).unwrap();
            let file = path.rsplit('/').next().unwrap();
            let body = if path.starts_with("/api/") {
                let names = folder
                    .read_dir()
                    .unwrap()
                    .map(|entry| entry.unwrap().file_name());
                let files: Vec<_> = names
                    .map(|name| json!({"rfilename": name.to_str()}))
                    .collect();
                json!({"sha": "0", "siblings": files})
                    .to_string()
                    .into_bytes()
            } else {
                fs::read(folder.join(file)).unwrap()
            };
            let size = body.len();
            let head = format!(
                "HTTP/1.1 200 OK\r\nconnection: close\r\netag: {file}\r\nx-repo-commit: 0\r\n\
                 content-range: bytes 0-{}/{size}\r\ncontent-length: {size}\r\n\r\n",
                size - 1
            );
            // A client that wants only the headers hangs up early.
            let _ = stream.write_all(&[head.as_bytes(), &body].concat());
        }
    });
    address
}

#[test]
fn a_model_is_fetched_by_name() {
    let saved = Model::plain().save_in(2);
    saved.write("tokenizer.json", "tokens");
    saved.run("quantize src direct");
    let mut command = saved.command("quantize owner/model fetched");
    command.env_clear().env("HF_HOME", saved.path("cache"));
    let output = command
        .env("HF_ENDPOINT", serve(saved.src()))
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    for entry in saved.path("direct").read_dir().unwrap().map(Result::unwrap) {
        let fetched = saved.path("fetched").join(entry.file_name());
        assert_eq!(fs::read(fetched).unwrap(), fs::read(entry.path()).unwrap());
    }
}
