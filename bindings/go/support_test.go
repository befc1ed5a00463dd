package oplogspool_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"os"
	"os/exec"
	"reflect"
	"sync"
	"testing"
	"time"

	oplogspool "oplog-spool/bindings/go"
)

var background = context.Background()

// document is the BSON for {n: n}, with n as a 32-bit integer.
func document(n int) []byte {
	return append(binary.LittleEndian.AppendUint32([]byte{12, 0, 0, 0, 0x10, 'n', 0}, uint32(n)), 0)
}

func documents(first, end int) (all [][]byte) {
	for n := first; n < end; n++ {
		all = append(all, document(n))
	}
	return all
}

// must ends the tests at an error. Unlike t.Fatal, it works in any goroutine.
func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func errorOf[T any](_ T, err error) error { return err }

func wantKind(t *testing.T, err, kind error) {
	t.Helper()
	if !errors.Is(err, kind) {
		t.Errorf("got the error %q, want one of kind %q", err, kind)
	}
}

func wantEqual[T any](t *testing.T, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("got %.2000v, want %.2000v", got, want)
	}
}

func open(t *testing.T, options oplogspool.Options) *oplogspool.Spool {
	return reopen(t, t.TempDir(), options)
}

func reopen(t *testing.T, dir string, options oplogspool.Options) *oplogspool.Spool {
	spool := must(oplogspool.OpenWithOptions(dir, options))
	t.Cleanup(func() { _ = spool.Close() })
	return spool
}

func briefly(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(background, 50*time.Millisecond)
	t.Cleanup(cancel)
	return ctx
}

// inParallel starts goroutines, and returns a function that waits for them.
func inParallel(goroutines int, work func(index int)) (wait func()) {
	var group sync.WaitGroup
	for index := 0; index < goroutines; index++ {
		group.Add(1)
		go func(index int) {
			defer group.Done()
			work(index)
		}(index)
	}
	return group.Wait
}

// command runs the oplog-spool command, which must be on the PATH, and returns its output.
func command(input []byte, arguments ...string) []byte {
	run := exec.Command("oplog-spool", arguments...)
	run.Stdin, run.Stderr = bytes.NewReader(input), os.Stderr
	return must(run.Output())
}

// damage changes a byte of text wherever the segments in dir have it.
func damage(t *testing.T, dir string, text []byte) {
	for _, entry := range must(os.ReadDir(dir)) {
		path := dir + "/" + entry.Name()
		contents := must(os.ReadFile(path))
		if at := bytes.Index(contents, text); at >= 0 {
			contents[at] ^= 1
			check(os.WriteFile(path, contents, 0o600))
			return
		}
	}
	t.Fatalf("no file has %q", text)
}
