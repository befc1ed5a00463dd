//! The puts.

use std::borrow::Cow;

use oplog_spool::record_from_bytes;

use crate::error::{OplogError, Result, guarded};
use crate::future::{Done, OplogFuture};
use crate::pointers::{handle, items, output, write_if_wanted};
use crate::spool::OplogSpool;

/// A flag for a put: the data is any bytes, and not a BSON document.
pub const OPLOG_PUT_PAYLOAD: u32 = 1;

/// A flag for a put: fail with `OPLOG_CODE_FULL` or `OPLOG_CODE_BUSY` where it would wait. With
/// `sync_each_put`, the record is then safe only once `oplog_spool_synced` says so.
pub const OPLOG_PUT_NO_WAIT: u32 = 2;

fn check_flags(flags: u32, known: u32) -> Result {
    if flags & !known != 0 {
        return Err(OplogError::invalid("a flag does not apply to this call"));
    }
    Ok(())
}

#[inline]
fn record(data: &[u8], flags: u32) -> Result<Cow<'_, [u8]>> {
    if flags & OPLOG_PUT_PAYLOAD == 0 {
        return Ok(data.into());
    }
    Ok(record_from_bytes(data)?.into())
}

unsafe fn records<'a>(
    data: *const u8,
    lens: *const usize,
    count: usize,
    flags: u32,
) -> Result<Vec<Cow<'a, [u8]>>> {
    let lens = unsafe { items(lens, count) }?;
    let total = lens.iter().fold(0, |total, &len| len.saturating_add(total));
    let mut rest = unsafe { items(data, total) }?;
    let mut records = Vec::with_capacity(count);
    for &len in lens {
        let one;
        (one, rest) = rest.split_at(len);
        records.push(record(one, flags)?);
    }
    Ok(records)
}

/// Appends one record, and gives its sequence number unless `seq` is NULL. Once this returns, killing
/// the process cannot undo it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_spool_put(
    spool: *const OplogSpool,
    data: *const u8,
    len: usize,
    flags: u32,
    seq: *mut u64,
) -> *mut OplogError {
    guarded(|| {
        check_flags(flags, OPLOG_PUT_PAYLOAD | OPLOG_PUT_NO_WAIT)?;
        let (spool, record) = unsafe { (&handle(spool)?.0, record(items(data, len)?, flags)?) };
        let put = match flags & OPLOG_PUT_NO_WAIT {
            0 => spool.put(&record)?,
            _ => spool.try_put(&record)?,
        };
        unsafe { write_if_wanted(seq, put) };
        Ok(())
    })
}

/// Appends all of `count` records or none. They lie back to back in `data`, and `lens` has their
/// lengths. It gives the first one's sequence number unless `first_seq` is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_spool_put_batch(
    spool: *const OplogSpool,
    data: *const u8,
    lens: *const usize,
    count: usize,
    flags: u32,
    first_seq: *mut u64,
) -> *mut OplogError {
    guarded(|| {
        check_flags(flags, OPLOG_PUT_PAYLOAD | OPLOG_PUT_NO_WAIT)?;
        let (spool, records) = unsafe { (&handle(spool)?.0, records(data, lens, count, flags)?) };
        let seqs = match flags & OPLOG_PUT_NO_WAIT {
            0 => spool.put_batch(&records)?,
            _ => spool.try_put_batch(&records)?,
        };
        unsafe { write_if_wanted(first_seq, seqs.start) };
        Ok(())
    })
}

/// Like `oplog_spool_put_batch`, but copies the records into a future, which waits for room for as
/// long as that takes. Its outcome has the first sequence number. If it is freed before it is ready,
/// nothing has been put, except that with `sync_each_put` it may have been waiting for its sync.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_spool_put_when_room(
    spool: *const OplogSpool,
    data: *const u8,
    lens: *const usize,
    count: usize,
    flags: u32,
    future: *mut *mut OplogFuture,
) -> *mut OplogError {
    guarded(|| {
        check_flags(flags, OPLOG_PUT_PAYLOAD)?;
        let (spool, out) = unsafe { (handle(spool)?.0.clone(), output(future)?) };
        let records = unsafe { records(data, lens, count, flags) }?;
        let records = Vec::from_iter(records.into_iter().map(Cow::into_owned));
        out.write(OplogFuture::of(async move {
            let seq = spool.put_batch_async(&records).await?.start;
            Ok(Done::Record { shard: 0, seq })
        }));
        Ok(())
    })
}
