//! Reading a worker's records one at a time, past those that an earlier run has finished.

use std::collections::VecDeque;
use std::task::{Context, Poll, Waker};

use futures_util::future::BoxFuture;

use crate::format::seq_set::SeqSet;
use crate::{Acker, Consumer, Error, OwnedRecord, Result};

const BATCH_RECORDS: usize = 256;

pub(super) struct Source {
    /// `None` once the worker has stopped, which frees its name.
    consumer: Option<Consumer>,
    pub acker: Acker,
    buffer: VecDeque<OwnedRecord>,
    /// The first record that has not been returned or skipped.
    next_seq: u64,
    /// Records from `next_seq` on that an earlier run finished out of order.
    finished: SeqSet,
    readable: Option<BoxFuture<'static, Result<()>>>,
    waker: Waker,
}

impl Source {
    /// `waker` is woken when [`Source::read_record`] may have more to return.
    pub fn new(consumer: Consumer, finished: SeqSet, waker: Waker) -> Source {
        Source {
            acker: consumer.acker(),
            next_seq: consumer.position(),
            consumer: Some(consumer),
            buffer: VecDeque::new(),
            finished,
            readable: None,
            waker,
        }
    }

    pub fn restrict_to_synced(&mut self) {
        self.consumer = self.consumer.take().map(Consumer::synced_only);
    }

    pub fn close(&mut self) {
        self.acker.update_read_seq();
        (self.consumer, self.readable) = (None, None);
        self.buffer.clear();
    }

    /// The records up to `write_seq` that are still to be returned.
    pub fn count_unread(&self, write_seq: u64) -> u64 {
        let first_seq = self.next_seq.max(self.acker.get_position());
        let finished = self.finished.iter();
        let finished_count =
            finished.map(|seqs| seqs.end.saturating_sub(seqs.start.max(first_seq)));
        (write_seq + 1).saturating_sub(first_seq + finished_count.sum::<u64>())
    }

    /// The spool's `read_seq` follows once for each batch, and at each poll of the upkeep thread.
    #[inline]
    pub fn acknowledge(&self, seq: u64) -> Result<()> {
        self.acker.store_ack(seq..seq + 1)?;
        if self.buffer.is_empty() {
            self.acker.update_read_seq();
        }
        Ok(())
    }

    /// Returns the next record, or `None` if there is none yet. Call [`Source::skip_finished`] next.
    #[inline]
    pub fn read_record(&mut self) -> Result<Option<OwnedRecord>> {
        if self.buffer.is_empty() {
            self.fill_buffer()?;
        }
        let record = self.buffer.pop_front();
        if let Some(record) = &record {
            self.next_seq = record.seq() + 1;
        }
        Ok(record)
    }

    /// Acknowledges the finished records that come next, and returns the first record after them.
    #[inline]
    pub fn skip_finished(&mut self) -> Result<u64> {
        if !self.finished.is_empty() {
            let end_seq = self.finished.find_first_missing(self.next_seq);
            self.consumer
                .as_mut()
                .ok_or(Error::Closed)?
                .skip_to(end_seq)?;
            self.acker.ack_range(self.next_seq..end_seq)?;
            while self
                .buffer
                .pop_front_if(|record| record.seq() < end_seq)
                .is_some()
            {}
            self.finished.remove_ranges_before(end_seq);
            self.next_seq = end_seq;
        }
        Ok(self.next_seq)
    }

    fn fill_buffer(&mut self) -> Result<()> {
        let consumer = self.consumer.as_mut().ok_or(Error::Closed)?;
        loop {
            let batch = consumer.read_batch(BATCH_RECORDS)?;
            if !batch.is_empty() {
                self.buffer.extend(batch.owned_records());
                return Ok(());
            }
            let readable = self
                .readable
                .get_or_insert_with(|| Box::pin(consumer.wait_readable()));
            let Poll::Ready(result) = readable
                .as_mut()
                .poll(&mut Context::from_waker(&self.waker))
            else {
                return Ok(());
            };
            self.readable = None;
            result?;
        }
    }
}
