//! Passing the library's log lines to a C function.

use std::fmt;
use std::sync::Once;

use parking_lot::RwLock;
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber, span};
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::{Layer, Registry};

use crate::batch::OplogBytes;

/// A failure that needs an operator. The levels have the values of Go's `slog`.
pub const OPLOG_LOG_ERROR: i32 = 8;
/// A failure that is retried, or a record that is set aside.
pub const OPLOG_LOG_WARN: i32 = 4;
/// A recovery, a shutdown or a deletion.
pub const OPLOG_LOG_INFO: i32 = 0;
/// Routine work.
pub const OPLOG_LOG_DEBUG: i32 = -4;

/// A named value of a log line, such as `shard` or `error`.
#[repr(C)]
pub struct OplogLogField {
    /// Its name.
    pub name: OplogBytes,
    /// Its value in UTF-8. An error's text can hold any character, so escape it for a terminal.
    pub value: OplogBytes,
}

/// A function that takes one log line. Its arguments are valid only during the call.
pub type OplogLogger = Option<
    unsafe extern "C" fn(
        context: usize,
        level: i32,
        message: OplogBytes,
        fields: *const OplogLogField,
        field_count: usize,
    ),
>;

struct Destination {
    logger: OplogLogger,
    context: usize,
    min_level: i32,
}

static DESTINATION: RwLock<Destination> = RwLock::new(Destination {
    logger: None,
    context: 0,
    min_level: 0,
});

/// Has `logger` take the log lines of `min_level` and above, or with NULL turns logging off, as it is by
/// default. Once this returns, the previous function is no longer running. `logger` is called from any
/// thread, possibly under the library's locks, so it must not call the library.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_set_logger(logger: OplogLogger, context: usize, min_level: i32) {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        let subscriber = Registry::default().with(Forwarder).with(LevelFilter::DEBUG);
        // Only Rust code in the same library can have set another, which then takes the lines.
        let _ = tracing::subscriber::set_global_default(subscriber);
    });
    *DESTINATION.write() = Destination {
        logger,
        context,
        min_level,
    };
}

#[derive(Clone, Default)]
struct Fields {
    message: String,
    values: Vec<(&'static str, String)>,
}

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        match field.name() {
            "message" => self.message = format!("{value:?}"),
            name => self.values.push((name, format!("{value:?}"))),
        }
    }
}

struct Forwarder;

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Forwarder {
    fn on_new_span(
        &self,
        attributes: &span::Attributes<'_>,
        id: &span::Id,
        context: Context<'_, S>,
    ) {
        let mut fields = Fields::default();
        attributes.record(&mut fields);
        if let Some(span) = context.span(id) {
            span.extensions_mut().insert(fields);
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let level = match *event.metadata().level() {
            Level::ERROR => OPLOG_LOG_ERROR,
            Level::WARN => OPLOG_LOG_WARN,
            Level::INFO => OPLOG_LOG_INFO,
            _ => OPLOG_LOG_DEBUG,
        };
        let destination = DESTINATION.read();
        let Some(logger) = destination
            .logger
            .filter(|_| level >= destination.min_level)
        else {
            return;
        };
        let span = context.event_span(event);
        let mut fields: Fields = span
            .and_then(|span| span.extensions().get().cloned())
            .unwrap_or_default();
        event.record(&mut fields);
        let values = Vec::from_iter(fields.values.iter().map(|(name, value)| OplogLogField {
            name: OplogBytes::of(name.as_bytes()),
            value: OplogBytes::of(value.as_bytes()),
        }));
        let message = OplogBytes::of(fields.message.as_bytes());
        unsafe {
            logger(
                destination.context,
                level,
                message,
                values.as_ptr(),
                values.len(),
            )
        };
    }
}
