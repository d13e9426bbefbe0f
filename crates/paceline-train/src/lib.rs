//! Language models, their files and data, and Paceline's trainer.
