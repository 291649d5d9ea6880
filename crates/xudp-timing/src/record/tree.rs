//! A thread's call tree. A node is a stage at one place in the nesting.

use super::{Ledger, Stage};

pub(crate) type NodeId = u8;
pub(super) const NODES: usize = 1 << NodeId::BITS;
/// The parent of outermost stages. It is no stage itself.
pub(super) const TOP: NodeId = 0;

/// Twice the nodes, so that a search is short and always meets a free slot.
const SLOTS: usize = 2 * NODES;

#[derive(Clone, Copy, Default)]
struct Slot {
    /// The stage's address; 0 in a free slot.
    stage: usize,
    parent: NodeId,
    node: NodeId,
}

/// An open-addressed table from parent and stage to node.
pub(super) struct Tree {
    slots: [Slot; SLOTS],
    newest: NodeId,
}

impl Tree {
    pub fn new() -> Self {
        Self {
            slots: [Slot::default(); SLOTS],
            newest: TOP,
        }
    }

    /// `None` if the node is new and the tree is full.
    #[inline]
    pub fn child(
        &mut self,
        parent: NodeId,
        stage: &'static Stage,
        ledger: &Ledger,
    ) -> Option<NodeId> {
        let address = std::ptr::from_ref(stage).addr();
        // Stages are mostly declared side by side, which this keeps in neighbouring slots.
        let mut index = address / size_of::<Stage>() + usize::from(parent) * 37;
        loop {
            let slot = self.slots[index % SLOTS];
            if slot.stage == address && slot.parent == parent {
                return Some(slot.node);
            }
            if slot.stage == 0 {
                return self.insert(index % SLOTS, parent, stage, ledger);
            }
            index += 1;
        }
    }

    #[cold]
    fn insert(
        &mut self,
        index: usize,
        parent: NodeId,
        stage: &'static Stage,
        ledger: &Ledger,
    ) -> Option<NodeId> {
        let node = self.newest.checked_add(1)?;
        self.newest = node;
        self.slots[index] = Slot {
            stage: std::ptr::from_ref(stage).addr(),
            parent,
            node,
        };
        ledger.declare(node, parent, stage.name());
        Some(node)
    }
}
