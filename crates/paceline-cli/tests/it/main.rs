//! The real binary, run in temporary folders.

mod bad_input;
mod checkpoint;
mod doctor;
mod plan;
mod ranks;
mod sandbox;
mod tokenize;
mod train;
