// The C interface of oplog-spool. docs/bindings.md is its manual.
// Made by cbindgen. To make it again, run `UPDATE_HEADER=1 cargo test` in bindings/c.
//
// Errors. A function that can fail returns NULL, or else an OplogError that the caller frees. After
// a failure, nothing has been written through its output pointers.
//
// Ownership. Each handle is freed once, by the function that ends in _free, and no other call may
// be using it then or later. Freeing NULL does nothing. Handles may be freed in any order. Inputs are
// only read during the call, and the library keeps no pointer to them, apart from a function's context.
//
// Pointers. NULL is an error, except for data of length 0 and where a function says otherwise.
// Any other pointer must be valid for its type and length.
//
// Threads. Any handle may be used from any thread. All but a future may be used from several at once.

#ifndef OPLOG_SPOOL_H
#define OPLOG_SPOOL_H

#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

// A failure that needs an operator. The levels have the values of Go's `slog`.
#define OPLOG_LOG_ERROR 8

// A failure that is retried, or a record that is set aside.
#define OPLOG_LOG_WARN 4

// A recovery, a shutdown or a deletion.
#define OPLOG_LOG_INFO 0

// Routine work.
#define OPLOG_LOG_DEBUG -4

// A flag for a put: the data is any bytes, and not a BSON document.
#define OPLOG_PUT_PAYLOAD 1

// A flag for a put: fail with `OPLOG_CODE_FULL` or `OPLOG_CODE_BUSY` where it would wait. With
// `sync_each_put`, the record is then safe only once `oplog_spool_synced` says so.
#define OPLOG_PUT_NO_WAIT 2

// The size of each `last_error`. It is UTF-8 that ends in a NUL, is cut to fit, and is empty if
// nothing has failed.
#define OPLOG_MESSAGE_CAPACITY 1024

// What kind of failure an error is. Later releases may add codes.
typedef enum OplogCode {
  // There is no error.
  OPLOG_CODE_OK = 0,
  // A failure that has no code of its own. The message says what it is.
  OPLOG_CODE_OTHER = 1,
  // A null pointer, bytes that are not BSON, a number out of range, or the like.
  OPLOG_CODE_INVALID_ARGUMENT = 2,
  // There is no room at present, on the disk, under the cap or in an ingest queue.
  OPLOG_CODE_FULL = 3,
  // A call that never waits would have to. Retry soon.
  OPLOG_CODE_BUSY = 4,
  // The spool is closed, or the ingest is shutting down.
  OPLOG_CODE_CLOSED = 5,
  // The directory, or the consumer, is in use elsewhere.
  OPLOG_CODE_LOCKED = 6,
  // Stored bytes are damaged, or records are missing.
  OPLOG_CODE_CORRUPT = 7,
  // The directory holds a go-diskqueue's files.
  OPLOG_CODE_LEGACY = 8,
  // The directory holds something else that is no spool, such as a Pebble database.
  OPLOG_CODE_FOREIGN = 9,
  // There is no spool, and none was to be created.
  OPLOG_CODE_NOT_FOUND = 10,
  // A record, a batch or an event can never fit.
  OPLOG_CODE_TOO_LARGE = 11,
  // The record has been consumed, and is not retained.
  OPLOG_CODE_RECLAIMED = 12,
  // A sync has failed, so the spool takes no more records until it is opened again.
  OPLOG_CODE_SYNC_FAILED = 13,
  // An accepted event was not stored, and is safe to submit again.
  OPLOG_CODE_NOT_WRITTEN = 14,
  // An accepted event may or may not be stored.
  OPLOG_CODE_UNKNOWN = 15,
  // A bug in the library. The call may have done part of its work.
  OPLOG_CODE_PANIC = 16,
} OplogCode;

// Consecutive records. They stay valid until it is freed, even after the spool is closed.
typedef struct OplogBatch OplogBatch;

// A named consumer's one handle.
typedef struct OplogConsumer OplogConsumer;

// Why a call failed.
typedef struct OplogError OplogError;

// A call that may have to wait. It does its work only while it is polled or waited for, and gives
// its result once. Freeing it earlier cancels it.
typedef struct OplogFuture OplogFuture;

// An open ingest directory.
typedef struct OplogIngest OplogIngest;

// The Prometheus series of any number of spools, workers and ingest directories.
typedef struct OplogRegistry OplogRegistry;

// Where a sink or a worker's handler says how its call went. If it says nothing, the call has succeeded.
typedef struct OplogReply OplogReply;

// An open spool.
typedef struct OplogSpool OplogSpool;

// Collects the tokens of futures that may have become ready.
typedef struct OplogWaiter OplogWaiter;

// A named consumer that calls a handler for each record, with retries and dead letters.
typedef struct OplogWorker OplogWorker;

// Bytes that belong to someone else.
typedef struct OplogBytes {
  // The first byte.
  const uint8_t *data;
  // How many there are.
  size_t len;
} OplogBytes;

// One record. Its bytes belong to its batch.
typedef struct OplogRecord {
  // Its sequence number.
  uint64_t seq;
  // The BSON document.
  struct OplogBytes document;
  // If it was put as a payload, that part of the document. Otherwise `data` is NULL.
  struct OplogBytes payload;
} OplogRecord;

// An event as a sink gets it. Its bytes are valid only during that call.
typedef struct OplogEvent {
  // Its number in its shard.
  uint64_t seq;
  // When it was submitted, in milliseconds since 1970.
  int64_t time_ms;
  // Its tenant's ID, in UTF-8.
  struct OplogBytes tenant;
  // Its contents.
  struct OplogBytes body;
} OplogEvent;

// A dead letter. Its pointers are valid only during the call that gets it.
typedef struct OplogDeadLetter {
  // The name of its worker. In an ingest directory, `data` is NULL.
  struct OplogBytes worker;
  // Its shard, or 0 for a worker's letter.
  uint32_t shard;
  // The attempts that its worker made, or 0 in an ingest directory.
  uint32_t attempts;
  // The ID in the event's key, or the ID of the worker's spool.
  struct OplogBytes instance;
  // Its original sequence number.
  uint64_t seq;
  // 1, or the number of events that a hole has taken.
  uint64_t count;
  // The last error, in UTF-8.
  struct OplogBytes reason;
  // When it was set aside, in milliseconds since 1970.
  int64_t set_aside_at_ms;
  // Whether it waits for its worker or shard to take it back.
  bool is_resubmitted;
  // The record, or NULL for a hole.
  const struct OplogRecord *record;
  // The event, or NULL for a hole or a worker's letter.
  const struct OplogEvent *event;
} OplogDeadLetter;

// A function that is called with each dead letter, on the calling thread.
typedef bool (*OplogDeadLetterVisitor)(size_t context, const struct OplogDeadLetter *letter);

// What a future has come to.
typedef struct OplogOutcome {
  // Whether it has ended. If not, the other fields are zero.
  bool is_ready;
  // An event's shard.
  uint32_t shard;
  // A record's or an event's sequence number.
  uint64_t seq;
  // A read's records, which the caller frees, or else NULL.
  struct OplogBatch *batch;
} OplogOutcome;

// How a spool is opened. Zero is the default for every field.
typedef struct OplogOptions {
  // A put returns only once a power loss cannot take it.
  bool sync_each_put;
  // Full segments are compressed with LZ4.
  bool compress;
  // Writes use system calls, and never a memory map.
  bool positioned_writes;
  // A spool that is absent is an error, and is not created.
  bool must_exist;
  // How often the background thread syncs. The default is a second.
  uint64_t sync_interval_ms;
  // The size at which a new segment starts. The default is 64 MiB.
  uint64_t segment_bytes;
  // A cap on the segments' bytes.
  uint64_t max_bytes;
  // Consumed records are kept for this long.
  uint64_t retain_ms;
  // Consumed segments are kept up to this size.
  uint64_t retain_bytes;
} OplogOptions;

// How an ingest directory is opened. Zero is the default for every field, and bounds are for each shard.
typedef struct OplogIngestOptions {
  // The number of shards. By default a new directory gets 8, and an old one keeps its own.
  uint32_t shards;
  // An event that cannot be written, as on a full disk, fails at once and is not tried again.
  bool fail_when_full;
  // The most events that are accepted and not yet synced. The default is 32,768.
  size_t queue_events;
  // The most bytes that those take. The default is 8 MiB.
  size_t queue_bytes;
  // The most events in a batch, as written and as delivered. The default is 256.
  size_t batch_events;
  // The options of each shard's spool.
  struct OplogOptions spool;
} OplogIngestOptions;

// Where synced events go. Each shard makes one call at a time, from a thread of its own, and a call
// may block. An event's idempotence key is `<instance>-<shard>-<seq>`. Only `deliver` is needed.
typedef struct OplogSink {
  // Passed to each function. It can hold a pointer.
  size_t context;
  // Takes the next `count` events of one shard, in order.
  void (*deliver)(size_t context,
                  struct OplogBytes instance,
                  uint32_t shard,
                  const struct OplogEvent *events,
                  size_t count,
                  struct OplogReply *reply);
  // Stores the last event of that shard that the sink has in `seq`, and returns whether it knows.
  bool (*last_confirmed)(size_t context,
                         struct OplogBytes instance,
                         uint32_t shard,
                         uint64_t *seq,
                         struct OplogReply *reply);
  // Returns whether to go on after `count` events from `first_seq` that are lost.
  bool (*passes_hole)(size_t context,
                      struct OplogBytes instance,
                      uint32_t shard,
                      uint64_t first_seq,
                      uint64_t count);
  // Called once, from any thread, when no other call is running or will come. That can be after a
  // shutdown has returned, and it also happens if opening fails.
  void (*release)(size_t context);
} OplogSink;

// An ingest directory's figures, over all of its shards. Totals count from when it was opened.
typedef struct OplogIngestStats {
  // Events that are accepted and not yet synced.
  uint64_t queued_events;
  // Synced events that the sink has not confirmed.
  uint64_t undelivered_events;
  // Attempts to write that failed.
  uint64_t failed_batches;
  // Accepted events that were not stored, with `fail_when_full`.
  uint64_t unwritten_events;
  // Attempts to deliver that failed.
  uint64_t failed_deliveries;
  // Events that were set aside.
  uint64_t dead_letters;
  // The bytes allocated to segments.
  uint64_t disk_bytes;
  // How long the oldest call to the sink that is under way has taken.
  uint64_t delivery_ms;
} OplogIngestStats;

// How a shutdown ended.
typedef struct OplogShutdownReport {
  // Accepted events that are not written, or whose outcome is unknown.
  size_t pending_events;
  // Shards whose disk had not responded in time. They close when it does.
  size_t unclosed_shards;
  // Calls to the sink that had not returned. The next run delivers their events again.
  size_t running_deliveries;
} OplogShutdownReport;

// A named value of a log line, such as `shard` or `error`.
typedef struct OplogLogField {
  // Its name.
  struct OplogBytes name;
  // Its value in UTF-8. An error's text can hold any character, so escape it for a terminal.
  struct OplogBytes value;
} OplogLogField;

// A function that takes one log line. Its arguments are valid only during the call.
typedef void (*OplogLogger)(size_t context,
                            int32_t level,
                            struct OplogBytes message,
                            const struct OplogLogField *fields,
                            size_t field_count);

// A spool's positions and size.
typedef struct OplogStats {
  // The last record that was put, or 0.
  uint64_t write_seq;
  // The oldest record that is not finished with.
  uint64_t read_seq;
  // The oldest record that can be read.
  uint64_t oldest_seq;
  // The last record that a power loss cannot take.
  uint64_t synced_seq;
  // The number of unread records.
  uint64_t depth;
  // The bytes allocated to segments.
  uint64_t disk_bytes;
  // Whether a sync has failed.
  bool sync_failed;
} OplogStats;

// A spool's figures beyond those of `OplogStats`. Totals count from when it was opened.
typedef struct OplogSpoolDetails {
  // The cap on the segments' bytes, or 0.
  uint64_t max_bytes;
  // The number of segment files.
  uint64_t segments;
  // Records that were put.
  uint64_t records_written;
  // Records that reads have returned.
  uint64_t records_read;
  // Puts that failed for lack of free space.
  uint64_t full_puts;
  // Puts that are waiting for free space.
  uint64_t waiting_puts;
  // Syncs of new records.
  uint64_t syncs;
  // The time that those took.
  uint64_t sync_time_ns;
  // Puts that failed.
  uint64_t put_errors;
  // Reads that failed.
  uint64_t read_errors;
  // Advances and acknowledgements that failed.
  uint64_t advance_errors;
  // Syncs that failed.
  uint64_t sync_errors;
  // Checkpoints and removals of segments that failed, and are retried.
  uint64_t upkeep_errors;
  // The unread records' size on the disk, or 0 after a close.
  uint64_t unread_bytes;
  // How long ago the oldest unread record was put, or 0 after a close.
  uint64_t oldest_age_ns;
  // The disk's free space, or -1 if it is not known.
  int64_t free_bytes;
  // The message of the last failure.
  char last_error[OPLOG_MESSAGE_CAPACITY];
} OplogSpoolDetails;

// One shard's state. Totals count from when the directory was opened.
typedef struct OplogShardStats {
  // The shard's number.
  uint32_t shard;
  // A write has failed in the last five seconds, as on a full disk, and none has succeeded since.
  bool cannot_write;
  // `cannot_write` is due to `max_bytes`, and not to the disk.
  bool is_at_cap;
  // A sync has failed, and the shard stores nothing until it has reopened its directory.
  bool sync_failed;
  // It rejects every event, because a shutdown has begun or the directory is a copy.
  bool is_closing;
  // Events that are accepted and not yet synced.
  uint64_t queued_events;
  // Their size as stored.
  uint64_t queued_bytes;
  // Writes that were synced.
  uint64_t flushes;
  // The time that those took.
  uint64_t flush_time_ns;
  // Attempts to write a batch that failed.
  uint64_t failed_batches;
  // Accepted events that were not stored, with `fail_when_full`.
  uint64_t unwritten_events;
  // The first event of the last batch that this run synced, or 0.
  uint64_t last_batch_id;
  // The last event that the sink has confirmed, or 0.
  uint64_t last_confirmed_seq;
  // Synced events that it has not confirmed.
  uint64_t undelivered_events;
  // Attempts to deliver that failed, in the sink or on an unreadable event.
  uint64_t failed_deliveries;
  // How long the running call to the sink has taken, or 0.
  uint64_t delivery_time_ns;
  // Events that were set aside.
  uint64_t dead_letters;
  // Events that were delivered again because the sink had lost them.
  uint64_t redelivered_events;
  // Events that the sink lost after it confirmed them, and that were no longer retained.
  uint64_t lost_events;
  // Events that were rejected at the queue's bound in events.
  uint64_t rejected_too_many_events;
  // Events that were rejected at its bound in bytes.
  uint64_t rejected_too_many_bytes;
  // Events that were rejected because they can never fit.
  uint64_t rejected_too_large;
  // Events that were rejected while `is_closing` was set.
  uint64_t rejected_shutting_down;
  // The bytes allocated to segments.
  uint64_t disk_bytes;
  // Events that a shutdown left not written or unknown.
  uint64_t shutdown_pending;
  // The message of the last failure to write, reopen or deliver.
  char last_error[OPLOG_MESSAGE_CAPACITY];
} OplogShardStats;

// A worker's state. Totals count from when it was created.
typedef struct OplogWorkerStats {
  // Attempts that succeeded.
  uint64_t successes;
  // Attempts that failed.
  uint64_t failures;
  // Attempts of the previous run that never returned.
  uint64_t interruptions;
  // Records that were set aside.
  uint64_t dead_letters;
  // Handlers that are running.
  uint64_t running_handlers;
  // Records that wait for their next attempt.
  uint64_t retrying_records;
  // Records that are neither handled nor set aside.
  uint64_t unfinished_records;
  // How long the oldest running handler has taken, to within half a second.
  uint64_t handler_time_ns;
  // The message of the last failure, whether of the handler or of the spool.
  char last_error[OPLOG_MESSAGE_CAPACITY];
} OplogWorkerStats;

// How a worker runs. Zero is the default for every field.
typedef struct OplogWorkerOptions {
  // A record becomes a dead letter after this many failed attempts. By default there is no limit.
  uint32_t max_attempts;
  // How many records are in progress at once, up to 1,024. The default is 1, which keeps their order.
  uint32_t concurrency;
  // The delay after a record's first failure, which doubles with each further one. The default is 100.
  uint64_t initial_backoff_ms;
  // The longest delay. The default is a minute.
  uint64_t max_backoff_ms;
  // It sees only records whose numbers no power loss can give out again.
  bool synced_only;
} OplogWorkerOptions;

// What a worker's shutdown has left.
typedef struct OplogWorkerReport {
  // Handlers that had not returned at the timeout.
  size_t running_handlers;
  // Records that are left for the next run.
  uint64_t unfinished_records;
} OplogWorkerReport;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The number of records, which is 0 for NULL.
size_t oplog_batch_len(const struct OplogBatch *batch);

// The array of its records, in order, or NULL if there are none.
const struct OplogRecord *oplog_batch_records(const struct OplogBatch *batch);

// Frees a batch, and with it its records' bytes.
void oplog_batch_free(struct OplogBatch *batch);

// Gives the consumer of this name, which is made at the oldest unread record if there is none. With
// `synced_only`, it sees only records whose numbers no power loss can give out again.
struct OplogError *oplog_spool_consumer(const struct OplogSpool *spool,
                                        const char *name,
                                        bool synced_only,
                                        struct OplogConsumer **consumer);

// Calls `visit` with each named consumer's name, its position and its lag, before it returns.
struct OplogError *oplog_spool_consumers(const struct OplogSpool *spool,
                                         void (*visit)(void *context,
                                                       struct OplogBytes name,
                                                       uint64_t position,
                                                       uint64_t lag),
                                         void *context);

// Removes a consumer that has no open handle, and says whether there was one unless `existed` is NULL.
struct OplogError *oplog_spool_remove_consumer(const struct OplogSpool *spool,
                                               const char *name,
                                               bool *existed);

// Reads the next records, up to `max` and 16 MiB, and moves past them in memory. The batch is empty
// if there are none. This and the calls that move the consumer fail with `OPLOG_CODE_BUSY` while
// another read is under way.
struct OplogError *oplog_consumer_read(const struct OplogConsumer *consumer,
                                       size_t max,
                                       struct OplogBatch **batch);

// Gives a future for such a read, which waits for a record. Freeing it early loses nothing.
struct OplogError *oplog_consumer_read_when_ready(const struct OplogConsumer *consumer,
                                                  size_t max,
                                                  struct OplogFuture **future);

// Acknowledges `count` records from `first_seq`, in any order and from any thread.
struct OplogError *oplog_consumer_ack(const struct OplogConsumer *consumer,
                                      uint64_t first_seq,
                                      uint64_t count);

// Goes back to its first record that is not acknowledged.
struct OplogError *oplog_consumer_rewind(const struct OplogConsumer *consumer);

// Gives up the records before `seq` that it has not read, such as those of a hole.
struct OplogError *oplog_consumer_skip_to(const struct OplogConsumer *consumer, uint64_t seq);

// Ends its reading, and frees the name for another handle. What it has read can still be acknowledged.
struct OplogError *oplog_consumer_close(const struct OplogConsumer *consumer);

// Frees the handle, which closes it once its futures are freed too. The consumer stays in the spool.
void oplog_consumer_free(struct OplogConsumer *consumer);

// Calls `visit` with each dead letter of the spool or ingest directory `dir`, which may be in use, until
// it returns false. If some are damaged, it visits the others and then fails.
struct OplogError *oplog_dead_letters_list(const char *dir,
                                           OplogDeadLetterVisitor visit,
                                           size_t context);

// Has the letters for which `filter` returns true delivered again, or all of them if it is NULL. It
// gives their number unless `count` is NULL.
struct OplogError *oplog_dead_letters_resubmit(const char *dir,
                                               OplogDeadLetterVisitor filter,
                                               size_t context,
                                               uint64_t *count);

// Like `oplog_dead_letters_resubmit`, but deletes the letters.
struct OplogError *oplog_dead_letters_purge(const char *dir,
                                            OplogDeadLetterVisitor filter,
                                            size_t context,
                                            uint64_t *count);

// `OPLOG_CODE_OK` for NULL.
enum OplogCode oplog_error_code(const struct OplogError *error);

// A whole sentence in UTF-8, which lives as long as the error. It is empty for NULL.
const char *oplog_error_message(const struct OplogError *error);

// If a read met records that are lost or reclaimed, the first record after them. Otherwise 0.
uint64_t oplog_error_resume_seq(const struct OplogError *error);

// Frees an error.
void oplog_error_free(struct OplogError *error);

// Blocks until the future has ended, or for `timeout_ms` unless that is negative. It returns the
// error of the future's own call, if that fails.
struct OplogError *oplog_future_wait(const struct OplogFuture *future,
                                     int64_t timeout_ms,
                                     struct OplogOutcome *outcome);

// The same without blocking. If it has not ended, `waiter` gets `token` once it is worth polling again.
struct OplogError *oplog_future_poll(const struct OplogFuture *future,
                                     const struct OplogWaiter *waiter,
                                     uint64_t token,
                                     struct OplogOutcome *outcome);

// Frees a future, and cancels it if it has not ended.
void oplog_future_free(struct OplogFuture *future);

// Opens the ingest directory `dir`. `options` may be NULL. So may `sink`, and events then stay until a
// later run has one.
struct OplogError *oplog_ingest_open(const char *dir,
                                     const struct OplogIngestOptions *options,
                                     const struct OplogSink *sink,
                                     struct OplogIngest **ingest);

// Queues an event in memory, and returns at once. The tenant's ID is UTF-8. Unless `future` is NULL,
// it gives a future that is ready once the event is synced. Freeing that does not withdraw the event.
struct OplogError *oplog_ingest_submit(const struct OplogIngest *ingest,
                                       const char *tenant,
                                       size_t tenant_len,
                                       const uint8_t *body,
                                       size_t body_len,
                                       struct OplogFuture **future);

// Blocks for up to `timeout_ms` until no event is queued or awaits the sink, and says whether none does.
struct OplogError *oplog_ingest_wait_delivered(const struct OplogIngest *ingest,
                                               uint64_t timeout_ms,
                                               bool *is_delivered);

// Has each shard ask the sink's `last_confirmed` again, as after a reconnection.
struct OplogError *oplog_ingest_ask_sink_again(const struct OplogIngest *ingest);

// Gives its figures, even after a shutdown.
struct OplogError *oplog_ingest_stats(const struct OplogIngest *ingest,
                                      struct OplogIngestStats *stats);

// Stops taking events, syncs those that are queued and closes the files, within `budget_ms`. It fails
// with `OPLOG_CODE_UNKNOWN` if that left an event unconfirmed or a shard open. It never waits for the
// sink, and the next run delivers what is left.
struct OplogError *oplog_ingest_shutdown(const struct OplogIngest *ingest,
                                         uint64_t budget_ms);

// Like `oplog_ingest_shutdown`, but writes what is left to `report` instead of failing.
struct OplogError *oplog_ingest_shutdown_with_report(const struct OplogIngest *ingest,
                                                     uint64_t budget_ms,
                                                     struct OplogShutdownReport *report);

// Frees the handle, after a shutdown of up to 20 seconds if there has been none.
void oplog_ingest_free(struct OplogIngest *ingest);

// Has `logger` take the log lines of `min_level` and above, or with NULL turns logging off, as it is by
// default. Once this returns, the previous function is no longer running. `logger` is called from any
// thread, possibly under the library's locks, so it must not call the library.
void oplog_set_logger(OplogLogger logger,
                      size_t context,
                      int32_t min_level);

// Makes an empty registry.
struct OplogRegistry *oplog_registry_new(void);

// Adds a spool's series with the label `name`, until it closes.
struct OplogError *oplog_registry_add_spool(const struct OplogRegistry *registry,
                                            const struct OplogSpool *spool,
                                            const char *name);

// Adds a worker's series, until it stops. `spool_name` is their label `name`.
struct OplogError *oplog_registry_add_worker(const struct OplogRegistry *registry,
                                             const struct OplogWorker *worker,
                                             const char *spool_name);

// Adds an ingest's series, until its handle is freed. They replace those of an earlier open of its directory.
struct OplogError *oplog_registry_add_ingest(const struct OplogRegistry *registry,
                                             const struct OplogIngest *ingest);

// Gives every series in Prometheus's text format, version 0.0.4. Free it with `oplog_text_free`.
struct OplogError *oplog_registry_encode(const struct OplogRegistry *registry, char **text);

// Frees a text that `oplog_registry_encode` gave.
void oplog_text_free(char *text);

// Frees a registry.
void oplog_registry_free(struct OplogRegistry *registry);

// Appends one record, and gives its sequence number unless `seq` is NULL. Once this returns, killing
// the process cannot undo it.
struct OplogError *oplog_spool_put(const struct OplogSpool *spool,
                                   const uint8_t *data,
                                   size_t len,
                                   uint32_t flags,
                                   uint64_t *seq);

// Appends all of `count` records or none. They lie back to back in `data`, and `lens` has their
// lengths. It gives the first one's sequence number unless `first_seq` is NULL.
struct OplogError *oplog_spool_put_batch(const struct OplogSpool *spool,
                                         const uint8_t *data,
                                         const size_t *lens,
                                         size_t count,
                                         uint32_t flags,
                                         uint64_t *first_seq);

// Like `oplog_spool_put_batch`, but copies the records into a future, which waits for room for as
// long as that takes. Its outcome has the first sequence number. If it is freed before it is ready,
// nothing has been put, except that with `sync_each_put` it may have been waiting for its sync.
struct OplogError *oplog_spool_put_when_room(const struct OplogSpool *spool,
                                             const uint8_t *data,
                                             const size_t *lens,
                                             size_t count,
                                             uint32_t flags,
                                             struct OplogFuture **future);

// Says that a sink's call has failed. If `seq` is that of an event which is being delivered, those
// before it are confirmed, and with `is_final` it becomes a dead letter. Otherwise give 0.
// For a worker's handler, `seq` is ignored.
void oplog_reply_fail(struct OplogReply *reply,
                      uint64_t seq,
                      bool is_final,
                      const char *message,
                      size_t message_len);

// Opens the spool in `dir`, and recovers it if it was not closed. `options` may be NULL.
struct OplogError *oplog_spool_open(const char *dir,
                                    const struct OplogOptions *options,
                                    struct OplogSpool **spool);

// Reads the oldest unread records, up to `max` and 16 MiB, and moves nothing. The batch is empty
// only if the spool is drained.
struct OplogError *oplog_spool_read(const struct OplogSpool *spool,
                                    size_t max,
                                    struct OplogBatch **batch);

// The same from record `seq`, which is unread or retained.
struct OplogError *oplog_spool_read_from(const struct OplogSpool *spool,
                                         uint64_t seq,
                                         size_t max,
                                         struct OplogBatch **batch);

// Gives the last document that was put, even if it is consumed, as a batch of one record or none.
// Only the record's `document` is filled in.
struct OplogError *oplog_spool_last_write(const struct OplogSpool *spool,
                                          struct OplogBatch **batch);

// Marks the `count` oldest unread records as finished with, in a spool without named consumers.
struct OplogError *oplog_spool_advance(const struct OplogSpool *spool, size_t count);

// Gives the number of unread records.
struct OplogError *oplog_spool_depth(const struct OplogSpool *spool, uint64_t *depth);

// Gives its figures. Unlike every other call, this works after a close, and gives the last ones.
struct OplogError *oplog_spool_stats(const struct OplogSpool *spool, struct OplogStats *stats);

// Blocks until every put, advance and consumer's position so far will survive a power loss.
struct OplogError *oplog_spool_sync(const struct OplogSpool *spool);

// Gives a future that is ready once record `seq` will survive a power loss. All that wait share a sync.
struct OplogError *oplog_spool_synced(const struct OplogSpool *spool,
                                      uint64_t seq,
                                      struct OplogFuture **future);

// Syncs and closes the spool. Other calls may run meanwhile, and they and all later ones then fail
// with `OPLOG_CODE_CLOSED`. The handle must still be freed.
struct OplogError *oplog_spool_close(const struct OplogSpool *spool);

// Like `oplog_spool_close`, but deletes the spool with any unread records.
struct OplogError *oplog_spool_delete(const struct OplogSpool *spool);

// Frees the handle. A spool that is still open is closed once its futures are freed too, but only
// `oplog_spool_close` can report an error.
void oplog_spool_free(struct OplogSpool *spool);

// Gives the rest of a spool's figures, also after a close. It asks the file system for its free space.
struct OplogError *oplog_spool_get_details(const struct OplogSpool *spool,
                                           struct OplogSpoolDetails *details);

// Writes the number of shards to `shard_count`, and the state of the first `capacity` of them to
// the array `shards`, which may be NULL if `capacity` is 0.
struct OplogError *oplog_ingest_get_shard_stats(const struct OplogIngest *ingest,
                                                struct OplogShardStats *shards,
                                                size_t capacity,
                                                size_t *shard_count);

// Gives a worker's figures, also after it has stopped.
struct OplogError *oplog_worker_get_stats(const struct OplogWorker *worker,
                                          struct OplogWorkerStats *stats);

// Makes a waiter.
struct OplogWaiter *oplog_waiter_new(void);

// Blocks until a future has been woken, or for `timeout_ms` unless that is negative. It stores up to
// `max` tokens, and their `count`. A token may come more than once, or after its future is freed.
struct OplogError *oplog_waiter_wait(const struct OplogWaiter *waiter,
                                     int64_t timeout_ms,
                                     uint64_t *tokens,
                                     size_t max,
                                     size_t *count);

// Frees a waiter.
void oplog_waiter_free(struct OplogWaiter *waiter);

// Gives the worker of the consumer `name`, which is created if there is none. `options` may be NULL.
struct OplogError *oplog_spool_worker(const struct OplogSpool *spool,
                                      const char *name,
                                      const struct OplogWorkerOptions *options,
                                      struct OplogWorker **worker);

// Calls `handler` for each record, on this thread and `concurrency - 1` others, until the spool is
// closed or the worker is shut down. A worker runs only once. The record is valid only during the call.
// The handler reports a failure with `oplog_reply_fail`, where `is_final` sets the record aside at once.
struct OplogError *oplog_worker_run(const struct OplogWorker *worker,
                                    void (*handler)(size_t context,
                                                    const struct OplogRecord *record,
                                                    struct OplogReply *reply),
                                    size_t context);

// Blocks for up to `timeout_ms` until every record is handled or set aside, and says whether that is
// so. It returns early when the run ends.
struct OplogError *oplog_worker_wait_until_idle(const struct OplogWorker *worker,
                                                uint64_t timeout_ms,
                                                bool *is_idle);

// Starts no more attempts, and blocks for up to `timeout_ms` until the running handlers have returned
// and their outcomes are stored. Call it before closing the spool.
struct OplogError *oplog_worker_shutdown(const struct OplogWorker *worker,
                                         uint64_t timeout_ms,
                                         struct OplogWorkerReport *report);

// Frees the handle, once `oplog_worker_run` has returned. Until then it keeps its spool open.
void oplog_worker_free(struct OplogWorker *worker);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* OPLOG_SPOOL_H */
