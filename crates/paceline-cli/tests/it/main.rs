//! The real binary, run in temporary folders.

mod advice;
mod bad_input;
mod chat;
mod checkpoint;
mod doctor;
mod dpo;
mod gpu;
mod half_precision;
mod hub;
mod init;
mod packing;
mod plan;
mod ranks;
mod readers;
mod released;
mod sandbox;
mod structure;
mod tokenize;
mod tokens;
mod train;
