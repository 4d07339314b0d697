//! Ranges that may overlap, each with a value. Every operation takes logarithmic time, and none uses
//! `malloc`.
//!
//! It is a treap, ordered by start, in which each node knows the highest end below it.

use std::ops::{Index, IndexMut, Range};

use crate::os::{Result, Slab};

/// Names an entry until it is removed.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct Id(u32);

type Link = Option<Id>;

struct Node<T> {
    range: Range<usize>,
    value: T,
    highest_end: usize,
    /// The first child of a free node is the next free one.
    children: [Link; 2],
}

/// Its values are never dropped.
pub struct Intervals<T> {
    nodes: Slab<Node<T>>,
    root: Link,
    free: Link,
    length: usize,
}

impl<T> Default for Intervals<T> {
    fn default() -> Self {
        Self { nodes: Slab::default(), root: None, free: None, length: 0 }
    }
}

/// A hash of the id stands in for a random number.
fn priority(id: Id) -> u64 {
    let mixed = u64::from(id.0).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ (mixed >> 32)).wrapping_mul(0xbf58_476d_1ce4_e5b9)
}

impl<T> Intervals<T> {
    pub fn len(&self) -> usize {
        self.length
    }

    /// Sees to it that this many insertions succeed.
    pub fn reserve(&mut self, more: usize) -> Result<()> {
        self.nodes.reserve(more)
    }

    pub fn insert(&mut self, range: Range<usize>, value: T) -> Result<Id> {
        let node = Node { highest_end: range.end, range, value, children: [None; 2] };
        let id = match self.free {
            Some(id) => {
                self.free = std::mem::replace(self.node_mut(id), node).children[0];
                id
            }
            None => self.nodes.push(node).map(|()| Id(self.nodes.len() as u32 - 1))?,
        };
        let [before, after] = self.split(self.root, id);
        let before = self.merge(before, Some(id));
        self.root = self.merge(before, after);
        self.length += 1;
        Ok(id)
    }

    pub fn remove(&mut self, id: Id) {
        let [before, after] = self.split(self.root, id);
        self.root = self.merge(before, after);
        self.node_mut(id).children[0] = self.free.replace(id);
        self.length -= 1;
    }

    pub fn range(&self, id: Id) -> Range<usize> {
        self.node(id).range.clone()
    }

    /// The first entry that overlaps `range`, of those that follow `previous`.
    pub fn next(&self, range: &Range<usize>, previous: Option<Id>) -> Option<Id> {
        self.search(self.root.filter(|_| !range.is_empty()), range, previous)
    }

    /// The entries that overlap `range`, in the order of their starts.
    pub fn overlapping(&self, range: &Range<usize>) -> impl Iterator<Item = Id> {
        std::iter::successors(self.next(range, None), |&id| self.next(range, Some(id)))
    }

    pub fn overlaps(&self, range: &Range<usize>) -> bool {
        self.next(range, None).is_some()
    }

    fn search(&self, tree: Link, range: &Range<usize>, previous: Option<Id>) -> Option<Id> {
        let id = tree.filter(|&id| self.node(id).highest_end > range.start)?;
        let Node { range: own, children: [left, right], .. } = self.node(id);
        if previous.is_none_or(|previous| self.key(previous) < self.key(id)) {
            let found = self.search(*left, range, previous);
            if found.is_some() || own.start >= range.end {
                return found;
            }
            if own.end > range.start {
                return Some(id);
            }
        }
        self.search(*right, range, previous)
    }

    /// The nodes before `pivot`, and those after it.
    fn split(&mut self, tree: Link, pivot: Id) -> [Link; 2] {
        let Some(id) = tree else { return [None; 2] };
        if id == pivot {
            return self.node(id).children;
        }
        let side = usize::from(self.key(id) < self.key(pivot));
        let mut halves = self.split(self.node(id).children[side], pivot);
        halves[1 - side] = self.attach(id, side, halves[1 - side]);
        halves
    }

    fn merge(&mut self, before: Link, after: Link) -> Link {
        let (Some(first), Some(second)) = (before, after) else { return before.or(after) };
        if priority(first) > priority(second) {
            let child = self.merge(self.node(first).children[1], after);
            self.attach(first, 1, child)
        } else {
            let child = self.merge(before, self.node(second).children[0]);
            self.attach(second, 0, child)
        }
    }

    fn attach(&mut self, id: Id, side: usize, child: Link) -> Link {
        self.node_mut(id).children[side] = child;
        let ends = self.node(id).children.into_iter().flatten().map(|it| self.node(it).highest_end);
        self.node_mut(id).highest_end = ends.fold(self.node(id).range.end, usize::max);
        Some(id)
    }

    fn key(&self, id: Id) -> (usize, Id) {
        (self.node(id).range.start, id)
    }

    fn node(&self, id: Id) -> &Node<T> {
        &self.nodes[id.0 as usize]
    }

    fn node_mut(&mut self, id: Id) -> &mut Node<T> {
        &mut self.nodes[id.0 as usize]
    }
}

impl<T> Index<Id> for Intervals<T> {
    type Output = T;

    fn index(&self, id: Id) -> &T {
        &self.node(id).value
    }
}

impl<T> IndexMut<Id> for Intervals<T> {
    fn index_mut(&mut self, id: Id) -> &mut T {
        &mut self.node_mut(id).value
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ranges::common;

    #[test]
    fn searches_agree_with_a_list() {
        let (mut tree, mut list) = (Intervals::default(), Vec::new());
        let mut random = fastrand::Rng::with_seed(1);
        for round in 0..3000 {
            let start = random.usize(..500);
            let range = start..start + random.usize(1..60);
            if list.len() < random.usize(1..300) {
                list.push((range.clone(), tree.insert(range.clone(), round).unwrap(), round));
            } else {
                tree.remove(list.swap_remove(random.usize(..list.len())).1);
            }
            list.sort_by_key(|(range, id, _)| (range.start, id.0));
            let expected = list.iter().filter(|it| common(&it.0, &range).is_some());
            assert!(tree.overlapping(&range).map(|id| tree[id]).eq(expected.map(|it| it.2)));
            assert_eq!(tree.len(), list.len());
        }
    }
}
