//! Bounds on one read.

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub records: usize,
    /// The first record may exceed it.
    pub bytes: usize,
}

impl Limits {
    pub const DEFAULT_BYTES: usize = 16 << 20;

    /// For streaming: small enough that a batch is still in the processor's cache when it is used.
    pub const STREAM: Limits = Limits {
        records: usize::MAX,
        bytes: 512 << 10,
    };

    pub fn records(records: usize) -> Limits {
        Limits {
            records,
            bytes: Limits::DEFAULT_BYTES,
        }
    }
}

/// What is left of a read's bound in bytes.
#[derive(Clone, Copy)]
pub(crate) struct Budget {
    bytes: usize,
    is_untouched: bool,
    has_refused: bool,
}

impl Budget {
    pub fn new(bytes: usize) -> Budget {
        Budget {
            bytes,
            is_untouched: true,
            has_refused: false,
        }
    }

    /// Takes a record of this length from the budget, if it fits. The first always does.
    #[inline]
    pub fn spend(&mut self, bytes: usize) -> bool {
        if bytes > self.bytes && !self.is_untouched {
            self.has_refused = true;
            return false;
        }
        self.bytes = self.bytes.saturating_sub(bytes);
        self.is_untouched = false;
        true
    }

    pub fn is_spent(&self) -> bool {
        self.has_refused
    }
}
