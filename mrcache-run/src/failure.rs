//! Why the program was not started. The exit statuses are those of `env` and `nice`.

use std::fmt::{self, Display};

pub(crate) struct Failure {
    status: i32,
    message: String,
}

impl Failure {
    /// The fault is in the launcher's arguments, variables or files.
    pub(crate) fn ours(message: impl Display) -> Self {
        Self { status: 125, message: message.to_string() }
    }

    pub(crate) fn cannot_run(message: String) -> Self {
        Self { status: 126, message }
    }

    pub(crate) fn not_found(message: String) -> Self {
        Self { status: 127, message }
    }

    pub(crate) fn status(&self) -> i32 {
        self.status
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}
