//! Train neural networks with recomputation, FP8 and parallelism.
