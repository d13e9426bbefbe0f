//! Paceline's CUDA back end.
//!
//! NVIDIA's libraries are opened at run time, so the crate builds on a machine without CUDA.
//!
//! A module imports only those before it:
//!
//! | Module | Its job |
//! |---|---|
//! | `loader`, `cache` | Finds and opens NVIDIA's shared libraries; keeps files between runs |
//! | `driver` | Cards, streams, events, the arena's memory, and copies to and from the host |
//! | `compiler` | Compiles `.cu` files with NVRTC |
//! | `gpu` | An open card, which loads and launches compiled kernels |
//! | `libraries` | Products in cuBLASLt, and attention in cuDNN |
//! | `kernels` | Our general kernels, for every card |
//! | `hopper` | Our fast kernels for the H100 and H200 |
//! | `backend` | Chooses among those three, and sizes each kernel's workspace |
//! | [`nccl`], `report`, `peak` | The transport; what this machine has; the cards' data sheets |
//!
//! This crate is internal to Paceline, and its items may change in any release. Use `paceline`.

mod backend;
mod cache;
mod compiler;
mod driver;
mod gpu;
mod hopper;
mod kernels;
mod libraries;
mod loader;
pub mod nccl;
mod peak;
mod report;

pub use backend::{RESERVE_BYTES, fallbacks, open, taken_bytes, workspace_bytes};
pub use driver::Card;
pub use peak::peak_flops;
pub use report::{Component, Report, device_count, report};
