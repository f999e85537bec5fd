//! Progress and warnings: to the program's logger, or to stderr if it has none.

use std::collections::HashSet;
use std::fmt;
use std::io::{self, IsTerminal, Write};
use std::sync::{Mutex, PoisonError};

use log::{Level, LevelFilter};

const TARGET: &str = "fp8_ops::autotune";

#[derive(Default)]
pub(super) struct Reporter {
    /// Each bucket reads the cache file, and would repeat what is wrong with it.
    warned: Mutex<HashSet<String>>,
}

impl Reporter {
    pub fn progress(&self, message: fmt::Arguments) {
        emit(Level::Info, message);
    }

    pub fn warn(&self, message: String) {
        let mut warned = self.warned.lock().unwrap_or_else(PoisonError::into_inner);
        if warned.insert(message.clone()) {
            emit(Level::Warn, format_args!("{message}"));
        }
    }
}

fn emit(level: Level, message: fmt::Arguments) {
    // The level stays `Off` until a logger is installed.
    if log::max_level() != LevelFilter::Off {
        return log::log!(target: TARGET, level, "{message}");
    }
    // Unlike `eprintln!`, these do not panic if stderr is closed.
    let mut stderr = io::stderr();
    if level == Level::Warn {
        let _ = writeln!(stderr, "fp8 autotuner: warning: {message}");
    } else if stderr.is_terminal() {
        let _ = writeln!(stderr, "fp8 autotuner: {message}");
    }
}
