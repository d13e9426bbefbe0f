//! Paceline's CUDA back end.
//!
//! NVIDIA's libraries are opened at run time, so the crate builds on a machine without CUDA.
//!
//! This crate is internal to Paceline, and its items may change in any release. Use `paceline`.

mod attention;
mod backend;
mod background;
mod cache;
mod compiler;
mod driver;
mod gpu;
mod hopper;
mod kernels;
mod libraries;
mod matmul;
mod memory;
pub mod nccl;
mod nvrtc;
mod peak;
mod refusal;
mod report;
mod staging;

pub use backend::{RESERVE_BYTES, fallbacks, open};
pub use peak::peak_flops;
pub use report::{Card, Component, Report, device_count, report};
