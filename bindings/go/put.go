package oplogspool

// #include <oplog_spool.h>
import "C"

import (
	"bytes"
	"context"
	"errors"
	"runtime"
	"unsafe"
)

// Put appends a BSON document. Once it returns nil, killing the process cannot undo it. If there is
// no room, it fails with [ErrFull] and stores nothing.
func (s *Spool) Put(data []byte) error {
	_, err := s.putOne(data, 0)
	return err
}

// PutBytes is like [Spool.Put] for any bytes, which come back as a [Record]'s Payload. It returns
// the record's number.
func (s *Spool) PutBytes(payload []byte) (uint64, error) {
	return s.putOne(payload, C.OPLOG_PUT_PAYLOAD)
}

// PutBatch appends all of the documents or none, and returns the first one's number.
func (s *Spool) PutBatch(documents [][]byte) (uint64, error) {
	return s.putAll(documents, 0)
}

// PutBytesBatch is like [Spool.PutBatch] for any bytes.
func (s *Spool) PutBytesBatch(payloads [][]byte) (uint64, error) {
	return s.putAll(payloads, C.OPLOG_PUT_PAYLOAD)
}

// PutContext is like [Spool.PutBatch], but waits for room until ctx ends. Nothing has then been put,
// except that with [Options.SyncEachPut] the documents may have been waiting for their sync.
func (s *Spool) PutContext(ctx context.Context, documents ...[]byte) (uint64, error) {
	return s.putWhenRoom(ctx, documents, 0)
}

// PutBytesContext is like [Spool.PutContext] for any bytes.
func (s *Spool) PutBytesContext(ctx context.Context, payloads ...[]byte) (uint64, error) {
	return s.putWhenRoom(ctx, payloads, C.OPLOG_PUT_PAYLOAD)
}

func (s *Spool) putOne(data []byte, flags C.uint32_t) (uint64, error) {
	return s.put(1, flags, func(flags C.uint32_t, seq *C.uint64_t) *C.OplogError {
		return C.oplog_spool_put(s.handle, cBytes(data), C.size_t(len(data)), flags, seq)
	})
}

func (s *Spool) putAll(records [][]byte, flags C.uint32_t) (uint64, error) {
	data, lens := pack(records)
	return s.put(len(records), flags, func(flags C.uint32_t, seq *C.uint64_t) *C.OplogError {
		return C.oplog_spool_put_batch(s.handle, data, lens, C.size_t(len(records)), flags, seq)
	})
}

// put leaves the wait for a sync until after the lock, so that other puts can share it.
func (s *Spool) put(records int, flags C.uint32_t, call func(C.uint32_t, *C.uint64_t) *C.OplogError) (uint64, error) {
	s.putting.Lock()
	var err error
	if s.syncEachPut {
		err = takeError(call(flags|C.OPLOG_PUT_NO_WAIT, s.putSeq))
	}
	if !s.syncEachPut || errors.Is(err, errBusy) || errors.Is(err, ErrFull) {
		err = takeError(call(flags, s.putSeq))
	}
	first := uint64(*s.putSeq)
	s.putting.Unlock()
	runtime.KeepAlive(s)

	if err == nil && s.syncEachPut && records > 0 {
		err = s.waitForOwnSync(first + uint64(records) - 1)
	}
	if err != nil {
		return 0, err
	}
	return first, nil
}

// waitForOwnSync does not report a put as failed when a racing Close has synced it.
func (s *Spool) waitForOwnSync(seq uint64) error {
	err := s.WaitSynced(context.Background(), seq)
	if errors.Is(err, ErrClosed) {
		s.closing.Lock()
		defer s.closing.Unlock()
		if uint64(s.getPositions().synced_seq) >= seq {
			return nil
		}
	}
	return err
}

func (s *Spool) putWhenRoom(ctx context.Context, records [][]byte, flags C.uint32_t) (uint64, error) {
	if err := ctx.Err(); err != nil {
		return 0, err
	}
	data, lens := pack(records)
	var future *C.OplogFuture
	err := s.call(func() *C.OplogError {
		return C.oplog_spool_put_when_room(s.handle, data, lens, C.size_t(len(records)), flags, &future)
	})
	if err != nil {
		return 0, err
	}
	outcome, err := s.gate.await(ctx, future, nil)
	return uint64(outcome.seq), err
}

// pack lays records back to back, since C may not be given Go memory that holds pointers.
func pack(records [][]byte) (*C.uint8_t, *C.size_t) {
	lens := make([]C.size_t, len(records))
	for i, record := range records {
		lens[i] = C.size_t(len(record))
	}
	if len(records) == 1 {
		return cBytes(records[0]), &lens[0]
	}
	return cBytes(bytes.Join(records, nil)), unsafe.SliceData(lens)
}
