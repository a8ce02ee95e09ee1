//! What a pool tells `tracing`, if that feature is on. No event is on the fast path or in a release.

/// Takes a level, fields and a message. Without the feature, the fields are checked and never evaluated.
macro_rules! event {
    ($level:ident, $($field:ident = $value:expr,)* $message:literal) => {{
        #[cfg(feature = "tracing")]
        tracing::event!(target: "fencepool", tracing::Level::$level, $($field = $value,)* $message);
        #[cfg(not(feature = "tracing"))]
        let _ = || ($($value,)*);
    }};
}

pub(super) use event;
