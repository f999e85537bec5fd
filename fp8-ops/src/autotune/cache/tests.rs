use std::env;
use std::process::{Command, Stdio};

use tempfile::TempDir;

use super::*;

/// Tells a child process which file to write.
const CHILD_PATH: &str = "FP8_TEST_CACHE_PATH";
const WRITERS: usize = 4;
const ENTRIES_EACH: usize = 10;

fn open(path: &Path) -> CacheFile {
    CacheFile::new(path, &Device::cpu())
}

/// A cache of one entry, in a folder of its own, and its text.
fn sample() -> (TempDir, CacheFile, String) {
    let folder = TempDir::new().unwrap();
    let cache = open(&folder.path().join("plans.json"));
    cache.add("bucket", "plan").unwrap();
    let text = fs::read_to_string(&cache.path).unwrap();
    (folder, cache, text)
}

fn plans(entries: &[(&str, &str)]) -> Result<Plans, String> {
    let owned = entries.iter().map(|&(key, plan)| (key.into(), plan.into()));
    Ok(owned.collect())
}

#[test]
fn entries_are_added_and_replaced_in_a_folder_that_is_made_for_them() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("not/yet/plans.json");
    assert_eq!(open(&path).read(), plans(&[]));
    for (bucket, plan) in [("a", "1"), ("b", "2"), ("a", "3")] {
        open(&path).add(bucket, plan).unwrap();
    }
    assert_eq!(open(&path).read(), plans(&[("a", "3"), ("b", "2")]));
}

#[test]
fn an_unusable_file_is_refused_with_its_reason_and_then_set_aside() {
    let (_folder, cache, text) = sample();
    let edited = |from: &str, to: &str| text.replace(from, to).into_bytes();
    let utf16 = "\u{feff}{}".encode_utf16().flat_map(u16::to_le_bytes);
    let cases = [
        (edited("\"format\": 1", "\"format\": 2"), "format is 2"),
        (b"{\"format\": 2, \"plans\": []}".to_vec(), "format is 2"),
        (edited("CPU", "H200"), "GPU \"H200, 0 SMs\""),
        (edited("0 SMs", "16 SMs"), "16 SMs"),
        (edited("\"plan\"", "7"), "damaged"),
        (edited("\"plan\"", "\"plan\","), "line 7"),
        (text.repeat(2).into_bytes(), "damaged"),
        (b"{\"hidden_size\": 4096}".to_vec(), "damaged"),
        (vec![0; 4096], "damaged"),
        (vec![b'['; 1 << 20], "damaged"),
        (utf16.collect(), "UTF-16"),
        (vec![b' '; MAX_BYTES + 1], "larger than 4 MiB"),
    ];
    for (bytes, reason) in cases {
        fs::write(&cache.path, &bytes).unwrap();
        let refusal = cache.read().unwrap_err();
        assert!(refusal.contains(reason), "{refusal}, not {reason}");
        cache.add("fresh", "start").unwrap();
        assert_eq!(cache.read(), plans(&[("fresh", "start")]));
        assert!(fs::read(cache.sibling("old")).unwrap() == bytes, "{reason}");
    }
}

#[test]
fn a_file_from_another_version_is_read_and_keeps_its_entries() {
    let (_folder, cache, text) = sample();
    for version in ["0.0.1", "99.0.0"] {
        fs::write(&cache.path, text.replace(LIBRARY, version)).unwrap();
        assert_eq!(cache.read(), plans(&[("bucket", "plan")]));
        cache.add("a", "1").unwrap();
        assert_eq!(cache.read(), plans(&[("a", "1"), ("bucket", "plan")]));
        assert!(!cache.sibling("old").exists());
    }
}

#[test]
fn a_file_that_is_cut_short_anywhere_gives_no_entry() {
    let (_folder, cache, text) = sample();
    assert_eq!(cache.parse(b""), plans(&[]));
    for length in 1..text.trim_end().len() {
        assert!(cache.parse(&text.as_bytes()[..length]).is_err(), "{length}");
    }
}

#[test]
fn a_file_reads_the_same_as_editors_save_it() {
    let (_folder, cache, text) = sample();
    let variants = [
        format!("\u{feff}{text}"),
        text.replace('\n', "\r\n"),
        text.replace('\n', ""),
        text.replace("  ", "\t") + "\n\n",
        text.replacen('{', "{\"note\": \"for the 8B model\",", 1),
    ];
    for variant in variants {
        fs::write(&cache.path, &variant).unwrap();
        assert_eq!(cache.read(), plans(&[("bucket", "plan")]), "{variant}");
    }
}

#[test]
fn a_path_that_cannot_be_a_file_is_an_error_and_is_left_alone() {
    let (folder, cache, text) = sample();
    let inner = folder.path().join("folder");
    fs::create_dir(&inner).unwrap();
    for path in [inner.clone(), cache.path.join("under-a-file.json")] {
        assert!(open(&path).add("a", "1").is_err(), "{path:?}");
    }
    assert_eq!(open(&inner).read().unwrap_err(), "it is not a regular file");
    assert!(inner.is_dir() && !open(&inner).sibling("lock").exists());
    assert_eq!(fs::read_to_string(&cache.path).unwrap(), text);
}

#[test]
fn a_save_that_fails_keeps_the_file() {
    let (_folder, mut cache, text) = sample();
    let refusal = |cache: &CacheFile, plan: &str| cache.add("a", plan).unwrap_err().to_string();
    assert!(refusal(&cache, &"x".repeat(MAX_BYTES)).contains("full"));

    let held = cache.lock().unwrap();
    cache.lock_patience = Duration::ZERO;
    assert!(refusal(&cache, "1").contains("plans.json.lock"));
    assert_eq!(cache.read(), plans(&[("bucket", "plan")]));
    drop(held);
    assert_eq!(fs::read_to_string(&cache.path).unwrap(), text);
}

#[test]
fn the_draft_of_a_writer_that_crashed_does_no_harm() {
    let (_folder, cache, _) = sample();
    fs::write(cache.sibling("new"), "{\"form").unwrap();
    cache.add("a", "1").unwrap();
    assert_eq!(cache.read(), plans(&[("a", "1"), ("bucket", "plan")]));
    assert!(!cache.sibling("new").exists());
}

#[cfg(unix)]
#[test]
fn a_save_keeps_links_and_permissions() {
    use std::os::unix::fs::{PermissionsExt, symlink};

    let (folder, cache, _) = sample();
    let link = folder.path().join("link.json");
    symlink(&cache.path, &link).unwrap();
    fs::set_permissions(&cache.path, fs::Permissions::from_mode(0o660)).unwrap();
    open(&link).add("a", "1").unwrap();
    assert!(link.is_symlink());
    assert_eq!(cache.read(), plans(&[("a", "1"), ("bucket", "plan")]));
    let mode = fs::metadata(&cache.path).unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o660);
}

/// Adds entries of its own, and reads between them while the other writers go on.
fn write_and_read(path: &Path, writer: &str) {
    for entry in 0..ENTRIES_EACH {
        let bucket = format!("{writer} {entry}");
        open(path).add(&bucket, "plan").unwrap();
        assert!(open(path).read().unwrap().contains_key(&bucket));
    }
}

#[test]
fn processes_and_threads_lose_no_entry() {
    if let Some(path) = env::var_os(CHILD_PATH) {
        return write_and_read(path.as_ref(), &format!("process {}", std::process::id()));
    }
    let folder = TempDir::new().unwrap();
    let path = &folder.path().join("plans.json");
    let mut this_test = Command::new(env::current_exe().unwrap());
    this_test.arg("processes_and_threads_lose_no_entry");
    this_test.env(CHILD_PATH, path).stdout(Stdio::null());
    let children = [(); WRITERS].map(|()| this_test.spawn().unwrap());
    thread::scope(|scope| {
        for writer in 0..WRITERS {
            scope.spawn(move || write_and_read(path, &format!("thread {writer}")));
        }
    });
    for mut child in children {
        assert!(child.wait().unwrap().success());
    }
    assert_eq!(open(path).read().unwrap().len(), 2 * WRITERS * ENTRIES_EACH);
}
