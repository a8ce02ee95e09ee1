//! What to tell someone whose file does not have the answer.

/// How to make the file that says most.
pub(crate) const RECORD: &str = "call torch.cuda.memory._record_memory_history() before the run, \
    and torch.cuda.memory._dump_snapshot(\"run.pickle\") when it ends or fails";

/// PyTorch's `export_memory_timeline`, in any of its three forms.
pub(super) const TIMELINE: &str = "a PyTorch memory timeline, which has totals and no buffers";

/// What a text is that starts with `head`, if it is one that people bring and that has no buffers.
pub(super) fn recognise(head: &[u8]) -> Option<&'static str> {
    let head = String::from_utf8_lossy(head);
    let known = [
        ("Memory Timeline HTML", TIMELINE),
        (
            "PyTorch CUDA memory summary",
            "the table of torch.cuda.memory_summary(), which has totals and no buffers",
        ),
        ("Tried to allocate", "an out-of-memory message, which does not say what held the memory"),
        ("<svg", "a picture, such as PyTorch's flame graph"),
    ];
    known.into_iter().find(|(mark, _)| head.contains(mark)).map(|(_, what)| what)
}

/// The refusal of a file that is `what`.
pub(super) fn unusable(what: &str) -> crate::Error {
    crate::Error::input(format!("the file is {what}. For a snapshot, {RECORD}"))
}
