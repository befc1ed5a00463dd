// Puts three payloads, waits until they are on the disk, and works through them as a named consumer.

#include <inttypes.h>
#include <oplog_spool.h>
#include <stdio.h>
#include <string.h>

static void check(OplogError *error) {
  if (error != NULL) {
    fprintf(stderr, "error %d: %s\n", oplog_error_code(error), oplog_error_message(error));
    oplog_error_free(error);
    exit(1);
  }
}

int main(int argc, char **argv) {
  if (argc != 2) {
    fprintf(stderr, "usage: %s DIR\n", argv[0]);
    return 2;
  }
  OplogOptions options = {.max_bytes = 1 << 30};
  OplogSpool *spool;
  check(oplog_spool_open(argv[1], &options, &spool));
  OplogConsumer *printer;
  check(oplog_spool_consumer(spool, "printer", false, &printer));

  const char *texts[] = {"one", "two", "three"};
  uint64_t last_seq = 0;
  for (size_t i = 0; i < 3; i++) {
    const uint8_t *bytes = (const uint8_t *)texts[i];
    check(oplog_spool_put(spool, bytes, strlen(texts[i]), OPLOG_PUT_PAYLOAD, &last_seq));
  }
  OplogFuture *synced;
  OplogOutcome outcome;
  check(oplog_spool_synced(spool, last_seq, &synced));
  check(oplog_future_wait(synced, -1, &outcome));
  oplog_future_free(synced);

  OplogBatch *batch;
  check(oplog_consumer_read(printer, 1000, &batch));
  const OplogRecord *records = oplog_batch_records(batch);
  for (size_t i = 0; i < oplog_batch_len(batch); i++) {
    OplogBytes payload = records[i].payload;
    printf("%" PRIu64 ": %.*s\n", records[i].seq, (int)payload.len, (const char *)payload.data);
    check(oplog_consumer_ack(printer, records[i].seq, 1));
  }
  oplog_batch_free(batch);

  check(oplog_spool_close(spool));
  oplog_consumer_free(printer);
  oplog_spool_free(spool);
  return 0;
}
