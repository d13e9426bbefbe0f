//! The real binary, run in temporary folders.

mod doctor;
mod sandbox;
mod tokenize;
