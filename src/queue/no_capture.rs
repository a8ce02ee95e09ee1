//! What stands for `capture` in a build whose backends have no graphs.

use std::sync::Arc;

use super::Queue;
use crate::backend::Stream;
use crate::{Buffer, Pool, Request, Result};

pub(super) struct Captures;

impl Captures {
    pub fn of(_: &Arc<dyn Stream>) -> Self {
        Self
    }
}

pub(super) fn admit_gate(_: &Arc<dyn Stream>) -> Result<()> {
    Ok(())
}

impl Queue {
    pub(super) fn check(&self) -> Result<()> {
        self.slot.check()
    }

    #[inline(always)]
    pub(super) fn is_in_capture(&self) -> Result<bool> {
        let Captures = self.captures;
        Ok(false)
    }

    #[inline(always)]
    pub(super) fn keep_if_captured(&self, _: impl FnOnce() -> Buffer) {}

    pub(super) fn alloc_captured(&self, pool: &Pool, request: Request) -> Result<Buffer> {
        self.alloc_plainly(pool, request)
    }
}
