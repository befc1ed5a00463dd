//! Sharing one sync among all the threads that wait for it, in the order that they came.
//!
//! Callers gather in the open group, and its first member leads it. When the group before has
//! finished and left, the leader closes its own, and does the work once for all. So a caller waits
//! for at most the group that is running and its own. This file does no I/O.

use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::concurrency::atomic::Ordering::SeqCst;
use crate::concurrency::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use crate::concurrency::{Latch, Mutex, Signal, thread};
use crate::error::Result;

/// Where a sync takes less than this, putting a large group to sleep and waking it costs more than
/// the sync. Followers then yield for up to this long before they sleep.
const BRIEF: Duration = Duration::from_micros(400);

/// On a slower disk, a leader gives the last group's members this share of a sync to come back.
const SYNCS_FOR_EACH_GRACE: u32 = 32;

/// What a caller needs on the disk.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Request {
    /// The records up to this one.
    pub seq: u64,
    /// Also the cursor, as it stands once the request has been made.
    pub with_cursor: bool,
}

#[derive(Default)]
pub(crate) struct GroupCommit {
    groups: Mutex<Groups>,
    /// The number of the group that runs, or may run next.
    turn: AtomicU64,
    turn_passed: Signal,
    last_was_brief: AtomicBool,
}

#[derive(Default)]
struct Groups {
    running: Option<Gathering>,
    open: Gathering,
    /// The members that the last group had, and how long its work took.
    last: (usize, Duration),
}

#[derive(Default)]
struct Gathering {
    group: Arc<Group>,
    /// All that its members need.
    request: Request,
}

#[derive(Default)]
pub(crate) struct Group {
    pub number: u64,
    /// Those that have not yet left. Most will be back at once with another record, so the next
    /// group starts only after the last of them.
    members: AtomicUsize,
    has_succeeded: Latch<bool>,
}

impl GroupCommit {
    /// Returns once `work` has met `request`, on this thread or another. If it fails on another,
    /// this one tries again, so that each caller gets an error of its own.
    pub fn run(&self, request: Request, work: impl Fn(Request) -> Result<()>) -> Result<()> {
        loop {
            let (group, is_leader) = self.join(request);
            if is_leader {
                return self.lead(&group, work);
            }
            if self.follow(&group) {
                return Ok(());
            }
        }
    }

    /// Returns the caller's group, and whether it is the first member.
    pub fn join(&self, request: Request) -> (Arc<Group>, bool) {
        let mut groups = self.groups.lock();
        let Groups { running, open, .. } = &mut *groups;
        let Gathering { group, .. } = match running {
            Some(running) if request.seq <= running.request.seq && !request.with_cursor => running,
            _ => {
                open.request.seq = open.request.seq.max(request.seq);
                open.request.with_cursor |= request.with_cursor;
                open
            }
        };
        (group.clone(), group.members.fetch_add(1, SeqCst) == 0)
    }

    pub fn lead(&self, group: &Group, work: impl Fn(Request) -> Result<()>) -> Result<()> {
        // It sleeps, since a thread that is woken runs ahead of those that yield.
        self.turn_passed
            .wait_until(|| self.turn.load(SeqCst) == group.number);

        if !self.last_was_brief.load(SeqCst) {
            let (last_members, last_took) = self.groups.lock().last;
            let all_are_back = || group.members.load(SeqCst) >= last_members;
            yield_until(all_are_back, BRIEF.min(last_took / SYNCS_FOR_EACH_GRACE));
        }

        let mut groups = self.groups.lock();
        assert!(groups.open.group.number == group.number && groups.running.is_none());
        let request = groups.open.request;
        let next = Gathering {
            group: Arc::new(Group {
                number: group.number + 1,
                ..Group::default()
            }),
            request: Request::default(),
        };
        groups.running = Some(mem::replace(&mut groups.open, next));
        drop(groups);

        let mut turn = Turn {
            commit: self,
            group,
            started: Instant::now(),
            has_succeeded: false,
        };
        work(request)?;
        turn.has_succeeded = true;
        Ok(())
    }

    /// Waits for the group to finish, and says whether it succeeded.
    pub fn follow(&self, group: &Group) -> bool {
        if self.last_was_brief.load(SeqCst) {
            yield_until(|| group.has_succeeded.get().is_some(), BRIEF);
        }
        let has_succeeded = *group.has_succeeded.wait();
        self.leave(group);
        has_succeeded
    }

    fn leave(&self, group: &Group) {
        if group.members.fetch_sub(1, SeqCst) == 1 {
            self.turn.store(group.number + 1, SeqCst);
            self.turn_passed.notify();
        }
    }
}

fn yield_until(condition: impl Fn() -> bool, limit: Duration) {
    let started = Instant::now();
    // The model checker's runs must not depend on a clock.
    while !cfg!(shuttle) && !condition() && started.elapsed() < limit {
        thread::yield_now();
    }
}

/// Finishes the running group when it is dropped, so that even a panic leaves nobody waiting.
struct Turn<'a> {
    commit: &'a GroupCommit,
    group: &'a Group,
    started: Instant,
    has_succeeded: bool,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let commit = self.commit;
        let took = self.started.elapsed();
        let mut groups = commit.groups.lock();
        // Nobody joins from here on, so the members can only grow fewer.
        groups.running = None;
        groups.last = (self.group.members.load(SeqCst), took);
        drop(groups);
        commit.last_was_brief.store(took < BRIEF, SeqCst);
        let _ = self.group.has_succeeded.set(self.has_succeeded);
        commit.leave(self.group);
    }
}
