//! Files as people save them give the tokens of the clean file, or a message that names the cause.
