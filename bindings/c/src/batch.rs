//! Records as a read returns them.

use std::ptr;

use oplog_spool::{Batch, Record};

use crate::pointers::{free, into_handle};

/// Bytes that belong to someone else.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct OplogBytes {
    /// The first byte.
    pub data: *const u8,
    /// How many there are.
    pub len: usize,
}

impl OplogBytes {
    pub(crate) const NONE: OplogBytes = OplogBytes {
        data: ptr::null(),
        len: 0,
    };

    pub(crate) fn of(bytes: &[u8]) -> OplogBytes {
        OplogBytes {
            data: bytes.as_ptr(),
            len: bytes.len(),
        }
    }
}

/// One record. Its bytes belong to its batch.
#[repr(C)]
pub struct OplogRecord {
    /// Its sequence number.
    pub seq: u64,
    /// The BSON document.
    pub document: OplogBytes,
    /// If it was put as a payload, that part of the document. Otherwise `data` is NULL.
    pub payload: OplogBytes,
}

impl OplogRecord {
    #[inline]
    pub(crate) fn of(record: Record<'_>) -> OplogRecord {
        OplogRecord {
            seq: record.seq(),
            document: OplogBytes::of(record.bytes()),
            payload: record.payload().map_or(OplogBytes::NONE, OplogBytes::of),
        }
    }
}

/// Consecutive records. They stay valid until it is freed, even after the spool is closed.
pub struct OplogBatch {
    records: Vec<OplogRecord>,
    _owner: Box<dyn Send + Sync>,
}

impl OplogBatch {
    pub(crate) fn of(batch: Batch) -> *mut OplogBatch {
        let batch = Box::new(batch);
        let mut records = Vec::with_capacity(batch.len());
        records.extend(batch.iter().map(OplogRecord::of));
        into_handle(OplogBatch {
            records,
            _owner: batch,
        })
    }

    /// A batch of one document or none, whose number is not known.
    pub(crate) fn of_document(bytes: Option<Vec<u8>>) -> *mut OplogBatch {
        let records = Vec::from_iter(bytes.iter().map(|bytes| OplogRecord {
            seq: 0,
            document: OplogBytes::of(bytes),
            payload: OplogBytes::NONE,
        }));
        into_handle(OplogBatch {
            records,
            _owner: Box::new(bytes),
        })
    }
}

/// The number of records, which is 0 for NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_batch_len(batch: *const OplogBatch) -> usize {
    unsafe { batch.as_ref() }.map_or(0, |batch| batch.records.len())
}

/// The array of its records, in order, or NULL if there are none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_batch_records(batch: *const OplogBatch) -> *const OplogRecord {
    let batch = unsafe { batch.as_ref() }.filter(|batch| !batch.records.is_empty());
    batch.map_or(ptr::null(), |batch| batch.records.as_ptr())
}

/// Frees a batch, and with it its records' bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_batch_free(batch: *mut OplogBatch) {
    unsafe { free(batch) }
}
