//! What a refusal suggests is near, works, and loses nothing.
