//! Prometheus series as text.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::ffi::{CString, c_char};
use std::ptr;

use oplog_spool::ingest::InstanceId;
use oplog_spool::prometheus::{Registry, TextEncoder};
use parking_lot::Mutex;

use crate::error::{OplogCode, OplogError, Result, guarded};
use crate::ingest::OplogIngest;
use crate::pointers::{c_string, free, handle, into_handle, output, utf8};
use crate::spool::OplogSpool;
use crate::worker::OplogWorker;

/// The Prometheus series of any number of spools, workers and ingest directories.
#[derive(Default)]
pub struct OplogRegistry {
    spools: Registry,
    /// An ingest's series last until its handle is freed, which in Go can be after the next open.
    ingests: Mutex<HashMap<InstanceId, Registry>>,
}

impl OplogRegistry {
    fn encode_text(&self) -> Result<CString> {
        let mut by_name = BTreeMap::new();
        let ingests = Vec::from_iter(self.ingests.lock().values().cloned());
        for mut family in ingests
            .iter()
            .chain([&self.spools])
            .flat_map(Registry::gather)
        {
            match by_name.entry(family.name().to_owned()) {
                Entry::Vacant(entry) => _ = entry.insert(family),
                Entry::Occupied(entry) => {
                    entry.into_mut().mut_metric().extend(family.take_metric())
                }
            }
        }
        let text = TextEncoder::new().encode_to_string(&Vec::from_iter(by_name.into_values()));
        let text = text.map_err(|error| OplogError::new(OplogCode::Other, error))?;
        Ok(CString::new(text).expect("every label came from a C string or a consumer's name"))
    }
}

unsafe fn get_spool_name<'a>(name: *const c_char) -> Result<&'a str> {
    utf8(unsafe { c_string(name) }?, "the spool's name")
}

/// Makes an empty registry.
#[unsafe(no_mangle)]
pub extern "C" fn oplog_registry_new() -> *mut OplogRegistry {
    into_handle(OplogRegistry::default())
}

/// Adds a spool's series with the label `name`, until it closes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_registry_add_spool(
    registry: *const OplogRegistry,
    spool: *const OplogSpool,
    name: *const c_char,
) -> *mut OplogError {
    guarded(|| {
        let (registry, spool, name) =
            unsafe { (handle(registry)?, handle(spool)?, get_spool_name(name)?) };
        Ok(spool.0.register_metrics(&registry.spools, name, None)?)
    })
}

/// Adds a worker's series, until it stops. `spool_name` is their label `name`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_registry_add_worker(
    registry: *const OplogRegistry,
    worker: *const OplogWorker,
    spool_name: *const c_char,
) -> *mut OplogError {
    guarded(|| {
        let (registry, worker, name) = unsafe {
            (
                handle(registry)?,
                handle(worker)?,
                get_spool_name(spool_name)?,
            )
        };
        Ok(worker.0.register_metrics(&registry.spools, name)?)
    })
}

/// Adds an ingest's series, until its handle is freed. They replace those of an earlier open of its directory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_registry_add_ingest(
    registry: *const OplogRegistry,
    ingest: *const OplogIngest,
) -> *mut OplogError {
    guarded(|| {
        let (registry, ingest) = unsafe { (handle(registry)?, &handle(ingest)?.0) };
        let series = Registry::new();
        ingest.register_metrics(&series)?;
        registry.ingests.lock().insert(ingest.instance(), series);
        Ok(())
    })
}

/// Gives every series in Prometheus's text format, version 0.0.4. Free it with `oplog_text_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_registry_encode(
    registry: *const OplogRegistry,
    text: *mut *mut c_char,
) -> *mut OplogError {
    guarded(|| {
        let (registry, out) = unsafe { (handle(registry)?, output(text)?) };
        out.write(registry.encode_text()?.into_raw());
        Ok(())
    })
}

/// Frees a text that `oplog_registry_encode` gave.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_text_free(text: *mut c_char) {
    if let Some(text) = ptr::NonNull::new(text) {
        drop(unsafe { CString::from_raw(text.as_ptr()) });
    }
}

/// Frees a registry.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_registry_free(registry: *mut OplogRegistry) {
    unsafe { free(registry) }
}
