package oplogspool

// #include <oplog_spool.h>
//
// extern void oplogGoLog(size_t, int32_t, OplogBytes, OplogLogField *, size_t);
import "C"

import (
	"context"
	"log/slog"
	"strconv"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"
)

const (
	maxQueuedLogLines = 1024
	logFlushTimeout   = time.Second
)

var customLogger atomic.Pointer[slog.Logger]

// logQueue decouples the logger from the library, which can log while it holds a lock. So a slow
// handler delays no put, and a handler may itself write to a spool.
var logQueue struct {
	sync.Mutex
	lines        []logLine
	droppedCount int
	// drained is closed once lines is empty. It is nil while no goroutine is writing them.
	drained chan struct{}
}

type logLine struct {
	logger *slog.Logger
	record slog.Record
}

func init() {
	SetLogger(nil)
}

// SetLogger sets where the library's log lines go. With nil, the default, they go to [slog.Default].
// Debug lines are produced only if the logger takes them when this is called.
func SetLogger(logger *slog.Logger) {
	customLogger.Store(logger)
	minLevel := slog.LevelInfo
	if getLogger().Enabled(context.Background(), slog.LevelDebug) {
		minLevel = slog.LevelDebug
	}
	C.oplog_set_logger((*[0]byte)(C.oplogGoLog), 0, C.int32_t(minLevel))
}

func getLogger() *slog.Logger {
	if logger := customLogger.Load(); logger != nil {
		return logger
	}
	return slog.Default()
}

//export oplogGoLog
func oplogGoLog(_ C.size_t, level C.int32_t, message C.OplogBytes, fields *C.OplogLogField, fieldCount C.size_t) {
	var attributes []any
	for _, field := range unsafe.Slice(fields, fieldCount) {
		attributes = append(attributes, parseLogField(string(borrow(field.name)), string(borrow(field.value))))
	}
	writeLog(slog.Level(level), string(borrow(message)), attributes...)
}

// parseLogField restores a number or a quoted string, since the handler does its own formatting.
func parseLogField(name, value string) slog.Attr {
	if number, err := strconv.ParseUint(value, 10, 64); err == nil && strconv.FormatUint(number, 10) == value {
		return slog.Uint64(name, number)
	}
	if unquoted, err := strconv.Unquote(value); err == nil && value[0] == '"' {
		value = unquoted
	}
	return slog.String(name, value)
}

func writeLog(level slog.Level, message string, attributes ...any) {
	line := logLine{getLogger(), slog.NewRecord(time.Now(), level, "oplogspool: "+message, 0)}
	line.record.Add(attributes...)
	logQueue.Lock()
	defer logQueue.Unlock()
	if len(logQueue.lines) == maxQueuedLogLines {
		logQueue.droppedCount++
		return
	}
	logQueue.lines = append(logQueue.lines, line)
	if logQueue.drained == nil {
		logQueue.drained = make(chan struct{})
		go drainLogQueue()
	}
}

func drainLogQueue() {
	ctx := context.Background()
	for {
		logQueue.Lock()
		lines, droppedCount := logQueue.lines, logQueue.droppedCount
		logQueue.lines, logQueue.droppedCount = nil, 0
		if len(lines) == 0 {
			close(logQueue.drained)
			logQueue.drained = nil
			logQueue.Unlock()
			return
		}
		logQueue.Unlock()
		for _, line := range lines {
			if line.logger.Enabled(ctx, line.record.Level) {
				// As in slog itself, there is nowhere to report a handler's error.
				_ = line.logger.Handler().Handle(ctx, line.record)
			}
		}
		if droppedCount > 0 {
			getLogger().Warn("oplogspool: log lines were dropped because the logger is too slow", "count", droppedCount)
		}
	}
}

// flushLog waits for the queued lines. It follows each call after which a program may exit.
func flushLog() {
	logQueue.Lock()
	drained := logQueue.drained
	logQueue.Unlock()
	if drained == nil {
		return
	}
	timer := time.NewTimer(logFlushTimeout)
	defer timer.Stop()
	select {
	case <-drained:
	case <-timer.C:
	}
}
