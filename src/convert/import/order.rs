//! Noticing imported records whose `ts` does not rise.

use bson::Timestamp;

use crate::format::fields;
use crate::format::timestamp::ShowTs;

pub(super) struct OrderCheck {
    /// The spool's last record before the import, until the input has gone past it.
    last_stored: Option<Vec<u8>>,
    previous: Option<Timestamp>,
    /// The first record that does not rise, and how many do not.
    first: Option<Fall>,
    count: u64,
    /// The place in the input of a copy of `last_stored`.
    repeat: Option<u64>,
}

struct Fall {
    number: u64,
    ts: Timestamp,
    previous: Timestamp,
}

impl OrderCheck {
    pub fn after(last_stored: Option<Vec<u8>>) -> OrderCheck {
        OrderCheck {
            previous: last_stored.as_deref().and_then(fields::ts),
            last_stored,
            first: None,
            count: 0,
            repeat: None,
        }
    }

    /// Takes the record that is at `number` in the input.
    pub fn observe(&mut self, number: u64, record: &[u8]) {
        let Some(ts) = fields::ts(record) else {
            return;
        };
        if let Some(previous) = self.previous.replace(ts)
            && ts <= previous
        {
            self.count += 1;
            self.first.get_or_insert(Fall {
                number,
                ts,
                previous,
            });
        }
        if let Some(last) = &self.last_stored {
            if last == record {
                self.repeat = Some(number);
            } else if Some(ts) > fields::ts(last) {
                self.last_stored = None;
            }
        }
    }

    pub fn warn(&self) {
        let Some(fall) = &self.first else {
            return;
        };
        let mut message = format!(
            "ts does not rise at record {} of the input, where {} follows {}",
            fall.number,
            ShowTs(fall.ts),
            ShowTs(fall.previous)
        );
        if self.count > 1 {
            message += &format!(", nor at {} more", self.count - 1);
        }
        message += ". Every record was kept";
        if let Some(number) = self.repeat {
            message += &format!(
                ". Record {number} repeats the spool's last one, and --skip {number} leaves out \
                 the overlap"
            );
        }
        tracing::warn!("{message}");
    }
}
