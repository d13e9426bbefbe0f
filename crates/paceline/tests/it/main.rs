//! The library, through its public interface.

mod common;
mod examples;
mod idle_stages;
mod joined;
mod language_model;
mod layers;
mod mesh;
mod misuse;
mod ops;
mod optimizer;
mod optimizer_state;
mod parallel;
mod pipeline;
mod plain_ops;
mod ranks;
mod recomputation;
mod reference;
mod scenario_1;
mod scenario_2;
mod scenario_3;
mod scenario_4;
mod scenario_5;
mod state;
mod storage;
mod sub_layers;
mod tape;
