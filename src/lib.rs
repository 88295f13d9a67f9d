//! Databricks' file system for any Linux machine. `docs/architecture.md` explains the layers.

pub mod cache;
pub mod cli;
pub mod daemon;
pub mod error;
pub mod files;
pub mod fuse;
#[cfg(test)]
mod fuzz;
pub mod host;
pub mod net;
pub mod read;
pub mod secrets;
pub mod source;
pub mod store;
pub mod table;
pub mod terminal;
pub mod transfer;
pub mod vfs;
pub mod write;
