// A worker with retries, a dead letter, log lines and metrics, in the directory that is given.

#include <oplog_spool.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void check(OplogError *error) {
  if (error) {
    fprintf(stderr, "%s\n", oplog_error_message(error));
    exit(1);
  }
}

static void print_log_line(size_t context, int32_t level, OplogBytes message, const OplogLogField *fields, size_t count) {
  (void)context;
  printf("log %d: %.*s", level, (int)message.len, message.data);
  for (size_t i = 0; i < count; i++) {
    printf(" %.*s=%.*s", (int)fields[i].name.len, fields[i].name.data, (int)fields[i].value.len, fields[i].value.data);
  }
  printf("\n");
}

static void send_mail(size_t context, const OplogRecord *record, OplogReply *reply) {
  (void)context;
  if (!memchr(record->payload.data, '@', record->payload.len)) {
    const char *message = "the address has no @";
    oplog_reply_fail(reply, record->seq, false, message, strlen(message));
  }
}

static void *run_worker(void *worker) {
  check(oplog_worker_run(worker, send_mail, 0));
  return NULL;
}

static bool print_letter(size_t context, const OplogDeadLetter *letter) {
  (void)context;
  OplogBytes payload = letter->record->payload;
  printf("dead letter %.*s after %u attempts\n", (int)payload.len, payload.data, letter->attempts);
  return true;
}

int main(int argc, char **argv) {
  if (argc != 2) {
    fprintf(stderr, "usage: %s DIRECTORY\n", argv[0]);
    return 2;
  }
  oplog_set_logger(print_log_line, 0, OPLOG_LOG_INFO);
  OplogSpool *spool;
  OplogWorker *worker;
  OplogWorkerOptions options = {.max_attempts = 2, .concurrency = 4};
  OplogRegistry *registry = oplog_registry_new();
  check(oplog_spool_open(argv[1], NULL, &spool));
  check(oplog_spool_worker(spool, "mailer", &options, &worker));
  check(oplog_registry_add_worker(registry, worker, "outbox"));
  pthread_t thread;
  if (pthread_create(&thread, NULL, run_worker, worker)) {
    return 1;
  }

  const char *addresses[] = {"ada@example.com", "grace"};
  for (size_t i = 0; i < 2; i++) {
    check(oplog_spool_put(spool, (const uint8_t *)addresses[i], strlen(addresses[i]), OPLOG_PUT_PAYLOAD, NULL));
  }
  bool is_idle;
  char *series;
  check(oplog_worker_wait_until_idle(worker, 60000, &is_idle));
  check(oplog_dead_letters_list(argv[1], print_letter, 0));
  check(oplog_registry_encode(registry, &series));
  fputs(series, stdout);
  oplog_text_free(series);

  OplogWorkerReport report;
  check(oplog_worker_shutdown(worker, 20000, &report));
  pthread_join(thread, NULL);
  check(oplog_spool_close(spool));
  oplog_worker_free(worker);
  oplog_spool_free(spool);
  oplog_registry_free(registry);
  return is_idle ? 0 : 1;
}
