//! Bounding the stack that decoding uses. Unoptimised, one level of a `Document` takes about 30 KiB.

use std::any::type_name;
use std::cell::Cell;
use std::hint::black_box;

/// A spawned thread has 2 MiB by default, and the caller needs part of that.
const MAX_STACK_BYTES: usize = 1536 << 10;
/// What one level of an unoptimised `Document` takes when it is decoded from serde's buffer.
const BUFFERED_LEVEL_BYTES: usize = 24 << 10;

pub(super) struct StackLimit {
    start_address: usize,
    /// While serde buffers a value: the usage that decoding it will reach at the current level.
    projected_bytes: Cell<Option<usize>>,
}

impl StackLimit {
    /// In a release build, the depth limit alone bounds the stack.
    pub const IS_ENFORCED: bool = cfg!(debug_assertions);
    /// Records up to this depth need no check.
    pub const UNCHECKED_DEPTH: usize = 16;

    pub fn start() -> StackLimit {
        StackLimit {
            start_address: get_stack_address(),
            projected_bytes: Cell::new(None),
        }
    }

    /// Runs `decode` for one level, unless the stack is at the limit.
    #[inline]
    pub fn run_level<T, E: serde::de::Error>(
        &self,
        decode: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        if !Self::IS_ENFORCED {
            return decode();
        }
        let outer_bytes = self.projected_bytes.get();
        self.check_usage(is_serde_buffer::<T>())?;
        let result = decode();
        self.projected_bytes.set(outer_bytes);
        result
    }

    fn check_usage<E: serde::de::Error>(&self, is_buffered: bool) -> Result<(), E> {
        let mut used_bytes = self.start_address.abs_diff(get_stack_address());
        if is_buffered {
            let projected_bytes =
                self.projected_bytes.get().unwrap_or(used_bytes) + BUFFERED_LEVEL_BYTES;
            self.projected_bytes.set(Some(projected_bytes));
            used_bytes = used_bytes.max(projected_bytes);
        }
        if used_bytes > MAX_STACK_BYTES {
            return Err(E::custom(format_args!(
                "the record nests too deeply to decode within {MAX_STACK_BYTES} bytes of stack in a \
                 debug build: use a release build, or Record::document"
            )));
        }
        Ok(())
    }
}

/// For `flatten` and for untagged or internally tagged enums, serde reads the input into its private
/// type `Content`. It then decodes that without the deserialiser, where no check can run.
fn is_serde_buffer<T>() -> bool {
    let name = type_name::<T>();
    name.starts_with("serde") && name.contains("::Content")
}

#[inline]
fn get_stack_address() -> usize {
    let local = 0u8;
    std::ptr::from_ref(black_box(&local)).addr()
}
