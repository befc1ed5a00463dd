//! Prometheus series that are registered when they are first set.

use std::collections::HashMap;
use std::time::Duration;

use oplog_spool::capture::ShardProgress;
use oplog_spool::prometheus::core::Collector;
use oplog_spool::prometheus::{self, GaugeVec, IntCounter, Opts, Registry};

#[derive(Default)]
pub struct Metrics {
    pub registry: Registry,
    gauges: HashMap<&'static str, GaugeVec>,
    counters: HashMap<&'static str, IntCounter>,
    shard_count: usize,
}

impl Metrics {
    pub fn set_gauge(&mut self, name: &'static str, help: &str, value: impl Into<u64>) {
        self.set_sample(name, help, None, value.into() as f64);
    }

    /// In whole seconds, and NaN for `None`.
    pub fn set_lag(&mut self, name: &'static str, help: &str, lag: Option<Duration>) {
        self.set_sample(
            name,
            help,
            None,
            lag.map_or(f64::NAN, |it| it.as_secs() as f64),
        );
    }

    pub fn set_shard_lags(&mut self, shards: &[ShardProgress]) {
        const NAME: &str = "spool_shard_lag_seconds";
        // A removed shard's series must end.
        if std::mem::replace(&mut self.shard_count, shards.len()) > shards.len() {
            self.gauges[NAME].reset();
        }
        let help = "How far the capture of a shard is behind its cluster's time.";
        for shard in shards {
            self.set_sample(
                NAME,
                help,
                Some(("shard", &shard.name)),
                shard.lag.as_secs() as f64,
            );
        }
    }

    /// `label` is a name and a value.
    pub fn set_sample(
        &mut self,
        name: &'static str,
        help: &str,
        label: Option<(&str, &str)>,
        value: f64,
    ) {
        let (label_name, label_value) = label.unzip();
        let create = || {
            register(
                &self.registry,
                GaugeVec::new(Opts::new(name, help), label_name.as_slice()),
            )
        };
        let gauge = self.gauges.entry(name).or_insert_with(create);
        gauge.with_label_values(label_value.as_slice()).set(value);
    }

    pub fn set_counter(&mut self, name: &'static str, help: &str, total: u64) {
        let create = || register(&self.registry, IntCounter::new(name, help));
        let counter = self.counters.entry(name).or_insert_with(create);
        counter.inc_by(total.saturating_sub(counter.get()));
    }
}

fn register<C: Collector + Clone + 'static>(
    registry: &Registry,
    created: prometheus::Result<C>,
) -> C {
    let collector = created.expect("the name is valid");
    let registered = registry.register(Box::new(collector.clone()));
    registered.map(|()| collector).expect("the name is unique")
}
