#![doc = include_str!("../README.md")]

#[doc(hidden)]
pub mod output;
#[doc(hidden)]
pub mod stderr;

#[doc(hidden)]
pub use ::tracing as upstream;

/// As `tracing::error!`, with fields and then a message.
#[macro_export]
macro_rules! error { ($($event:tt)*) => { $crate::both!(error Error $($event)*) } }

/// As `tracing::warn!`, with fields and then a message.
#[macro_export]
macro_rules! warn { ($($event:tt)*) => { $crate::both!(warn Warn $($event)*) } }

/// As `tracing::info!`, with fields and then a message.
#[macro_export]
macro_rules! info { ($($event:tt)*) => { $crate::both!(info Info $($event)*) } }

/// As `tracing::debug!`, with fields and then a message.
#[macro_export]
macro_rules! debug { ($($event:tt)*) => { $crate::both!(debug Debug $($event)*) } }

/// Sends an event to `tracing` and to standard error. Each evaluates the fields if it wants them.
#[doc(hidden)]
#[macro_export]
macro_rules! both {
    ($name:ident $level:ident $($event:tt)*) => {{
        $crate::upstream::$name!($($event)*);
        let level = $crate::stderr::Level::$level;
        if $crate::stderr::wants(level) {
            $crate::stderr::print(level, $crate::text!([] $($event)*));
        }
    }};
}

/// The message and then the fields, as `format_args!`. The brackets collect the fields in turn.
#[doc(hidden)]
#[macro_export]
macro_rules! text {
    ([$(($key:ident $form:literal $value:expr))*] $message:literal $($arguments:tt)*) => {
        format_args!(
            concat!("{}" $(, " ", stringify!($key), "=", $form)*),
            format_args!($message $($arguments)*) $(, $value)*
        )
    };
    ([$($seen:tt)*] $key:ident = ?$value:expr, $($rest:tt)*) => {
        $crate::text!([$($seen)* ($key "{:?}" $value)] $($rest)*)
    };
    ([$($seen:tt)*] $key:ident = %$value:expr, $($rest:tt)*) => {
        $crate::text!([$($seen)* ($key "{}" $value)] $($rest)*)
    };
    ([$($seen:tt)*] $key:ident = $value:expr, $($rest:tt)*) => {
        $crate::text!([$($seen)* ($key "{:?}" $value)] $($rest)*)
    };
    ([$($seen:tt)*] %$key:ident, $($rest:tt)*) => {
        $crate::text!([$($seen)*] $key = %$key, $($rest)*)
    };
    ([$($seen:tt)*] $(?)? $key:ident, $($rest:tt)*) => {
        $crate::text!([$($seen)*] $key = ?$key, $($rest)*)
    };
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_message_comes_first_and_each_field_keeps_its_form() {
        let (word, count) = ("w", 3);
        let text =
            text!([] %word, ?word, count, a = %word, b = ?word, c = count + 1, "{count} {}", word)
                .to_string();
        assert_eq!(text, r#"3 w word=w word="w" count=3 a=w b="w" c=4"#);
    }
}
