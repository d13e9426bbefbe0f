//! Pipeline schedules as lists of actions.
