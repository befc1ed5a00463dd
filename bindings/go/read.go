package oplogspool

// #include <oplog_spool.h>
import "C"

import (
	"math"
	"runtime"
	"unsafe"
)

// Record is a record as it is read. The records of one read share a buffer, so keeping one of them
// keeps the memory of all.
type Record struct {
	// Seq is the record's number.
	Seq uint64
	// Document is the BSON document.
	Document []byte
	// Payload is the part of Document that was put as plain bytes, or nil if it was put as BSON.
	Payload []byte
}

// ReadBatch returns the oldest unread documents, up to max of them and 16 MiB. It does not wait,
// and it returns the same ones until [Spool.Advance] is called.
func (s *Spool) ReadBatch(max int) ([][]byte, error) {
	batch, err := s.read(max)
	return takeDocuments(batch), err
}

// ReadRecords is like [Spool.ReadBatch], and also gives numbers and payloads.
func (s *Spool) ReadRecords(max int) ([]Record, error) {
	batch, err := s.read(max)
	return takeRecords(batch), err
}

func (s *Spool) read(max int) (batch *C.OplogBatch, err error) {
	err = s.callLocked(&s.reading, func() *C.OplogError { return C.oplog_spool_read(s.handle, count(max), &batch) })
	return batch, err
}

// ReadRecordsFrom is like [Spool.ReadRecords] from record seq, which is unread or retained.
func (s *Spool) ReadRecordsFrom(seq uint64, max int) ([]Record, error) {
	var batch *C.OplogBatch
	err := s.call(func() *C.OplogError {
		return C.oplog_spool_read_from(s.handle, C.uint64_t(seq), count(max), &batch)
	})
	return takeRecords(batch), err
}

// ReadAll returns every unread document, and moves nothing. They must fit in memory.
func (s *Spool) ReadAll() ([][]byte, error) {
	s.reading.Lock()
	defer s.reading.Unlock()
	defer runtime.KeepAlive(s)
	if _, err := s.Depth(); err != nil {
		return nil, err
	}
	positions := s.getPositions()
	readSeq, writeSeq := uint64(positions.read_seq), uint64(positions.write_seq)
	var documents [][]byte
	for seq := readSeq; seq <= writeSeq; seq = readSeq + uint64(len(documents)) {
		var batch *C.OplogBatch
		left := C.size_t(min(writeSeq-seq+1, math.MaxInt32))
		if err := takeError(C.oplog_spool_read_from(s.handle, C.uint64_t(seq), left, &batch)); err != nil {
			return nil, err
		}
		documents = append(documents, takeDocuments(batch)...)
	}
	return documents, nil
}

// LastWriteData returns the last document that was put, even if it is consumed, or nil if there
// has been none.
func (s *Spool) LastWriteData() ([]byte, error) {
	var batch *C.OplogBatch
	err := s.call(func() *C.OplogError { return C.oplog_spool_last_write(s.handle, &batch) })
	if documents := takeDocuments(batch); len(documents) > 0 {
		return documents[0], nil
	}
	return nil, err
}

// Advance marks the n oldest unread records as finished with. It is for a spool with one reader and
// no named consumers. Use a [Consumer] to share the work between goroutines.
func (s *Spool) Advance(n int) error {
	if n < 0 {
		return invalid("cannot advance by a negative number of records")
	}
	return s.callLocked(&s.reading, func() *C.OplogError { return C.oplog_spool_advance(s.handle, C.size_t(n)) })
}

// contents views a batch's records, and makes a buffer with room for their documents.
func contents(batch *C.OplogBatch) ([]C.OplogRecord, []byte) {
	records := unsafe.Slice(C.oplog_batch_records(batch), C.oplog_batch_len(batch))
	var size C.size_t
	for i := range records {
		size += records[i].document.len
	}
	return records, make([]byte, 0, size)
}

// takeDocuments copies a batch, which may be nil, into Go's memory and frees it.
func takeDocuments(batch *C.OplogBatch) [][]byte {
	defer C.oplog_batch_free(batch)
	records, buffer := contents(batch)
	if len(records) == 0 {
		return nil
	}
	documents := make([][]byte, len(records))
	for i := range records {
		documents[i] = appendOwned(&buffer, records[i].document)
	}
	return documents
}

// takeRecords is like takeDocuments.
func takeRecords(batch *C.OplogBatch) []Record {
	defer C.oplog_batch_free(batch)
	records, buffer := contents(batch)
	if len(records) == 0 {
		return nil
	}
	owned := make([]Record, len(records))
	for i := range records {
		owned[i] = copyRecord(&buffer, &records[i])
	}
	return owned
}

// copyRecord copies a record to the end of buffer.
func copyRecord(buffer *[]byte, record *C.OplogRecord) Record {
	owned := Record{Seq: uint64(record.seq), Document: appendOwned(buffer, record.document)}
	if record.payload.data != nil {
		start := uintptr(unsafe.Pointer(record.payload.data)) - uintptr(unsafe.Pointer(record.document.data))
		end := start + uintptr(record.payload.len)
		owned.Payload = owned.Document[start:end:end]
	}
	return owned
}
