//! The library, through its public interface.

mod mesh;
mod pipeline;
mod ranks;
mod scenario_3;
mod scenario_4;
