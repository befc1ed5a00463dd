//! Reading the list of shards whenever the merge needs it for a later time, and deriving when each
//! shard joined or left. What a replica set logs outside that period is not the cluster's.

use std::collections::BTreeSet;

use bson::Timestamp;
use parking_lot::Mutex;

use super::clock::TargetClock;
use crate::Error;
use crate::capture::progress::Monitor;
use crate::capture::range::retry_request;
use crate::mongo::cluster_time::SignedTime;
use crate::mongo::probes::Version;
use crate::source::cluster::{Cluster, ListedShard, ShardEvent};

/// The name of a config server that also is a shard.
const CONFIG_SHARD: &str = "config";
/// The first release known to mark the drops with which such a shard ends its removal.
const MIN_CONFIG_REMOVAL_VERSION: Version = Version(8, 0, 23);

/// What the config server has reported.
pub(super) struct Listing {
    /// It has every shard that was added by this time, unless that was removed.
    pub time: Timestamp,
    pub shards: Vec<ListedShard>,
    /// Those since about the previous listing.
    events: Vec<ShardEvent>,
    /// The time of the previous listing, or else of the last merged entry.
    previous_ts: Timestamp,
}

impl Listing {
    /// When a shard was last added or removed.
    pub fn get_change_ts(&self) -> Timestamp {
        let times = self.shards.iter().map(|it| it.topology_time);
        times.max().expect("there is a shard")
    }

    /// The result is exact unless a removal has come too, and otherwise at most two seconds early.
    pub fn find_join_ts(&self, listed: &ListedShard) -> Option<Timestamp> {
        if !self.events.iter().any(|it| it.is_removal) {
            return Some(listed.topology_time);
        }
        let event = self
            .events
            .iter()
            .rfind(|it| it.name == listed.shard.name && !it.is_removal)?;
        let time = event.unix_seconds.saturating_sub(1);
        Some(listed.topology_time.min(Timestamp { time, increment: 0 }))
    }

    /// The result is exact unless another change has followed, and otherwise at most two seconds late.
    pub fn find_removal_ts(&self, name: &str) -> Timestamp {
        let mut later = self
            .events
            .iter()
            .skip_while(|it| it.name != name || !it.is_removal);
        match (later.next(), later.next()) {
            (Some(removal), Some(_)) => {
                let time = removal.unix_seconds + 2;
                self.get_change_ts().min(Timestamp { time, increment: 0 })
            }
            _ => self.get_change_ts(),
        }
    }

    /// Fails if a shard has left unseen. `captured` has the shards that have not been retired, and
    /// `retired` the others.
    pub fn check_removals(
        &self,
        captured: &BTreeSet<String>,
        retired: &BTreeSet<String>,
    ) -> crate::Result<()> {
        for (index, event) in self.events.iter().enumerate() {
            let name = &event.name;
            if !event.is_removal || event.unix_seconds <= self.previous_ts.time {
                continue;
            }
            let is_added_again = self.events[index + 1..].iter().any(|it| it.name == *name);
            let problem = match captured.contains(name) {
                true if is_added_again => "was removed and added again while it was not captured",
                false
                    if !retired.contains(name)
                        || self.events[..index].iter().any(|it| it.name == *name) =>
                {
                    "was removed before it could be captured"
                }
                _ => continue,
            };
            let reason = format!("the shard {name:?} {problem}: begin again in a new directory");
            return Err(Error::CannotResume { reason });
        }
        Ok(())
    }
}

/// Appends to `listings` until `monitor` is stopped. The merge has reached `merged_ts`.
pub(super) fn watch_topology(
    cluster: &Cluster,
    clock: &TargetClock,
    merged_ts: Timestamp,
    listings: &Mutex<Vec<Listing>>,
    monitor: &Monitor,
) -> crate::Result<()> {
    let mut listed_ts = None;
    while !monitor.cancellation.is_cancelled() {
        let Some(time) = clock.wait_until_after(listed_ts) else {
            continue;
        };
        let previous_ts = listed_ts.unwrap_or(merged_ts);
        let listing = retry_request(monitor, || read_listing(cluster, &time, previous_ts))?;
        monitor.update(|progress| progress.outage = None);
        listings.lock().push(listing);
        listed_ts = Some(time.ts);
    }
    Ok(())
}

fn read_listing(
    cluster: &Cluster,
    time: &SignedTime,
    previous_ts: Timestamp,
) -> crate::Result<Listing> {
    let mut listing = Listing {
        time: time.ts,
        shards: cluster.list_shards(Some(time))?,
        events: Vec::new(),
        previous_ts,
    };
    if listing.get_change_ts() > previous_ts {
        listing.events = cluster.list_shard_events(previous_ts)?;
    }
    let is_config_leaving = listing
        .shards
        .iter()
        .any(|it| it.shard.name == CONFIG_SHARD && it.is_draining)
        || listing
            .events
            .iter()
            .any(|it| it.name == CONFIG_SHARD && it.is_removal);
    if is_config_leaving && cluster.start_session()?.get_version()? < MIN_CONFIG_REMOVAL_VERSION {
        let reason = "the config shard is being removed, and before MongoDB 8.0.23 its drops may look like a user's: begin again in a new directory once it has been removed".into();
        return Err(Error::CannotResume { reason });
    }
    Ok(listing)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::source::cluster::Shard;

    fn to_ts(time: u32, increment: u32) -> Timestamp {
        Timestamp { time, increment }
    }

    /// `events` are names with a sign, and their times. The only shard is `b`.
    fn build_listing(topology_time: Timestamp, events: &[(&str, u32)]) -> Listing {
        let shard = Shard {
            name: "b".into(),
            host: String::new(),
        };
        let to_event = |&(text, unix_seconds): &(&str, u32)| ShardEvent {
            name: text[1..].into(),
            is_removal: text.starts_with('-'),
            unix_seconds,
        };
        Listing {
            time: to_ts(1000, 0),
            shards: vec![ListedShard {
                shard,
                topology_time,
                is_draining: false,
            }],
            events: events.iter().map(to_event).collect(),
            previous_ts: to_ts(10, 0),
        }
    }

    #[test]
    fn a_later_change_does_not_move_a_join_or_a_removal() {
        let find_join = |listing: Listing| listing.find_join_ts(&listing.shards[0]);
        assert_eq!(
            find_join(build_listing(to_ts(20, 7), &[("+b", 20)])),
            Some(to_ts(20, 7))
        );
        assert_eq!(
            find_join(build_listing(to_ts(90, 7), &[("+b", 20), ("-a", 90)])),
            Some(to_ts(19, 0))
        );
        assert_eq!(find_join(build_listing(to_ts(90, 7), &[("-a", 90)])), None);
        assert_eq!(
            build_listing(to_ts(20, 7), &[("-a", 20)]).find_removal_ts("a"),
            to_ts(20, 7)
        );
        assert_eq!(
            build_listing(to_ts(90, 7), &[("-a", 20), ("+b", 90)]).find_removal_ts("a"),
            to_ts(22, 0)
        );
    }

    #[test]
    fn a_shard_that_left_unseen_is_rejected() {
        let [captured, retired] = ["a", "old"].map(|name| BTreeSet::from([name.to_owned()]));
        for (events, is_accepted) in [
            (&[("-a", 20)][..], true),
            (&[("-old", 20)], true),
            (&[("-old", 20), ("+old", 30)], true),
            (&[("+c", 20), ("-c", 30)], false),
            (&[("+old", 20), ("-old", 30)], false),
            (&[("-a", 20), ("+a", 30)], false),
        ] {
            let result = build_listing(to_ts(30, 1), events).check_removals(&captured, &retired);
            assert_eq!(result.is_ok(), is_accepted, "{events:?}");
        }
    }
}
