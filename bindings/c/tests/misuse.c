// Null pointers, closed spools and handles that are freed in any order. Run it under a sanitizer.

#undef NDEBUG
#include <assert.h>
#include <oplog_spool.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

#define OK(call) EXPECT(call, OK)
#define EXPECT(call, code)                                  \
  do {                                                      \
    OplogError *error = (call);                             \
    assert(oplog_error_code(error) == OPLOG_CODE_##code);   \
    assert(!error == !strlen(oplog_error_message(error)));  \
    oplog_error_free(error);                                \
  } while (0)

static const uint8_t EMPTY[] = {5, 0, 0, 0, 0};

static void spool_calls_fail(const OplogSpool *spool, OplogCode code) {
  OplogBatch *batch;
  OplogConsumer *consumer;
  uint64_t number;
  size_t len = sizeof EMPTY;
  OplogError *errors[] = {
      oplog_spool_put(spool, EMPTY, len, 0, NULL),
      oplog_spool_put_batch(spool, EMPTY, &len, 1, OPLOG_PUT_NO_WAIT, NULL),
      oplog_spool_read(spool, 1, &batch),
      oplog_spool_read_from(spool, 1, 1, &batch),
      oplog_spool_last_write(spool, &batch),
      oplog_spool_advance(spool, 1),
      oplog_spool_depth(spool, &number),
      oplog_spool_consumer(spool, "a", false, &consumer),
      oplog_spool_remove_consumer(spool, "a", NULL),
      oplog_spool_sync(spool),
      oplog_spool_close(spool),
      oplog_spool_delete(spool),
  };
  for (size_t i = 0; i < sizeof errors / sizeof *errors; i++) {
    assert(oplog_error_code(errors[i]) == code);
    oplog_error_free(errors[i]);
  }
}

static void misuse_a_spool(void) {
  OplogSpool *spool, *second;
  EXPECT(oplog_spool_open(NULL, NULL, &spool), INVALID_ARGUMENT);
  EXPECT(oplog_spool_open("queue", NULL, NULL), INVALID_ARGUMENT);
  assert(access("queue", F_OK) != 0);
  OK(oplog_spool_open("queue", NULL, &spool));
  EXPECT(oplog_spool_open("queue", NULL, &second), LOCKED);
  spool_calls_fail(NULL, OPLOG_CODE_INVALID_ARGUMENT);

  size_t impossible[] = {SIZE_MAX, 2};
  EXPECT(oplog_spool_put(spool, NULL, 5, 0, NULL), INVALID_ARGUMENT);
  EXPECT(oplog_spool_put(spool, EMPTY, 4, 0, NULL), INVALID_ARGUMENT);
  EXPECT(oplog_spool_put(spool, EMPTY, 5, 64, NULL), INVALID_ARGUMENT);
  EXPECT(oplog_spool_put_batch(spool, EMPTY, impossible, 2, 0, NULL), INVALID_ARGUMENT);
  OK(oplog_spool_put(spool, NULL, 0, OPLOG_PUT_PAYLOAD, NULL));

  OplogConsumer *consumer;
  OplogBatch *batch;
  OplogFuture *future;
  OplogOutcome outcome;
  EXPECT(oplog_spool_consumer(spool, "\xff", false, &consumer), INVALID_ARGUMENT);
  OK(oplog_spool_consumer(spool, "a", false, &consumer));
  EXPECT(oplog_consumer_read(consumer, 1, NULL), INVALID_ARGUMENT);
  OK(oplog_consumer_read(consumer, 9, &batch));
  EXPECT(oplog_consumer_ack(consumer, UINT64_MAX, 2), INVALID_ARGUMENT);
  OK(oplog_consumer_read_when_ready(consumer, 1, &future));
  OK(oplog_future_wait(future, 10, &outcome));
  assert(!outcome.is_ready);
  EXPECT(oplog_consumer_rewind(consumer), BUSY);

  OK(oplog_spool_delete(spool));
  spool_calls_fail(spool, OPLOG_CODE_CLOSED);
  oplog_spool_free(spool);
  EXPECT(oplog_consumer_ack(consumer, 1, 1), CLOSED);
  oplog_consumer_free(consumer);
  EXPECT(oplog_future_wait(future, -1, &outcome), CLOSED);
  EXPECT(oplog_future_wait(future, -1, &outcome), INVALID_ARGUMENT);
  oplog_future_free(future);

  const OplogRecord *record = oplog_batch_records(batch);
  assert(oplog_batch_len(batch) == 1 && record->document.data[0] == 18);
  assert(record->payload.data != NULL && record->payload.len == 0);
  oplog_batch_free(batch);
  oplog_batch_free(NULL);
}

static atomic_int delivered, released;

static void deliver(size_t context, OplogBytes instance, uint32_t shard, const OplogEvent *events,
                    size_t count, OplogReply *reply) {
  assert(context == 7 && instance.len == 32 && shard < 8);
  for (size_t i = 0; i < count; i++) {
    if (events[i].body.len == 0) {
      oplog_reply_fail(reply, events[i].seq, true, "empty", 5);
      return;
    }
    delivered++;
  }
}

static void release(size_t context) { released += context == 7; }

static void misuse_an_ingest(void) {
  OplogSink sink = {.context = 7, .release = release};
  OplogIngest *ingest;
  EXPECT(oplog_ingest_open("events", NULL, &sink, &ingest), INVALID_ARGUMENT);
  assert(released == 1);
  sink.deliver = deliver;
  OK(oplog_ingest_open("events", NULL, &sink, &ingest));

  OplogFuture *future;
  OplogOutcome outcome;
  EXPECT(oplog_ingest_submit(NULL, "a", 1, EMPTY, 1, NULL), INVALID_ARGUMENT);
  EXPECT(oplog_ingest_submit(ingest, "\xff", 1, EMPTY, 1, NULL), INVALID_ARGUMENT);
  OK(oplog_ingest_submit(ingest, "a", 1, NULL, 0, NULL));
  OK(oplog_ingest_submit(ingest, "a", 1, EMPTY, 1, &future));
  OK(oplog_future_wait(future, -1, &outcome));
  assert(outcome.is_ready && outcome.shard == 4 && outcome.seq == 2);
  oplog_future_free(future);

  bool is_delivered;
  OplogIngestStats stats;
  OK(oplog_ingest_wait_delivered(ingest, 60000, &is_delivered));
  OK(oplog_ingest_stats(ingest, &stats));
  assert(is_delivered && delivered == 1 && stats.dead_letters == 1);
  OplogShardStats shards[2];
  size_t shard_count;
  EXPECT(oplog_ingest_get_shard_stats(ingest, NULL, 2, &shard_count), INVALID_ARGUMENT);
  OK(oplog_ingest_get_shard_stats(ingest, shards, 2, &shard_count));
  assert(shard_count == 8 && !shards[1].is_closing);
  EXPECT(oplog_ingest_shutdown_with_report(ingest, 60000, NULL), INVALID_ARGUMENT);
  OK(oplog_ingest_shutdown(ingest, 60000));
  EXPECT(oplog_ingest_submit(ingest, "a", 1, EMPTY, 1, NULL), CLOSED);
  oplog_ingest_free(ingest);
  alarm(60);
  while (released < 2) {
    usleep(1000);
  }
}

static void handle_record(size_t context, const OplogRecord *record, OplogReply *reply) {
  (void)context, (void)record, (void)reply;
}

static void misuse_a_worker(void) {
  OplogSpool *spool;
  OplogWorker *worker;
  OplogWorkerOptions options = {.concurrency = 1025};
  OplogWorkerStats stats;
  OK(oplog_spool_open("outbox", NULL, &spool));
  EXPECT(oplog_spool_worker(spool, "", NULL, &worker), INVALID_ARGUMENT);
  OK(oplog_spool_worker(spool, "mailer", &options, &worker));
  OK(oplog_spool_put(spool, EMPTY, sizeof EMPTY, 0, NULL));
  oplog_spool_free(spool);
  EXPECT(oplog_worker_run(worker, NULL, 0), INVALID_ARGUMENT);
  EXPECT(oplog_worker_run(worker, handle_record, 0), INVALID_ARGUMENT);
  EXPECT(oplog_worker_shutdown(worker, 0, NULL), INVALID_ARGUMENT);
  OK(oplog_worker_get_stats(worker, &stats));
  assert(stats.unfinished_records == 1 && !strlen(stats.last_error));
  EXPECT(oplog_registry_add_worker(NULL, worker, "outbox"), INVALID_ARGUMENT);
  oplog_worker_free(worker);

  uint64_t count;
  EXPECT(oplog_dead_letters_list("outbox", NULL, 0), INVALID_ARGUMENT);
  EXPECT(oplog_dead_letters_resubmit("missing", NULL, 0, NULL), NOT_FOUND);
  OK(oplog_dead_letters_purge("events", NULL, 0, &count));
  assert(count == 1);
  oplog_text_free(NULL);
}

int main(void) {
  misuse_a_spool();
  misuse_an_ingest();
  misuse_a_worker();
  return 0;
}
