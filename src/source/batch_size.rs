//! Keeping a cursor's replies near a size in bytes. The server limits them only by a count of
//! entries, or else at 16 MiB, and a cursor keeps the count that it was opened with.

const INITIAL_ENTRY_COUNT: u32 = 16;

#[derive(Clone, Copy)]
pub(super) struct BatchSizer {
    target_bytes: usize,
    pub entry_count: u32,
}

impl BatchSizer {
    pub fn new(target_bytes: usize) -> BatchSizer {
        BatchSizer {
            target_bytes,
            entry_count: INITIAL_ENTRY_COUNT,
        }
    }

    /// Returns whether a reply was so far from the target that the cursor is to be opened again.
    pub fn observe_reply(&mut self, entry_count: usize, bytes: usize) -> bool {
        let is_too_small =
            entry_count >= self.entry_count as usize && bytes < self.target_bytes / 4;
        if !is_too_small && bytes <= self.target_bytes * 2 {
            return false;
        }
        // It grows in steps, since a few small entries say little about the next ones.
        let ideal =
            (entry_count * self.target_bytes / bytes.max(1)).clamp(1, entry_count.max(1) * 4);
        std::mem::replace(&mut self.entry_count, ideal as u32) != ideal as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_count_settles_for_each_size_of_entry() {
        const TARGET_BYTES: usize = 2 << 20;
        let mut sizer = BatchSizer::new(TARGET_BYTES);
        for entry_bytes in [100, 16 << 20, 500_000, 1000] {
            let mut is_changed = true;
            for _ in 0..10 {
                let count = (sizer.entry_count as usize).min((16 << 20) / entry_bytes);
                is_changed = sizer.observe_reply(count, count * entry_bytes);
            }
            let bytes = sizer.entry_count as usize * entry_bytes;
            assert!(
                !is_changed
                    && (TARGET_BYTES / 4..=entry_bytes.max(TARGET_BYTES * 2)).contains(&bytes)
            );
        }
        assert!(!sizer.observe_reply(0, 200));
    }
}
