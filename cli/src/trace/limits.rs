//! What a reader, or a replay, refuses to go past. docs/traces.md lists these for users.

/// Bytes in one allocation: all that a 48-bit address space holds.
pub const SIZE: u64 = 1 << 48;
/// Bytes that a replay holds at once. The pool and `sim` keep some words for each page.
pub const HELD: u64 = 8 << 40;
/// Streams in a trace.
pub const STREAMS: usize = 4096;
/// Streams past which [`ORDER`] applies.
pub const MANY_STREAMS: usize = 256;
/// Streams times waits on `sim`, since the host last waited for all. Nothing completes there, and
/// each wait that is pending keeps a frontier as wide as the streams.
pub const ORDER: u64 = 1 << 24;
/// Buffers live at once, names of events, or rows of a format that has to be sorted.
pub const ITEMS: usize = 1 << 26;
/// Bytes in one CSV row.
pub const LINE: usize = 1 << 20;
/// Lines above a CSV header.
pub const TITLE_LINES: u64 = 1000;
/// Blank CSV rows in a run: twice what a spreadsheet holds.
pub const BLANK_ROWS: u64 = 1 << 21;
/// Bytes that a gzipped file unpacks to.
pub const UNPACKED: u64 = 32 << 30;
/// Depth of lists and objects, in JSON and in a pickle.
pub const NESTING: usize = 100;
/// Bytes in one string, number or run of spaces, in JSON and in a pickle.
pub const TOKEN: u64 = 16 << 20;
/// Bytes in a pickle, which has to be held in memory.
pub const PICKLE: u64 = 2 << 30;
/// Lists and dictionaries, strings, or large numbers in a pickle.
pub const PICKLE_OBJECTS: usize = 1 << 28;
/// Bytes that are kept of a frame's file name, and of its function's name.
pub const FRAME_TEXT: u64 = 4096;
/// Values that a pickle holds on its stack, and so in one batch of a list.
pub const PICKLE_STACK: usize = 1 << 24;
/// Frees after which a second free of the same id is still known for what it is.
pub const REMEMBERED_FREES: usize = 1 << 18;
