//! The model that comes out is the one that was trained.
