//! Members that live and die as a model says.

pub const MEMBER_BITS: u32 = 40;

/// The id of a member that is gone. A model acts as it only before it starts any thread.
pub const DEAD: u64 = 9;

pub struct Member(pub u64);

impl Member {
    pub fn id(&self) -> u64 {
        self.0
    }

    pub fn is_gone(&self, id: u64) -> bool {
        id == DEAD
    }
}
