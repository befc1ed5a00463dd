package oplogspool

// #include <oplog_spool.h>
import "C"

import "errors"

// These are the kinds of failure, for use with [errors.Is].
var (
	// ErrInvalid is a wrong argument, such as bytes that are not BSON.
	ErrInvalid = errors.New("invalid argument")
	// ErrFull means that there is no room at present, on the disk, under the cap or in an ingest
	// queue. Nothing was stored.
	ErrFull = errors.New("no room")
	// ErrClosed means that the spool or the consumer is closed, or the ingest is shutting down.
	ErrClosed = errors.New("closed")
	// ErrLocked means that the directory, or the consumer, is in use elsewhere.
	ErrLocked = errors.New("in use")
	// ErrCorrupt means that stored bytes are damaged, or that records are missing.
	ErrCorrupt = errors.New("damaged records")
	// ErrLegacy means that the directory holds a go-diskqueue's files.
	ErrLegacy = errors.New("a go-diskqueue's directory")
	// ErrForeign means that the directory holds something else, such as a Pebble database.
	ErrForeign = errors.New("not a spool")
	// ErrNotFound means that there is no spool, and none was to be created.
	ErrNotFound = errors.New("no spool")
	// ErrTooLarge means that a record, a batch or an event can never fit.
	ErrTooLarge = errors.New("too large")
	// ErrReclaimed means that the record has been consumed, and is not retained.
	ErrReclaimed = errors.New("reclaimed")
	// ErrSyncFailed means that the spool takes no more records until it is opened again.
	ErrSyncFailed = errors.New("a sync has failed")
	// ErrNotWritten means that an accepted event was not stored, and is safe to submit again.
	ErrNotWritten = errors.New("not written")
	// ErrUnknown means that an accepted event may or may not be stored.
	ErrUnknown = errors.New("the outcome is unknown")
	// ErrStalled means that an ingest shard cannot store or deliver events. See [Ingest.CheckHealth].
	ErrStalled = errors.New("stalled")

	errBusy = errors.New("busy")
)

var kinds = map[uint32]error{
	C.OPLOG_CODE_INVALID_ARGUMENT: ErrInvalid,
	C.OPLOG_CODE_FULL:             ErrFull,
	C.OPLOG_CODE_BUSY:             errBusy,
	C.OPLOG_CODE_CLOSED:           ErrClosed,
	C.OPLOG_CODE_LOCKED:           ErrLocked,
	C.OPLOG_CODE_CORRUPT:          ErrCorrupt,
	C.OPLOG_CODE_LEGACY:           ErrLegacy,
	C.OPLOG_CODE_FOREIGN:          ErrForeign,
	C.OPLOG_CODE_NOT_FOUND:        ErrNotFound,
	C.OPLOG_CODE_TOO_LARGE:        ErrTooLarge,
	C.OPLOG_CODE_RECLAIMED:        ErrReclaimed,
	C.OPLOG_CODE_SYNC_FAILED:      ErrSyncFailed,
	C.OPLOG_CODE_NOT_WRITTEN:      ErrNotWritten,
	C.OPLOG_CODE_UNKNOWN:          ErrUnknown,
}

// Error is a failure that the queue reports.
type Error struct {
	// ResumeSeq is the first record after those that a read found lost or reclaimed, or else 0.
	ResumeSeq uint64

	kind    error
	message string
}

func (e *Error) Error() string { return e.message }

// Unwrap returns one of the package's Err variables, or nil if none applies.
func (e *Error) Unwrap() error { return e.kind }

func invalid(message string) error {
	return &Error{kind: ErrInvalid, message: message}
}

// mustSucceed is for a call that only a bug in the library can fail.
func mustSucceed(err error) {
	if err != nil {
		panic(err)
	}
}

// takeError translates what a C function returned, and frees it.
func takeError(failure *C.OplogError) error {
	if failure == nil {
		return nil
	}
	defer C.oplog_error_free(failure)
	return &Error{
		ResumeSeq: uint64(C.oplog_error_resume_seq(failure)),
		kind:      kinds[C.oplog_error_code(failure)],
		message:   C.GoString(C.oplog_error_message(failure)),
	}
}
