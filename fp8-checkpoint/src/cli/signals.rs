//! Removes a partial model when the process is told to end.

use std::{fs, mem, ptr, thread};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

use crate::staging::scratch_folders;

/// If the handler cannot be installed, a signal leaves the partial folder, as a kill does.
pub fn clean_up_on_exit() {
    let Ok(mut signals) = Signals::new(
        [SIGINT, SIGTERM, SIGHUP]
            .into_iter()
            .filter(|&signal| !is_ignored(signal)),
    ) else {
        return;
    };
    thread::spawn(move || {
        for signal in &mut signals {
            // The lock is held until the process ends, so no model is committed or started after this.
            let folders = scratch_folders();
            for folder in folders.iter() {
                // The main thread may add a file while the folder is being emptied.
                let _ = (0..3).find(|_| fs::remove_dir_all(folder).is_ok());
            }
            let _ = emulate_default_handler(signal);
        }
    });
}

/// `nohup` has the process ignore SIGHUP, and it must go on doing so.
fn is_ignored(signal: i32) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only writes the old one.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
