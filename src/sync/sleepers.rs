//! Threads that each sleep until a counter reaches a value of their own.
//!
//! One [`Notification`] for them all would wake every one at each step of the counter. Here each has
//! its own, in a node on its stack, so waiting does not allocate. The nodes form a treap: a search
//! tree by value that is also a heap by a hashed priority, and so has logarithmic depth.
//!
//! 1. A node's links are touched, and others reach the node, only under the lock.
//! 2. Its thread takes it out under the lock before its frame ends, however the wait ended.
//! 3. A thread that finds the tree empty sleeps on the *front* notification, which outlives it, and so
//!    is signalled after the unlock. Woken under the lock, it would preempt its waker and then wait for it.

use std::cell::Cell;

use super::shim::Ordering::{Relaxed, SeqCst};
use super::shim::{AtomicBool, Mutex, fence};
use super::{Deadline, Notification, Os};

/// A value, and a ticket that tells the sleeper from the others there.
type Key = (u64, u64);
/// The lifetime stands for "while it is in the tree" (rule 2).
type Link = Option<&'static Node>;

struct Node {
    key: Key,
    lower: Cell<Link>,
    higher: Cell<Link>,
    /// `None` if it sleeps on the front one.
    woken: Option<Notification<Os>>,
}

#[derive(Default)]
struct Tree {
    root: Link,
    tickets: u64,
}

// SAFETY: only the cells keep a node from being shared, and the lock that is around the tree orders
// every access to them (rule 1).
unsafe impl Send for Tree {}

#[derive(Default)]
pub struct Sleepers {
    /// Mirrors the tree, so that a wake for nobody takes no lock.
    is_occupied: AtomicBool,
    tree: Mutex<Tree>,
    front: Notification<Os>,
}

/// Rule 2.
struct Listing<'a>(&'a Sleepers, &'a Node);

impl Sleepers {
    /// As [`Notification::wait_until`], but only a [`wake`](Self::wake) up to `value` or beyond
    /// ends the sleep.
    pub fn wait_until<T>(
        &self,
        value: u64,
        deadline: Deadline,
        mut check: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        if deadline == Deadline::NOW {
            return check();
        }
        let mut tree = self.tree.lock();
        tree.tickets += 1;
        let (key, woken) = ((value, tree.tickets), tree.root.map(|_| Notification::new()));
        let node = Node { key, lower: Cell::new(None), higher: Cell::new(None), woken };
        let (lower, higher) = split(tree.root, key);
        // SAFETY: only the tree gets this reference. The listing below takes it out again before the
        // node is dropped, in a panic too, and is never forgotten.
        let listed = unsafe { &*std::ptr::from_ref(&node) };
        self.set_root(&mut tree, merge(merge(lower, Some(listed)), higher));
        drop(tree);
        let _listing = Listing(self, &node);
        node.woken.as_ref().unwrap_or(&self.front).wait_until(deadline, check)
    }

    /// Wakes those who wait for `value` or less, for good: each one's next check has to succeed.
    /// With no sleeper it makes no system call and writes nothing.
    #[inline]
    pub fn wake(&self, value: u64) {
        // SeqCst: pairs with the fence that a sleeper passes between its listing and its check.
        fence(SeqCst);
        if self.is_occupied.load(Relaxed) {
            self.wake_listed(value);
        }
    }

    fn wake_listed(&self, value: u64) {
        let mut tree = self.tree.lock();
        let (due, rest) = split(tree.root, (value, u64::MAX));
        self.set_root(&mut tree, rest);
        let has_front = signal_all(due);
        drop(tree);
        if has_front {
            self.front.signal();
        }
    }

    fn set_root(&self, tree: &mut Tree, root: Link) {
        if tree.root.is_some() != root.is_some() {
            self.is_occupied.store(root.is_some(), Relaxed);
        }
        tree.root = root;
    }
}

impl Drop for Listing<'_> {
    /// Even a node that has been woken needs the lock: its waker may not be done with it.
    fn drop(&mut self) {
        let (mut tree, (value, ticket)) = (self.0.tree.lock(), self.1.key);
        let (lower, rest) = split(tree.root, (value, ticket - 1));
        let (own, higher) = split(rest, (value, ticket));
        debug_assert!(own.is_none_or(|own| std::ptr::eq(own, self.1)), "tickets are unique");
        self.0.set_root(&mut tree, merge(lower, higher));
    }
}

impl Node {
    /// Tickets are consecutive, so they are scrambled: two multiplications with a fold between them.
    fn priority(&self) -> u64 {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        let once = self.key.1.wrapping_mul(GOLDEN_RATIO);
        (once ^ (once >> 32)).wrapping_mul(GOLDEN_RATIO)
    }
}

/// The nodes up to and including `key`, and those above it.
fn split(tree: Link, key: Key) -> (Link, Link) {
    let Some(root) = tree else { return (None, None) };
    if root.key <= key {
        let (lower, higher) = split(root.higher.get(), key);
        root.higher.set(lower);
        (tree, higher)
    } else {
        let (lower, higher) = split(root.lower.get(), key);
        root.lower.set(higher);
        (lower, tree)
    }
}

/// Every key of `lower` is below every key of `higher`.
fn merge(lower: Link, higher: Link) -> Link {
    let (Some(low), Some(high)) = (lower, higher) else { return lower.or(higher) };
    debug_assert!(low.key < high.key);
    if low.priority() > high.priority() {
        low.higher.set(merge(low.higher.get(), higher));
        lower
    } else {
        high.lower.set(merge(lower, high.lower.get()));
        higher
    }
}

/// Returns whether one of them sleeps on the front notification, which is still to be signalled.
fn signal_all(tree: Link) -> bool {
    tree.is_some_and(|root| {
        let is_lower = signal_all(root.lower.get());
        root.woken.iter().for_each(Notification::signal);
        is_lower | root.woken.is_none() | signal_all(root.higher.get())
    })
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    fn depth(tree: Link) -> usize {
        tree.map_or(0, |root| 1 + depth(root.lower.get()).max(depth(root.higher.get())))
    }

    /// Lists `count` sleepers on one thread, each inside the check of the one before.
    fn nest(sleepers: &Sleepers, value: &dyn Fn(u64) -> u64, count: u64, then: &dyn Fn()) {
        match count {
            0 => then(),
            _ => drop(sleepers.wait_until(value(count), Deadline::NEVER, || {
                nest(sleepers, value, count - 1, then);
                Some(String::new())
            })),
        }
    }

    #[test]
    fn the_tree_stays_shallow_in_any_order_of_values_and_ends_empty() {
        let orders: [fn(u64) -> u64; 4] = [|n| n, |n| 1000 - n, |_| 7, |n| n * 389 % 1000];
        for value in orders {
            let sleepers = Sleepers::default();
            nest(&sleepers, &value, 1000, &|| {
                assert!((10..30).contains(&depth(sleepers.tree.lock().root)));
                sleepers.wake(499);
                let mut tree = sleepers.tree.lock();
                let (overlooked, rest) = split(tree.root, (499, u64::MAX));
                tree.root = rest;
                assert!(overlooked.is_none() && rest.is_some() == (value(500) != 7));
            });
            assert!(sleepers.tree.lock().root.is_none() && !sleepers.is_occupied.load(Relaxed));
        }
    }
}
