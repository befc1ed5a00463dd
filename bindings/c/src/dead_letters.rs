//! Listing, resubmitting and purging dead letters.

use std::ffi::c_char;
use std::ptr;

use oplog_spool::ingest::DeadLetter;
use oplog_spool::inspect::DeadLetters;

use crate::batch::{OplogBytes, OplogRecord};
use crate::error::{OplogError, guarded};
use crate::pointers::{path, write_if_wanted};
use crate::sink::OplogEvent;

/// A dead letter. Its pointers are valid only during the call that gets it.
#[repr(C)]
pub struct OplogDeadLetter {
    /// The name of its worker. In an ingest directory, `data` is NULL.
    pub worker: OplogBytes,
    /// Its shard, or 0 for a worker's letter.
    pub shard: u32,
    /// The attempts that its worker made, or 0 in an ingest directory.
    pub attempts: u32,
    /// The ID in the event's key, or the ID of the worker's spool.
    pub instance: OplogBytes,
    /// Its original sequence number.
    pub seq: u64,
    /// 1, or the number of events that a hole has taken.
    pub count: u64,
    /// The last error, in UTF-8.
    pub reason: OplogBytes,
    /// When it was set aside, in milliseconds since 1970.
    pub set_aside_at_ms: i64,
    /// Whether it waits for its worker or shard to take it back.
    pub is_resubmitted: bool,
    /// The record, or NULL for a hole.
    pub record: *const OplogRecord,
    /// The event, or NULL for a hole or a worker's letter.
    pub event: *const OplogEvent,
}

/// A function that is called with each dead letter, on the calling thread.
pub type OplogDeadLetterVisitor =
    Option<unsafe extern "C" fn(context: usize, letter: *const OplogDeadLetter) -> bool>;

/// Returns `true` if there is no `visitor`.
unsafe fn visit_letter(
    visitor: OplogDeadLetterVisitor,
    context: usize,
    letter: &DeadLetter,
) -> bool {
    let Some(visitor) = visitor else {
        return true;
    };
    let (record, event) = (
        letter.record().map(OplogRecord::of),
        letter.event().as_ref().map(OplogEvent::of),
    );
    let instance = letter.instance.to_string();
    let translated = OplogDeadLetter {
        worker: letter
            .worker
            .as_ref()
            .map_or(OplogBytes::NONE, |name| OplogBytes::of(name.as_bytes())),
        shard: letter.shard.unwrap_or(0),
        attempts: letter.attempts.unwrap_or(0),
        instance: OplogBytes::of(instance.as_bytes()),
        seq: letter.seqs.start,
        count: letter.seqs.end - letter.seqs.start,
        reason: OplogBytes::of(letter.reason.as_bytes()),
        set_aside_at_ms: letter.set_aside_at.timestamp_millis(),
        is_resubmitted: letter.is_resubmitted,
        record: record.as_ref().map_or(ptr::null(), ptr::from_ref),
        event: event.as_ref().map_or(ptr::null(), ptr::from_ref),
    };
    unsafe { visitor(context, &translated) }
}

/// Calls `visit` with each dead letter of the spool or ingest directory `dir`, which may be in use, until
/// it returns false. If some are damaged, it visits the others and then fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_dead_letters_list(
    dir: *const c_char,
    visit: OplogDeadLetterVisitor,
    context: usize,
) -> *mut OplogError {
    guarded(|| {
        visit.ok_or_else(|| OplogError::invalid("the function is NULL"))?;
        let mut result = Ok(());
        for letter in DeadLetters::open(unsafe { path(dir) }?)?.list()? {
            match letter {
                Ok(letter) if unsafe { visit_letter(visit, context, &letter) } => {}
                Ok(_) => break,
                Err(error) => result = result.and(Err(error)),
            }
        }
        Ok(result?)
    })
}

/// Has the letters for which `filter` returns true delivered again, or all of them if it is NULL. It
/// gives their number unless `count` is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_dead_letters_resubmit(
    dir: *const c_char,
    filter: OplogDeadLetterVisitor,
    context: usize,
    count: *mut u64,
) -> *mut OplogError {
    guarded(|| unsafe {
        let letters = DeadLetters::open(path(dir)?)?;
        write_if_wanted(
            count,
            letters.resubmit(|letter| visit_letter(filter, context, letter))?,
        );
        Ok(())
    })
}

/// Like `oplog_dead_letters_resubmit`, but deletes the letters.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_dead_letters_purge(
    dir: *const c_char,
    filter: OplogDeadLetterVisitor,
    context: usize,
    count: *mut u64,
) -> *mut OplogError {
    guarded(|| unsafe {
        let letters = DeadLetters::open(path(dir)?)?;
        write_if_wanted(
            count,
            letters.purge(|letter| visit_letter(filter, context, letter))?,
        );
        Ok(())
    })
}
