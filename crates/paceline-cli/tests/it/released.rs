//! What a release promised: its commands, flags, run-file keys and stored runs.
