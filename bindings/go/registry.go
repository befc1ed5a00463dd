package oplogspool

// #include <oplog_spool.h>
import "C"

import "runtime"

// Registry holds the Prometheus series of any number of spools, workers and ingests. The package metrics
// serves them over HTTP.
type Registry struct {
	handle *C.OplogRegistry
	gate   gate
}

// NewRegistry returns an empty registry.
func NewRegistry() *Registry {
	r := &Registry{C.oplog_registry_new(), newGate()}
	runtime.SetFinalizer(r, func(r *Registry) { C.oplog_registry_free(r.handle) })
	return r
}

// AddSpool adds the spool's series with the label name, until it closes.
func (r *Registry) AddSpool(name string, spool *Spool) error {
	text, err := cString(name)
	if err != nil {
		return err
	}
	defer runtime.KeepAlive(spool)
	return r.gate.call(r, func() *C.OplogError { return C.oplog_registry_add_spool(r.handle, spool.handle, text) })
}

// AddWorker adds the worker's series, until it stops. spoolName is their label name.
func (r *Registry) AddWorker(spoolName string, worker *Worker) error {
	text, err := cString(spoolName)
	if err != nil {
		return err
	}
	defer runtime.KeepAlive(worker)
	return r.gate.call(r, func() *C.OplogError { return C.oplog_registry_add_worker(r.handle, worker.handle, text) })
}

// AddIngest adds the ingest's series. They replace those of an earlier open of its directory.
func (r *Registry) AddIngest(ingest *Ingest) error {
	defer runtime.KeepAlive(ingest)
	return r.gate.call(r, func() *C.OplogError { return C.oplog_registry_add_ingest(r.handle, ingest.handle) })
}

// EncodeText returns every series in Prometheus's text format, version 0.0.4.
func (r *Registry) EncodeText() (string, error) {
	var text *C.char
	if err := r.gate.call(r, func() *C.OplogError { return C.oplog_registry_encode(r.handle, &text) }); err != nil {
		return "", err
	}
	defer C.oplog_text_free(text)
	return C.GoString(text), nil
}
