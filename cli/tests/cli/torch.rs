//! A model of PyTorch's caching allocator that writes snapshots, and knows the right figures.

use serde_json::{Value, json};

use crate::support::MIB;

/// Protocol 2, with nothing shared.
pub fn pickle(value: &Value) -> Vec<u8> {
    fn write(out: &mut Vec<u8>, value: &Value) {
        match value {
            Value::Null => out.push(b'N'),
            Value::Bool(yes) => out.push(if *yes { 0x88 } else { 0x89 }),
            Value::Number(number) => {
                out.extend([0x8a, 9]);
                out.extend(&number.as_i128().unwrap().to_le_bytes()[..9]);
            }
            Value::String(text) => {
                out.push(b'X');
                out.extend((text.len() as u32).to_le_bytes().iter().chain(text.as_bytes()));
            }
            Value::Array(items) => {
                out.extend(b"](");
                items.iter().for_each(|item| write(out, item));
                out.push(b'e');
            }
            Value::Object(entries) => {
                out.extend(b"}(");
                for (key, value) in entries {
                    write(out, &json!(key));
                    write(out, value);
                }
                out.push(b'u');
            }
        }
    }
    let mut out = vec![0x80, 2];
    write(&mut out, value);
    out.push(b'.');
    out
}

/// What `_dump_snapshot` writes. The devices are numbered in order.
pub fn snapshot(devices: &[&Gpu]) -> Value {
    let segments = devices.iter().zip(0..).flat_map(|(gpu, index)| gpu.listed(index));
    let traces = devices.iter().map(|gpu| json!(gpu.history));
    json!({ "segments": segments.collect::<Value>(), "device_traces": traces.collect::<Value>() })
}

fn stack(site: &str) -> Value {
    json!([
        { "filename": "??", "line": 0, "name": "torch::unwind::unwind()" },
        { "filename": "lib/torch/nn/functional.py", "line": 9, "name": "relu" },
        { "filename": site, "line": 1, "name": "f" },
        { "filename": "main.py", "line": 2, "name": "<module>" },
    ])
}

#[derive(Clone)]
pub struct Block {
    pub address: u64,
    pub size: u64,
    pub requested: u64,
    pub pending: bool,
    site: String,
}

pub struct Segment {
    address: u64,
    pub size: u64,
    pub stream: u64,
    pub private: bool,
    /// In order of address.
    pub blocks: Vec<Block>,
}

impl Segment {
    /// The size and address of each free block.
    pub fn gaps(&self) -> impl Iterator<Item = (u64, u64)> {
        let starts =
            [self.address].into_iter().chain(self.blocks.iter().map(|b| b.address + b.size));
        let ends = self.blocks.iter().map(|block| block.address).chain([self.address + self.size]);
        starts.zip(ends).map(|(start, end)| (end - start, start)).filter(|gap| gap.0 > 0)
    }
}

/// Best fit within one stream and one pool, for buffers above 1 MiB.
#[derive(Default)]
pub struct Gpu {
    pub segments: Vec<Segment>,
    pub history: Vec<Value>,
    /// Where the next requests go.
    pub stream: u64,
    pub private: bool,
    top: u64,
}

impl Gpu {
    pub fn with(&mut self, stream: u64, private: bool) -> &mut Self {
        (self.stream, self.private) = (stream, private);
        self
    }

    /// Returns the address.
    pub fn alloc(&mut self, requested: u64, site: &str) -> u64 {
        let (stream, private) = (self.stream, self.private);
        let ours = self
            .segments
            .iter()
            .enumerate()
            .filter(|(_, s)| (s.stream, s.private) == (stream, private));
        let gaps = ours.flat_map(|(at, segment)| segment.gaps().map(move |gap| (gap, at)));
        let Some(((room, address), at)) = gaps.filter(|((room, _), _)| *room >= requested).min()
        else {
            let (address, size) = ((1 << 40) + self.top, requested.next_multiple_of(2 * MIB));
            self.top += size;
            self.segments.push(Segment { address, size, stream, private, blocks: Vec::new() });
            self.log("segment_alloc", address, size, stream, site);
            return self.alloc(requested, site);
        };
        let size = if room - requested > MIB { requested } else { room };
        let blocks = &mut self.segments[at].blocks;
        blocks.push(Block { address, size, requested, pending: false, site: site.to_owned() });
        blocks.sort_by_key(|block| block.address);
        self.log("alloc", address, requested, stream, site);
        address
    }

    /// The first half of a free, or the second if the first has happened.
    pub fn step_free(&mut self, address: u64) {
        let segment = self.segments.iter_mut().rfind(|segment| segment.address <= address).unwrap();
        let at = segment.blocks.iter().position(|block| block.address == address).unwrap();
        let (size, stream) = (segment.blocks[at].requested, segment.stream);
        let completes = std::mem::replace(&mut segment.blocks[at].pending, true);
        if completes {
            segment.blocks.remove(at);
        }
        let action = if completes { "free_completed" } else { "free_requested" };
        self.log(action, address, size, stream, "freed_here.py");
    }

    pub fn free(&mut self, address: u64) {
        self.step_free(address);
        self.step_free(address);
    }

    /// Gives back one empty segment, if there is one.
    pub fn trim(&mut self) {
        if let Some(at) = self.segments.iter().position(|s| s.blocks.is_empty() && !s.private) {
            let Segment { address, size, stream, .. } = self.segments.remove(at);
            self.log("segment_free", address, size, stream, "trim.py");
        }
    }

    pub fn fail(&mut self, size: u64, device_free: u64) {
        let (stream, frames) = (self.stream, stack("asks.py"));
        self.history.push(json!({ "action": "oom", "size": size, "device_free": device_free, "stream": stream, "frames": frames }));
    }

    pub fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.segments.iter().flat_map(|segment| &segment.blocks)
    }

    pub fn file(&self) -> Vec<u8> {
        pickle(&snapshot(&[self]))
    }

    fn log(&mut self, action: &str, address: u64, size: u64, stream: u64, site: &str) {
        let frames = stack(site);
        self.history.push(json!({ "action": action, "addr": address, "size": size, "stream": stream, "frames": frames }));
    }

    fn listed(&self, device: u64) -> impl Iterator<Item = Value> {
        self.segments.iter().map(move |segment| {
            let used = segment.blocks.iter().map(|Block { address, size, requested, pending, site }| {
                let state = if *pending { "active_pending_free" } else { "active_allocated" };
                json!({ "address": address, "size": size, "requested_size": requested, "state": state, "frames": stack(site) })
            });
            let free = segment.gaps().map(|(size, address)| {
                json!({ "address": address, "size": size, "requested_size": 7, "state": "inactive", "frames": [] })
            });
            let mut blocks = Vec::from_iter(used.chain(free));
            blocks.sort_by_key(|block| block["address"].as_u64());
            json!({
                "device": device,
                "address": segment.address,
                "total_size": segment.size,
                "stream": segment.stream,
                "segment_type": "large",
                "segment_pool_id": [0, u8::from(segment.private)],
                "blocks": blocks,
            })
        })
    }
}
