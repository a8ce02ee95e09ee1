//! The values of a pickle, packed so that they take about as much memory as the file.
//!
//! Only what a reader can ask about is kept: whole numbers, text, lists, and the entries of
//! dictionaries whose keys are in its vocabulary. Values refer to each other by index, so no input
//! can make reading or dropping them recurse.

use std::rc::Rc;

use hashbrown::HashMap;

use crate::trace::limits;
use crate::{Error, Result};

/// A [`Kind`] in the top three bits, and an index or a small number in the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Value(u32);

#[derive(Clone, Copy)]
enum Kind {
    Small = 1,
    Large,
    Text,
    List,
    Dict,
}

const INDEX_BITS: u32 = 29;

impl Value {
    /// Stands for everything that is not kept.
    pub const OTHER: Self = Self(0);
    pub const TRUE: Self = Self(1);

    fn new(kind: Kind, index: usize) -> Result<Self> {
        if index >= limits::PICKLE_OBJECTS {
            return Err(too_many());
        }
        Ok(Self((kind as u32) << INDEX_BITS | index as u32))
    }

    fn index(self, kind: Kind) -> Option<usize> {
        (self.0 >> INDEX_BITS == kind as u32).then_some(self.0 as usize % (1 << INDEX_BITS))
    }
}

pub(super) fn too_many() -> Error {
    let limit = limits::PICKLE_OBJECTS;
    Error::input(format!("the pickle's number of objects is past the limit of {limit}"))
}

/// The chunk of a container that has no items.
const EMPTY: u32 = 0;

pub(super) struct Objects {
    vocabulary: &'static [&'static str],
    large: Vec<i64>,
    /// Each once, and the vocabulary first.
    texts: Vec<Rc<str>>,
    known: HashMap<Rc<str>, Value>,
    /// For each list and dictionary, where its last chunk starts.
    containers: Vec<u32>,
    /// A pickle fills a container in batches. Each is a chunk: where the next starts, its length,
    /// and its values. A container's last chunk leads back to its first.
    chunks: Vec<u32>,
}

impl Objects {
    pub fn new(vocabulary: &'static [&'static str]) -> Result<Self> {
        let mut objects = Self {
            vocabulary,
            large: Vec::new(),
            texts: Vec::new(),
            known: HashMap::new(),
            containers: Vec::new(),
            chunks: vec![EMPTY, 0],
        };
        vocabulary.iter().try_for_each(|word| objects.add_text(word).map(drop))?;
        Ok(objects)
    }

    pub fn add_integer(&mut self, value: i64) -> Result<Value> {
        match usize::try_from(value) {
            Ok(small) if small < limits::PICKLE_OBJECTS => Value::new(Kind::Small, small),
            _ => {
                self.large.push(value);
                Value::new(Kind::Large, self.large.len() - 1)
            }
        }
    }

    pub fn add_text(&mut self, text: &str) -> Result<Value> {
        if let Some(&value) = self.known.get(text) {
            return Ok(value);
        }
        let (value, text) = (Value::new(Kind::Text, self.texts.len())?, Rc::<str>::from(text));
        self.texts.push(text.clone());
        self.known.insert(text, value);
        Ok(value)
    }

    pub fn add_list(&mut self) -> Result<Value> {
        self.containers.push(EMPTY);
        Value::new(Kind::List, self.containers.len() - 1)
    }

    pub fn add_dict(&mut self) -> Result<Value> {
        self.containers.push(EMPTY);
        Value::new(Kind::Dict, self.containers.len() - 1)
    }

    /// Adds items to a list, or keys and values in turn to a dictionary. False if they fit neither.
    pub fn fill(&mut self, target: Value, values: &[Value]) -> Result<bool> {
        if let Some(list) = target.index(Kind::List) {
            if !values.is_empty() {
                self.start_chunk(list, values.len())?;
                self.chunks.extend(values.iter().map(|value| value.0));
            }
            return Ok(true);
        }
        let (Some(dict), (pairs, [])) = (target.index(Kind::Dict), values.as_chunks()) else {
            return Ok(false);
        };
        for &[key, value] in pairs {
            if key.index(Kind::Text).is_some_and(|word| word < self.vocabulary.len()) {
                self.set(dict, key, value)?;
            }
        }
        Ok(true)
    }

    /// A key is stored once, so no dictionary is longer than the vocabulary.
    fn set(&mut self, dict: usize, key: Value, value: Value) -> Result<()> {
        let known = self.places(dict).step_by(2).find(|&at| self.chunks[at] == key.0);
        if let Some(at) = known {
            self.chunks[at + 1] = value.0;
            return Ok(());
        }
        let last = self.containers[dict] as usize;
        if last != EMPTY as usize && self.chunk(last).end == self.chunks.len() {
            self.chunks[last + 1] += 2;
        } else {
            self.start_chunk(dict, 2)?;
        }
        self.chunks.extend([key.0, value.0]);
        Ok(())
    }

    fn start_chunk(&mut self, container: usize, length: usize) -> Result<()> {
        let start = u32::try_from(self.chunks.len()).map_err(|_| too_many())?;
        let first = match std::mem::replace(&mut self.containers[container], start) {
            EMPTY => start,
            last => std::mem::replace(&mut self.chunks[last as usize], start),
        };
        self.chunks.extend([first, length as u32]);
        Ok(())
    }

    fn chunk(&self, start: usize) -> std::ops::Range<usize> {
        start + 2..start + 2 + self.chunks[start + 1] as usize
    }

    /// Where in `chunks` a container's values are, in order.
    fn places(&self, container: usize) -> impl Iterator<Item = usize> {
        let last = self.containers[container] as usize;
        let next = move |&at: &usize| (at != last).then(|| self.chunks[at] as usize);
        std::iter::successors(Some(self.chunks[last] as usize), next).flat_map(|at| self.chunk(at))
    }

    /// [`Value::OTHER`] if there is no such key, or no dictionary.
    pub fn get(&self, dict: Value, key: &str) -> Value {
        debug_assert!(self.vocabulary.contains(&key), "{key} is not kept");
        let named = |&at: &usize| self.text(Value(self.chunks[at])).is_some_and(|is| &**is == key);
        let at = dict.index(Kind::Dict).and_then(|dict| self.places(dict).step_by(2).find(named));
        at.map_or(Value::OTHER, |at| Value(self.chunks[at + 1]))
    }

    pub fn integer(&self, value: Value) -> Option<i64> {
        let small = value.index(Kind::Small).map(|small| small as i64);
        small.or_else(|| value.index(Kind::Large).map(|at| self.large[at]))
    }

    pub fn text(&self, value: Value) -> Option<&Rc<str>> {
        value.index(Kind::Text).map(|at| &self.texts[at])
    }

    pub fn is_list(&self, value: Value) -> bool {
        value.index(Kind::List).is_some()
    }

    /// The items of a list or tuple, and none of anything else.
    pub fn items(&self, list: Value) -> impl Iterator<Item = Value> {
        let places = list.index(Kind::List).into_iter().flat_map(|list| self.places(list));
        places.map(|at| Value(self.chunks[at]))
    }

    /// Empties the list, which keeps a walk linear however the file shares its lists.
    pub fn take_items(&mut self, list: Value) -> Vec<Value> {
        let items = self.items(list).collect();
        if let Some(list) = list.index(Kind::List) {
            self.containers[list] = EMPTY;
        }
        items
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn containers_that_are_filled_in_turns_keep_their_own_items_in_order() -> Result<()> {
        let mut objects = Objects::new(&["a", "b"])?;
        let (list, dict) = (objects.add_list()?, objects.add_dict()?);
        let keys = [objects.add_text("a")?, objects.add_text("b")?, objects.add_text("c")?];
        let numbers = [-1, 0, 1 << 28, 1 << 29, 7, i64::MAX];
        for (number, key) in numbers.into_iter().zip(keys.into_iter().cycle()) {
            let value = objects.add_integer(number)?;
            assert!(objects.fill(list, &[value])? && objects.fill(dict, &[key, value])?);
        }
        assert!(objects.items(list).map(|item| objects.integer(item)).eq(numbers.map(Some)));
        let latest = ["a", "b"].map(|key| objects.integer(objects.get(dict, key)));
        assert_eq!(latest, [Some(1 << 29), Some(7)]);
        assert_eq!([objects.take_items(list).len(), objects.take_items(list).len()], [6, 0]);
        Ok(())
    }
}
