//! The real binary, run in temporary folders.

mod bad_input;
mod doctor;
mod sandbox;
mod tokenize;
mod train;
