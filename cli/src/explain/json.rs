//! The explanation for programs. docs/explain.md lists the keys.

use serde_json::{Value, json};

use super::{Explanation, Reason};
use crate::trace::{Failure, Growth, Holding, Share, Summary};

impl Explanation<'_> {
    /// One object.
    pub fn json(&self) -> Value {
        let account = &self.account;
        json!({
            "format": self.format.to_string(),
            "device": self.notes.device,
            "devices": account.devices.iter().map(device).collect::<Value>(),
            "has_history": !account.one_moment,
            "peak_live_bytes": account.peak_live,
            "live_before_bytes": account.live_before,
            "recorded_reserved_bytes": self.notes.reserved,
            "sites": sites(&account.sites),
            "streams": account.streams.iter().flatten().map(stream).collect::<Value>(),
            "growth": account.growth.as_ref().map(growth),
            "oom": account.failure.as_ref().map(|failure| self.oom(failure)),
            "needed_budget_bytes": self.budget(),
        })
    }

    fn oom(&self, failure: &Failure) -> Value {
        let room = self.room();
        json!({
            "requested_bytes": failure.requested,
            "cause": self.reason().map(Reason::name),
            "count": self.account.failures,
            "later_allocations": failure.later,
            "frame": failure.origin.as_ref().map(ToString::to_string),
            "live_bytes": failure.live,
            "reserved_bytes": failure.reserved,
            "device_free_bytes": failure.device_free,
            "own_stream_free_bytes": room.map(|room| room.own),
            "other_streams_free_bytes": room.map(|room| room.others),
            "pending_bytes": room.map(|room| room.pending),
            "private_idle_bytes": room.map(|room| room.private),
            "sites": sites(&failure.sites),
        })
    }
}

fn device(summary: &Summary) -> Value {
    json!({
        "device": summary.device,
        "peak_live_bytes": summary.peak_live,
        "recorded_reserved_bytes": summary.reserved,
        "failed_requests": summary.failures,
    })
}

fn sites(shares: &[Share]) -> Value {
    let site = |Share { origin, bytes, buffers }: &Share| {
        let frame = origin.to_string();
        json!({ "frame": frame, "bytes": bytes, "buffers": buffers })
    };
    shares.iter().map(site).collect()
}

fn stream(holding: &Holding) -> Value {
    json!({
        "stream": holding.stream,
        "reserved_bytes": holding.reserved,
        "used_bytes": holding.used,
        "pending_bytes": holding.pending,
        "fragmented_bytes": holding.fragmented,
        "cached_bytes": holding.cached,
        "private_idle_bytes": holding.private,
        "largest_free_bytes": holding.largest_free,
    })
}

fn growth(growth: &Growth) -> Value {
    let sites = growth
        .sites
        .iter()
        .map(|gain| json!({ "frame": gain.origin.to_string(), "bytes_per_step": gain.per_step }));
    json!({ "steps": growth.steps, "sites": sites.collect::<Value>() })
}
