//! Assertions on an error's kind and cause.

use std::fmt::Debug;

use fencepool::{ErrorKind, Result};

#[track_caller]
pub fn assert_error<T: Debug>(result: Result<T>, kind: ErrorKind, cause: &str) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert!(error.to_string().contains(cause), "{error:?} does not mention {cause:?}");
}

#[track_caller]
pub fn assert_invalid<T: Debug>(result: Result<T>, cause: &str) {
    assert_error(result, ErrorKind::Invalid, cause);
}
