//! What ends up in the destination, and that nothing of the user's is lost on the way.

use std::fs;

use crate::fixture::*;

#[test]
fn only_force_replaces_a_model_and_never_the_source() {
    let saved = Model::plain().save();
    let source = saved.read(SHARD);
    saved.run("quantize src out");
    saved.refuses("quantize src out", "pass --force");
    saved.run("quantize src out --force --layout fp8");
    assert_eq!(
        saved.config("out")["quantization_config"]["quant_method"],
        "fp8"
    );
    for destination in [
        "src",
        ".",
        "out/../src/",
        "src/inner",
        "src/model.safetensors",
    ] {
        saved.refuses(&format!("quantize src {destination} --force"), "the source");
    }
    fs::create_dir_all(saved.path("photos/summer")).unwrap();
    saved.refuses("quantize src photos --force", "not a model folder");
    assert_eq!(saved.read(SHARD), source);
}

/// A limit on file size stands for a full disk if its signal is ignored, and for a kill if not.
#[test]
#[cfg(unix)]
fn an_interrupted_write_leaves_the_destination_as_it_was() {
    let saved = Model::plain().save();
    saved.run("quantize src old");
    let old = fs::read(saved.path("old").join(SHARD)).unwrap();
    for (trap, code) in [("trap '' XFSZ;", Some(1)), ("", None)] {
        for destination in ["new", "old"] {
            let script = format!("{trap} ulimit -c 0; ulimit -f 8; exec \"$@\"");
            let mut shell = std::process::Command::new("sh");
            shell
                .args(["-c", &script, "sh"])
                .arg(program())
                .current_dir(saved.path(""));
            let output = shell
                .args(["quantize", "src", destination, "--force"])
                .output()
                .unwrap();
            assert_eq!(output.status.code(), code);
            assert!(code.is_none() || saved.entries() == 2);
        }
        assert!(!saved.path("new").exists());
        assert_eq!(fs::read(saved.path("old").join(SHARD)).unwrap(), old);
    }
}

#[test]
fn force_removes_nothing_that_it_would_not_write() {
    let saved = Model::plain().save_in(2);
    saved.write("1_Pooling/config.json", "{}");
    saved.run("quantize src out");
    for (file, named) in [
        (".git/HEAD", ".git/"),
        ("checkpoint-500/model.safetensors", "checkpoint-500/"),
        ("1_Pooling/notes.txt", "1_Pooling/notes.txt"),
        ("model.fp16.safetensors", "model.fp16.safetensors"),
    ] {
        let path = saved.path("out").join(file);
        fs::create_dir_all(path.with_file_name("")).unwrap();
        fs::write(&path, "mine").unwrap();
        saved.refuses(
            "quantize src out --force",
            &format!("would remove {named},"),
        );
        assert_eq!(fs::read(&path).unwrap(), b"mine");
        let named = saved.path("out").join(named);
        fs::remove_dir_all(&named)
            .or_else(|_| fs::remove_file(named))
            .unwrap();
    }
    // Shards of another count are the command's own.
    let whole = Model::plain().save();
    saved.write(SHARD, whole.read(SHARD));
    saved.run("quantize src out --force");
    assert_eq!(saved.path("out").read_dir().unwrap().count(), 3);
}

#[test]
fn a_model_s_other_files_come_along() {
    let saved = Model::plain().save();
    let kept = [
        "1_Pooling/config.json",
        "2_Dense/model.safetensors",
        "LICENCE.md",
        "README.md",
        "figures/a/b.png",
        "source.spm",
        "speech_tokenizer/model.safetensors",
        "voices.pt",
    ];
    let left = [
        (".git/HEAD", ".git/"),
        ("checkpoint-500/optimizer.pt", "checkpoint-500/"),
        ("consolidated.00.pth", "consolidated.00.pth"),
        ("half/model.safetensors", "half/"),
        ("onnx/model.onnx", "onnx/"),
        ("pytorch_model.bin", "pytorch_model.bin"),
        (
            "pytorch_model.bin.index.json",
            "pytorch_model.bin.index.json",
        ),
        ("training_args.bin", "training_args.bin"),
    ];
    kept.iter()
        .chain(left.iter().map(|(file, _)| file))
        .for_each(|file| saved.write(file, file));
    saved.write("half/config.json", saved.read("config.json"));
    saved.write("speech_tokenizer/config.json", r#"{"model_type": "mimi"}"#);
    let printed = saved.run("quantize src out");
    for file in kept {
        assert_eq!(
            fs::read(saved.path("out").join(file)).unwrap(),
            file.as_bytes()
        );
    }
    let names = left.map(|(_, name)| name);
    assert!(
        names
            .iter()
            .all(|name| !saved.path("out").join(name).exists())
    );
    assert!(
        printed.contains(&format!("Files left out: {}.", names.join(", "))),
        "{printed}"
    );
}

#[test]
fn a_model_that_could_not_be_read_back_is_not_written() {
    let saved = Model::plain().save();
    // Each level of indentation adds two bytes to each of these lines.
    let (open, close, zeros) = ("[".repeat(100), "]".repeat(100), "0,".repeat(90_000));
    saved.write(
        "config.json",
        format!(r#"{{"model_type": "llama", "x": {open}{zeros}0{close}}}"#),
    );
    saved.refuses("quantize src out", "could not be read back");
}

#[test]
#[cfg(unix)]
fn a_signal_removes_the_partial_folder() {
    use std::os::unix::process::ExitStatusExt;
    use std::process::Stdio;

    let saved = Model::plain().save();
    // This takes no room, and far longer to copy than a signal takes to arrive.
    fs::File::create(saved.src().join("large.txt"))
        .unwrap()
        .set_len(4 << 30)
        .unwrap();
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        let mut command = saved.command("quantize src out");
        // SAFETY: `signal` is safe to call between fork and exec. A shell's background job inherits
        // ignored signals, which the command would respect.
        unsafe {
            std::os::unix::process::CommandExt::pre_exec(&mut command, move || {
                libc::signal(signal, libc::SIG_DFL);
                Ok(())
            })
        };
        let mut child = command.stdout(Stdio::null()).spawn().unwrap();
        while saved.entries() == 1 && child.try_wait().unwrap().is_none() {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        // SAFETY: this only sends a signal, to a child that has not been waited for.
        unsafe { libc::kill(child.id() as i32, signal) };
        assert_eq!(child.wait().unwrap().signal(), Some(signal));
        assert_eq!(saved.entries(), 1);
    }
}
