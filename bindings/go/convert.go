package oplogspool

// #include <oplog_spool.h>
import "C"

import (
	"fmt"
	"strings"
	"time"
	"unsafe"
)

// cString gives a copy in Go's memory. C would silently cut a text short at a NUL.
func cString(text string) (*C.char, error) {
	if strings.ContainsRune(text, 0) {
		return nil, invalid(fmt.Sprintf("%q has a NUL byte in it", text))
	}
	return (*C.char)(unsafe.Pointer(unsafe.SliceData([]byte(text + "\x00")))), nil
}

// cText points to a text that is passed with its length.
func cText(text string) *C.char {
	return (*C.char)(unsafe.Pointer(unsafe.StringData(text)))
}

func cBytes(data []byte) *C.uint8_t {
	return (*C.uint8_t)(unsafe.SliceData(data))
}

// borrow views C's memory. The result must be copied before it leaves the package.
func borrow(bytes C.OplogBytes) []byte {
	return unsafe.Slice((*byte)(bytes.data), bytes.len)
}

// appendOwned copies bytes to the end of a buffer that has room, and returns the copy. An append to
// the copy cannot reach its neighbour.
func appendOwned(buffer *[]byte, bytes C.OplogBytes) []byte {
	start := len(*buffer)
	*buffer = append(*buffer, borrow(bytes)...)
	return (*buffer)[start:len(*buffer):len(*buffer)]
}

// milliseconds rounds up, since 0 stands for a default.
func milliseconds(duration time.Duration) C.uint64_t {
	if duration <= 0 {
		return 0
	}
	return C.uint64_t((duration-1)/time.Millisecond + 1)
}

// count treats a negative limit as 0.
func count(limit int) C.size_t {
	return C.size_t(max(limit, 0))
}
