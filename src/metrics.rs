//! Prometheus collectors that read counters at scrape time, so that nothing waits for a scrape.
//!
//! Label vectors are not used: they hash their values with no separator, and so would merge
//! (`a1`, `1`) with (`a`, `11`).

use std::collections::HashMap;
use std::sync::Arc;

use prometheus::core::{Collector, Desc, Describer};
use prometheus::proto::MetricFamily;
use prometheus::{Counter, Gauge, Opts, Registry};

use crate::{Error, Result};

/// The `stage` of [`Spool::register_metrics`](crate::Spool::register_metrics): a string, or `None`
/// for series without that label.
pub trait StageLabel {
    /// The label's value, which is empty if there is none.
    fn get_value(&self) -> &str;
}

impl<T: AsRef<str> + ?Sized> StageLabel for &T {
    fn get_value(&self) -> &str {
        (*self).as_ref()
    }
}

impl StageLabel for Option<&str> {
    fn get_value(&self) -> &str {
        self.unwrap_or_default()
    }
}

/// One series at one moment. A name that ends in `_total` is a counter, and any other a gauge.
pub(crate) struct Sample {
    name: &'static str,
    help: &'static str,
    labels: HashMap<String, String>,
    value: f64,
}

impl Sample {
    pub fn new(name: &'static str, help: &'static str, value: f64) -> Sample {
        Sample {
            name,
            help,
            labels: HashMap::new(),
            value,
        }
    }

    pub fn count(name: &'static str, help: &'static str, value: u64) -> Sample {
        Sample::new(name, help, value as f64)
    }

    pub fn label(mut self, name: &str, value: impl ToString) -> Sample {
        self.labels.insert(name.into(), value.to_string());
        self
    }

    fn options(self) -> Opts {
        Opts::new(self.name, self.help).const_labels(self.labels)
    }

    fn collect(mut self) -> prometheus::Result<Vec<MetricFamily>> {
        // To Prometheus an empty label is an absent one, but a registry needs it in every claim.
        self.labels.retain(|_, value| !value.is_empty());
        let value = self.value;
        if self.name.ends_with("_total") {
            let counter = Counter::with_opts(self.options())?;
            counter.inc_by(value);
            return Ok(counter.collect());
        }
        let gauge = Gauge::with_opts(self.options())?;
        gauge.set(value);
        Ok(gauge.collect())
    }
}

type Sampler = Arc<dyn Fn() -> Vec<Sample> + Send + Sync>;

/// One series' place in a registry. A registry knows a collector by the sum of its series' hashes,
/// and such sums collide among a thousand ordinary labels; so each series is a collector.
#[derive(Clone)]
struct Claim {
    desc: Desc,
    /// One claim collects for all, so that a scrape sees them at one moment.
    sampler: Option<Sampler>,
}

impl Collector for Claim {
    fn desc(&self) -> Vec<&Desc> {
        vec![&self.desc]
    }

    fn collect(&self) -> Vec<MetricFamily> {
        let samples = self.sampler.iter().flat_map(|sample| sample());
        // The names were checked when they were registered.
        samples.flat_map(Sample::collect).flatten().collect()
    }
}

/// Keeps series in a registry until it is dropped.
pub(crate) struct Registration {
    registry: Registry,
    claims: Vec<Claim>,
}

impl Registration {
    /// It claims the series that `sample` gives now. Any that come later must have labels which
    /// one of those makes unique.
    pub fn new(
        registry: &Registry,
        sample: impl Fn() -> Vec<Sample> + Send + Sync + 'static,
    ) -> Result<Registration> {
        let mut registration = Registration {
            registry: registry.clone(),
            claims: Vec::new(),
        };
        let sampler: Sampler = Arc::new(sample);
        let mut series = sampler();
        while let Some(sample) = series.pop() {
            // Nothing is collected until every series is ours.
            let sampler = series.is_empty().then(|| sampler.clone());
            let claimed = registration.claim(sample, sampler);
            claimed.map_err(|cause| Error::Metrics { cause })?;
        }
        Ok(registration)
    }

    fn claim(&mut self, sample: Sample, sampler: Option<Sampler>) -> prometheus::Result<()> {
        let desc = sample.options().describe()?;
        let claim = Claim { desc, sampler };
        self.registry.register(Box::new(claim.clone()))?;
        self.claims.push(claim);
        Ok(())
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        while let Some(claim) = self.claims.pop() {
            // It fails only if the series is gone already.
            let _ = self.registry.unregister(Box::new(claim));
        }
    }
}
