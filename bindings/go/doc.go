// Package oplogspool is a fast, crash-safe disk queue.
//
// A [Spool] holds BSON documents or plain payloads, in order, and a [Worker] handles them with retries.
// An [Ingest] takes events off a service's request path, and hands them to a [Sink].
//
// Every type is safe for concurrent use. The package keeps no slice that it is given, and every
// slice that it returns belongs to the caller. A goroutine that waits does not take a thread.
//
// The package links the oplog-spool C library, which bindings/c/install builds. The manual is
// docs/bindings.md.
package oplogspool

// #cgo pkg-config: oplog_spool_static
// #cgo linux LDFLAGS: -static-libgcc
import "C"
