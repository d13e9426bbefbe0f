//! Paceline's buffers, arena, kernel catalogue and CPU back end.
