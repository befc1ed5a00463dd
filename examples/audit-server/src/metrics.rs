//! The server's own series, beside those of ingest.

use async_nats::Client;
use async_nats::connection::State;
use oplog_spool::ingest::Ingest;
use prometheus::{IntCounter, IntGauge, Registry, TextEncoder};

/// They exist before the directory is open, since its sink needs them.
#[derive(Clone)]
pub struct Counters {
    pub tenant_conflicts: IntCounter,
    pub conflict_check_failures: IntCounter,
    pub duplicates: IntCounter,
}

impl Counters {
    pub fn new() -> prometheus::Result<Counters> {
        Ok(Counters {
            tenant_conflicts: IntCounter::new(
                "ingest_tenant_conflicts_total",
                "Times that a tenant had two writers.",
            )?,
            conflict_check_failures: IntCounter::new(
                "ingest_conflict_check_failures_total",
                "Checks for conflicts that failed or were incomplete.",
            )?,
            duplicates: IntCounter::new(
                "ingest_duplicates_total",
                "Events dropped for a repeated idempotency key.",
            )?,
        })
    }
}

pub struct Metrics {
    ingest_registry: Registry,
    server_registry: Registry,
    nats: Option<(Client, IntGauge)>,
}

impl Metrics {
    pub fn new(
        ingest: &Ingest,
        counters: &Counters,
        client: Option<Client>,
    ) -> anyhow::Result<Metrics> {
        let labels = [("instance_id".into(), ingest.instance().to_string())];
        let (ingest_registry, server_registry) = (
            Registry::new(),
            Registry::new_custom(None, Some(labels.into()))?,
        );
        ingest.register_metrics(&ingest_registry)?;
        let is_connected = IntGauge::new("ingest_nats_connected", "1 while connected to NATS.")?;
        if client.is_some() {
            server_registry.register(Box::new(is_connected.clone()))?;
            for counter in [
                &counters.tenant_conflicts,
                &counters.conflict_check_failures,
                &counters.duplicates,
            ] {
                server_registry.register(Box::new(counter.clone()))?;
            }
        }
        Ok(Metrics {
            ingest_registry,
            server_registry,
            nats: client.map(|client| (client, is_connected)),
        })
    }

    pub fn encode_text(&self) -> prometheus::Result<String> {
        if let Some((client, is_connected)) = &self.nats {
            is_connected.set((client.connection_state() == State::Connected).into());
        }
        let families = [self.ingest_registry.gather(), self.server_registry.gather()].concat();
        TextEncoder::new().encode_to_string(&families)
    }
}
