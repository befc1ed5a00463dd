package oplogspool_test

import (
	"bufio"
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"testing"

	oplogspool "oplog-spool/bindings/go"
)

const victimDir = "OPLOG_SPOOL_TEST_VICTIM"

func TestMain(m *testing.M) {
	if dir := os.Getenv(victimDir); dir != "" {
		putUntilKilled(dir)
	}
	os.Exit(m.Run())
}

// putUntilKilled puts {n: seq}, acknowledges half as many, and prints both positions each time.
func putUntilKilled(dir string) {
	spool := must(oplogspool.OpenWithOptions(dir, oplogspool.Options{SegmentBytes: 64 << 10}))
	consumer := must(spool.Consumer("reader"))
	for seq := int(spool.Stats().WriteSeq) + 1; ; seq += 2 {
		check(spool.Put(document(seq)))
		check(spool.Put(document(seq + 1)))
		record := must(consumer.ReadBatch(background, 1))[0]
		check(consumer.Ack(record.Seq))
		fmt.Println(seq+1, record.Seq)
	}
}

func TestSIGKILLUndoesNoPutAndNoAcknowledgement(t *testing.T) {
	dir := t.TempDir()
	for round := 1; round <= 10; round++ {
		victim := exec.Command(os.Args[0])
		victim.Env, victim.Stderr = append(os.Environ(), victimDir+"="+dir), os.Stderr
		lines := bufio.NewScanner(must(victim.StdoutPipe()))
		check(victim.Start())
		var put, acknowledged uint64
		for count := 1; lines.Scan(); count++ {
			must(fmt.Sscan(lines.Text(), &put, &acknowledged))
			if count == round*371 {
				check(victim.Process.Kill())
			}
		}
		wantEqual(t, fmt.Sprint(victim.Wait()), "signal: killed")

		spool := must(oplogspool.Open(dir))
		stats := spool.Stats()
		if stats.WriteSeq < put || stats.WriteSeq > put+2 || stats.ReadSeq <= acknowledged || stats.ReadSeq > acknowledged+2 {
			t.Fatalf("%d were put and %d acknowledged, but the spool has %+v", put, acknowledged, stats)
		}
		wantEqual(t, must(spool.ReadAll()), documents(int(stats.ReadSeq), int(stats.WriteSeq)+1))
		check(spool.Close())
	}
}

func TestTheCommandReadsWhatGoWrites(t *testing.T) {
	spool := open(t, oplogspool.Options{Compress: true, SegmentBytes: 64 << 10})
	for n := 0; n < 10_000; n++ {
		check(spool.Put(document(n)))
	}
	check(spool.Close())
	command(nil, "verify", spool.Stats().Path)
	wantEqual(t, command(nil, "export", spool.Stats().Path), bytes.Join(documents(0, 10_000), nil))
}

func TestGoReadsWhatTheCommandWrites(t *testing.T) {
	dir := t.TempDir()
	command([]byte("{\"n\": 1}\n{\"n\": 2}\n"), "import", dir, "-")
	wantEqual(t, must(reopen(t, dir, oplogspool.Options{MustExist: true}).ReadAll()), documents(1, 3))
}
