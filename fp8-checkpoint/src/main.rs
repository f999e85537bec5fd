//! The `fp8` command.

fn main() -> std::process::ExitCode {
    fp8_checkpoint::cli::main()
}
