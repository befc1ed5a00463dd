// Package metrics serves an [oplogspool.Registry] to Prometheus. It is a package of its own so that other
// programs do not link net/http.
package metrics

import (
	"io"
	"net/http"

	oplogspool "oplog-spool/bindings/go"
)

// NewHandler returns a handler that answers each request with the registry's series.
func NewHandler(registry *oplogspool.Registry) http.Handler {
	return http.HandlerFunc(func(writer http.ResponseWriter, _ *http.Request) {
		text, err := registry.EncodeText()
		if err != nil {
			http.Error(writer, err.Error(), http.StatusInternalServerError)
			return
		}
		writer.Header().Set("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
		// An error means that the client has gone.
		_, _ = io.WriteString(writer, text)
	})
}
