//! A sequence of server-side oplog cursors, each checked to continue the previous one.

use std::time::{Duration, Instant};

use futures_lite::StreamExt;
use mongodb::raw_batch_cursor::RawBatchCursor;

use super::batch::OplogBatch;
use super::batch_size::BatchSizer;
use super::queries::{self, ZERO, explain_read_error, parse_op_time};
use super::stall::Stall;
use super::start::{self, Start};
use crate::Result;
use crate::mongo::driver_error::transient_error;
use crate::mongo::member::Member;
use crate::mongo::runtime::with_timeout;
use crate::mongo::session::DocumentBatch;
use crate::mongo::topology::Topology;

/// An idle primary writes a no-op every ten seconds. A member that is silent for much longer may
/// be partitioned from the others, which its cursor does not report.
pub(crate) const MAX_IDLE_TIME: Duration = Duration::from_secs(30);
/// The maximum reply timeout, as a multiple of the URI's.
const MAX_TIMEOUT_FACTOR: u32 = 32;

/// A position in the oplog that survives reconnections and failovers.
pub(super) struct ResumingCursor {
    topology: Topology,
    /// Where the next server-side cursor would start.
    pub next: Start,
    /// Whether `next` has yet to be moved out of any transaction.
    may_cut_transaction: bool,
    open: Option<OpenCursor>,
    /// The member that was selected last.
    pub member_name: Option<String>,
    /// Grows while replies are slow, or a slow link could never deliver a large one.
    reply_timeout: Duration,
    /// `None` for replies of the largest size.
    sizer: Option<BatchSizer>,
}

struct OpenCursor {
    member: Member,
    replies: RawBatchCursor,
    /// Whether the first entry has been checked.
    has_joined: bool,
    stall: Stall,
}

impl ResumingCursor {
    pub fn new(topology: Topology, start: Start, reply_bytes: Option<usize>) -> ResumingCursor {
        ResumingCursor {
            reply_timeout: topology.settings.reply_timeout,
            topology,
            // Nothing comes before the oldest entry.
            may_cut_transaction: matches!(start, Start::At(ts) if ts != ZERO),
            next: start,
            open: None,
            member_name: None,
            sizer: reply_bytes.map(BatchSizer::new),
        }
    }

    pub fn has_joined(&self) -> bool {
        self.open.as_ref().is_some_and(|open| open.has_joined)
    }

    pub fn stall_cause(&self) -> Option<&'static str> {
        self.open.as_ref()?.stall.cause
    }

    /// The server's next reply, which is empty after a second with nothing new. After an error,
    /// the next call opens a new cursor.
    pub async fn fetch_batch(&mut self) -> Result<OplogBatch> {
        loop {
            let mut open = match self.open.take() {
                Some(open) if open.stall.started_at.elapsed() < MAX_IDLE_TIME => open,
                _ => self.open_cursor().await?,
            };
            let mut batch = self.next_reply(&mut open).await?;
            if batch.is_empty() {
                open.stall.update_cause(&open.member).await?;
            } else {
                open.stall = Stall::new();
            }
            let first = batch.iter().next();
            if let Some(first) = first.filter(|_| !open.has_joined) {
                self.next.check_continuity(&open.member, first).await?;
                if self.may_cut_transaction && self.move_start_back(&open.member, first).await? {
                    continue;
                }
                batch.starts_with_duplicate = !matches!(self.next, Start::At(_));
                open.has_joined = true;
            }
            if let Some(last) = batch.iter().last() {
                self.next = Start::AfterEntry(last.to_vec());
            }
            let needs_resize =
                self.sizer
                    .as_mut()
                    .zip(batch.reply.as_ref())
                    .is_some_and(|(sizer, reply)| {
                        sizer.observe_reply(reply.iter().count(), reply.reply().len())
                    });
            self.open = (!needs_resize).then_some(open);
            return Ok(batch);
        }
    }

    async fn open_cursor(&mut self) -> Result<OpenCursor> {
        // The cursor starts with the last entry returned, or a rollover would look like any resume.
        let ts = self.next.to_op_time()?.ts;
        let mut member = self.topology.select_preferred().await?;
        member.reply_timeout = self.reply_timeout;
        self.member_name = Some(member.name.clone());
        let replies = self
            .await_reply(queries::open_tailable_cursor(
                &member,
                ts,
                self.sizer.map(|it| it.entry_count),
            ))
            .await??;
        Ok(OpenCursor {
            member,
            replies,
            has_joined: false,
            stall: Stall::new(),
        })
    }

    async fn next_reply(&mut self, open: &mut OpenCursor) -> Result<OplogBatch> {
        let requested_at = Instant::now();
        let reply = self.await_reply(open.replies.next()).await?;
        let reply = reply.ok_or_else(|| transient_error("the server closed the cursor"))?;
        let reply = reply.map_err(|error| explain_read_error(error, "local"))?;
        let reply = Some(DocumentBatch::new(reply)?);
        // A cursor's first reply is small, and says nothing about the link.
        if open.has_joined {
            self.set_reply_timeout(requested_at.elapsed() * 2);
        }
        Ok(OplogBatch {
            reply,
            starts_with_duplicate: false,
        })
    }

    async fn await_reply<T>(&mut self, reply: impl Future<Output = T>) -> Result<T> {
        let result = with_timeout(self.reply_timeout, reply).await;
        if result.is_err() {
            self.set_reply_timeout(self.reply_timeout * 2);
        }
        result
    }

    fn set_reply_timeout(&mut self, timeout: Duration) {
        let minimum = self.topology.settings.reply_timeout;
        self.reply_timeout = timeout.clamp(minimum, minimum * MAX_TIMEOUT_FACTOR);
    }

    /// Returns whether `first` lies inside a transaction, so that the start had to move.
    async fn move_start_back(&mut self, member: &Member, first: &[u8]) -> Result<bool> {
        let ts = parse_op_time(first)?.ts;
        let result = start::find_transaction_boundary(member, ts).await;
        // The search reads a minute of the oplog, which can be slow on a busy member.
        let start = result.inspect_err(|_| self.set_reply_timeout(self.reply_timeout * 2))?;
        (self.next, self.may_cut_transaction) = (Start::At(start), false);
        Ok(start < ts)
    }
}
