//! Runs that fetch their model from a hub on the loopback interface.
