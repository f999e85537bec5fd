//! Whether an op overwrites its output or adds to it.

/// What an op does with the values that its output holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WriteMode {
    /// Replaces them, without reading them.
    #[default]
    Overwrite,
    /// Adds to them in f32, and rounds once.
    Add,
}
