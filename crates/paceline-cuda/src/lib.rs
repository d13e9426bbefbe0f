//! Paceline's CUDA back end.
